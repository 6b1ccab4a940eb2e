"""What one gateway's scheduler tells the others. Times are ages, as each has a clock of its own."""

from msgspec import Struct

from gateway.schedule.request import Outcome, Sequel


class Name(Struct, frozen=True, array_like=True):
    """Of a call: the gateway that its client is at, and its number there."""

    gateway: str
    number: int


class Wish(Struct, array_like=True):
    """A `SchedulingRequest`, field for field."""

    conversation: str
    prompt_tokens: int
    warm_on: str | None
    warm_tokens: int
    holders: list[str]
    tenant: str
    batch: bool
    head: bytes
    head_tokens: int


class Placed(Struct, array_like=True):
    """A call runs on `replica`, or without one waits for any of `replicas`."""

    name: Name
    wish: Wish
    turn: int
    in_progress: bool
    age_s: float
    replica: str | None
    replicas: list[str]


class Prefilled(Struct, array_like=True):
    name: Name


class Ended(Struct, array_like=True):
    name: Name
    outcome: Outcome
    claim_s: float


class Refused(Struct, array_like=True):
    name: Name


class Timed(Struct, array_like=True):
    """A sample for a replica's cost model."""

    replica: str
    tokens: tuple[int, int, int]
    ages_s: tuple[float, float]
    other_calls: int


class Cached(Struct, array_like=True):
    conversation: str
    tenant: str
    head: bytes
    head_tokens: int
    tokens: int
    rank: tuple[bool, int]
    sequel: Sequel
    guessed: bool
    idle_s: float
    claim_s: float


class Cache(Struct, array_like=True):
    """What was learned of a replica's capacity, and its conversations, the longest idle first."""

    learned: tuple[float, float, float, float]
    conversations: list[Cached]


class Schedule(Struct, array_like=True):
    """For a gateway that has missed news: all the sender's own calls, and what it knows of the rest."""

    calls: list[Placed]
    caches: dict[str, Cache]
    gaps: list[float]

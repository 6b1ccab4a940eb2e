"""What gateways and their leader send each other. None of it is message text.

Each message travels with a number. An answer has that of its question, and so has all that follows about
the same call. A field with a default may be added. Any other change needs a new `VERSION`.
"""

from msgspec import Struct

from gateway.conversation.prefix_keys import PrefixKeys
from gateway.misses.trace import Trace
from gateway.schedule.request import GpuShare, Outcome, SchedulingRequest
from gateway.schedule.scheduler import Load
from gateway.schedule.tiers import Reach
from gateway.state.conversations import Kept, Located
from gateway.store.spending import Count
from gateway.tenants.limits import Balances, Cost

VERSION = 2


class Message(Struct, tag_field="is", omit_defaults=True):
    pass


class Join(Message, tag="join"):
    """The leader answers the first with its own. A follower sends another when its settings have changed.

    `settings` are hashes of those that all should share.
    """

    gateway: str
    settings: dict[str, bytes]
    balances: Balances


class Status(Message, tag="status"):
    gateways: int
    differing: int
    balances: Balances


class Sync(Message, tag="sync"):
    """A gateway sends it back, behind all that it had to tell."""


class Admit(Message, tag="admit"):
    """Asks for one of a tenant's slots. With `held_tokens`, an earlier leader has given it."""

    tenant: str
    held_tokens: int | None = None


class Reserve(Message, tag="reserve"):
    slot: int
    cost: Cost


class Reserved(Message, tag="reserved"):
    tokens: int


class Identify(Message, tag="identify"):
    prefix_keys: PrefixKeys
    session: str | None
    asked_alike: list[str]


class Identified(Message, tag="identified"):
    located: Located


class Keep(Message, tag="keep"):
    kept: Kept


class Place(Message, tag="place"):
    """Sent again while the call waits, with where it may go by then."""

    request: SchedulingRequest
    replicas: list[str]


class Waiting(Message, tag="waiting"):
    """For room, or if it has a replica, for that one's GPU. The answer is still to come."""

    replica: str | None


class Placed(Message, tag="placed"):
    replica: str
    other_calls: int
    reach: Reach
    # As the scheduler expects it.
    prefill_s: float = 0.0


class Running(Message, tag="running"):
    """A call that an earlier leader placed."""

    request: SchedulingRequest
    replica: str
    is_prefilled: bool = False


class Prefilled(Message, tag="prefilled"):
    pass


class Timed(Message, tag="timed"):
    """A sample for a replica's cost model. Times are ages, as each gateway has a clock of its own."""

    replica: str
    tokens: tuple[int, int, int]
    ages_s: tuple[float, float]
    other_calls: int


class End(Message, tag="end"):
    """Of whatever has its number: a placement, a slot or an identified call."""

    outcome: Outcome | None = None
    used_tokens: int = 0
    output_tokens: int = 0
    # The call in the conversation tree, if it left no reply to continue.
    failed_call: str | None = None
    # Whether the call ran, and so waits to be `Charged`. The tokens prefilled and cached, if they are known.
    has_run: bool = False
    prompt_counts: tuple[int, int] | None = None


class Charged(Message, tag="charged"):
    """Without a share if this leader never knew of the call."""

    share: GpuShare | None = None


class Warming(Message, tag="warming"):
    """A call that takes a replica's time and no place on it."""

    request: SchedulingRequest
    replica: str


class FindTrace(Message, tag="find_trace"):
    response: bytes


class FindEnds(Message, tag="find_ends"):
    """Of earlier raw prompts within these blocks. This one ends so far into the last."""

    blocks: list[bytes]
    end: int


class FindLoads(Message, tag="find_loads"):
    replicas: list[str]


class Found(Message, tag="found"):
    trace: Trace | None = None
    ends: dict[bytes, tuple[int, ...]] = {}
    loads: dict[str, Load] = {}


class MaySummarise(Message, tag="may_summarise"):
    key: bytes


class MayWarm(Message, tag="may_warm"):
    replica: str
    call: str


class Permission(Message, tag="permission"):
    is_given: bool = True
    is_final: bool = True


class GiveWay(Message, tag="give_way"):
    """A client's call has come to a replica that the gateway was allowed to warm."""

    replica: str


class Refused(Message, tag="refused"):
    status: int
    message: str
    code: str | None
    headers: dict[str, str]


class Learned(Message, tag="learned"):
    """A repair on its way to the store, or without a value, a summary that is there. All are sent it."""

    key: bytes
    value: bytes | None


class Quarantined(Message, tag="quarantined"):
    """The key of a request that is refused. All are sent it, so that the next leader refuses it too."""

    key: bytes


class Spent(Message, tag="spent"):
    """All are sent it. It concerns only tenants that have a budget, which no older release can be given."""

    counts: list[Count]


class Forced(Message, tag="forced"):
    """A cut on its way to the store. All are sent it."""

    key: bytes
    depth: int

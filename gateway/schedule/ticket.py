"""A call's place with the scheduler: first in the queue, then on a replica."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.schedule.request import Outcome, SchedulingRequest
from gateway.schedule.residency import CachedHead, Resident
from gateway.schedule.tiers import NO_REACH, Reach


@dataclass(slots=True, eq=False)
class Backlog:
    """Prefill that a replica has been sent and has not finished."""

    tokens: int = 0
    seconds: float = 0.0
    # When it should be done. An answer that is not streamed gives no sign of its first token.
    until_s: float = 0.0

    def wait_s(self, now_s: float) -> float:
        return max(0.0, min(self.seconds, self.until_s - now_s)) if self.tokens else 0.0


@dataclass(slots=True, eq=False)
class Lease:
    """A call's right to a replica, as its gateway holds it."""

    replica: str
    # Those that were already running there.
    other_calls: int
    reach: Reach = field(default=NO_REACH, kw_only=True)
    on_prefilled: Callable[[], None] | None = field(default=None, kw_only=True)

    def prefilled(self) -> None:
        on_prefilled, self.on_prefilled = self.on_prefilled, None
        if on_prefilled:
            on_prefilled()


@dataclass(slots=True, eq=False)
class Allocation(Lease):
    """A lease as the scheduler accounts for it. Releasing it again does nothing."""

    request: SchedulingRequest
    resident: Resident
    # What the cache was thought to hold of the prompt, and whether the response can put that to the test.
    expected_tokens: int
    testable: bool
    backlog: Backlog
    queued_tokens: int
    queued_s: float
    on_release: Callable[["Allocation", float, Outcome], None] | None
    # Its size, if it was let in without room for being small.
    small_tokens: int = 0
    # The rest is for a replica with tiers.
    on_gpu: Resident | None = None
    # While it waits for room on the GPU: what ends the wait, and what to tell when it is over.
    send_now: Callable[[], None] | None = None
    on_sent: Callable[[], object] | None = None

    def prefilled(self) -> None:
        self.backlog.tokens -= self.queued_tokens
        self.backlog.seconds -= self.queued_s
        self.queued_tokens, self.queued_s = 0, 0.0

    def release(self, now_s: float, outcome: Outcome) -> None:
        self.prefilled()
        on_release, self.on_release = self.on_release, None
        if on_release:
            on_release(self, now_s, outcome)


@dataclass(slots=True, eq=False)
class Ticket:
    """Waits until it has either a lease or, if it was refused, a time after which to try again."""

    request: SchedulingRequest
    submitted_s: float
    # Whether it is batch work, and the order in which turns began. The lowest goes first.
    rank: tuple[bool, int]
    head: CachedHead
    # When it has waited its longest.
    deadline_s: float
    # Whether it goes on with a turn.
    in_progress: bool = False
    # Where it may go, while it waits.
    replicas: frozenset[str] = field(default_factory=frozenset)
    lease: Allocation | None = None
    retry_after_s: float | None = None

    @property
    def own_tokens(self) -> int:
        return self.request.prompt_tokens - self.head.tokens

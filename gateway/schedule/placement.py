"""Placement: a warm conversation stays, and a new one goes where it will wait least."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# How long after a call its conversation is expected back.
_RESIDENT_S = 120.0
# What a call costs even when all of it is cached. Without it, every "hi" would follow the first.
_LEAST_CALL_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Demand:
    conversation: str
    prompt_tokens: int
    # Where the conversation's previous call went, and how long that prompt was.
    warm_on: str | None = None
    warm_tokens: int = 0
    # Replicas that hold this very prompt. A shared head earns no such credit: it is worth prefilling on each.
    holders: Collection[str] = ()

    def uncached_tokens(self, replica: str) -> int:
        if replica in self.holders:
            return 0
        if replica == self.warm_on and self.warm_tokens <= self.prompt_tokens:
            return self.prompt_tokens - self.warm_tokens
        return self.prompt_tokens


class Idle(NamedTuple):
    since_s: float
    prompt_tokens: int


@dataclass(slots=True)
class Load:
    running: list["Lease"] = field(default_factory=list)
    queued_tokens: int = 0
    # Conversations between two calls, by when they went idle. They show no load, but they will be back.
    idle: OrderedDict[str, Idle] = field(default_factory=OrderedDict)
    last_call_s: float = float("-inf")

    @property
    def running_calls(self) -> int:
        return len(self.running)

    def residents(self, now_s: float) -> dict[str, int]:
        """The latest prompt size of each conversation that is running or idle here.

        This is what the replica is expected to hold. Its cache may hold more, or have evicted some.
        """
        self.forget_idle(now_s)
        sizes = {conversation: idle.prompt_tokens for conversation, idle in self.idle.items()}
        return sizes | {
            lease.conversation: lease.prompt_tokens for lease in self.running if lease.conversation
        }

    def forget_idle(self, now_s: float) -> None:
        while self.idle and next(iter(self.idle.values())).since_s < now_s - _RESIDENT_S:
            self.idle.popitem(last=False)

    def cost(self, uncached_tokens: int) -> int:
        conversations = self.running_calls + len(self.idle)
        return (self.queued_tokens + max(uncached_tokens, _LEAST_CALL_TOKENS)) * (conversations + 1)


@dataclass(slots=True, eq=False)
class Lease:
    """One call's share of a replica's load."""

    replica: str
    conversation: str
    load: Load
    prompt_tokens: int
    queued_tokens: int

    def prefilled(self) -> None:
        self.load.queued_tokens -= self.queued_tokens
        self.queued_tokens = 0

    def release(self, now_s: float, returns: bool = True) -> None:
        """`returns` is false for a call that no other will continue."""
        self.prefilled()
        self.load.running.remove(self)
        if returns:
            self.load.idle[self.conversation] = Idle(now_s, self.prompt_tokens)
            self.load.idle.move_to_end(self.conversation)


class Placer:
    def __init__(self) -> None:
        self.loads: defaultdict[str, Load] = defaultdict(Load)

    def place(self, demand: Demand, replicas: Sequence[str], now_s: float) -> Lease:
        """Choose among `replicas` and add the call to that one's load. Release the lease exactly once."""
        if demand.warm_on is not None:
            self.loads[demand.warm_on].idle.pop(demand.conversation, None)
        if demand.warm_on is not None and demand.warm_on in replicas:
            replica = demand.warm_on
        else:
            replica = min(replicas, key=lambda replica: self._rank(replica, demand, now_s))
        load = self.loads[replica]
        load.forget_idle(now_s)
        lease = Lease(
            replica, demand.conversation, load, demand.prompt_tokens, demand.uncached_tokens(replica)
        )
        load.running.append(lease)
        load.queued_tokens += lease.queued_tokens
        load.last_call_s = now_s
        return lease

    def _rank(self, replica: str, demand: Demand, now_s: float) -> tuple[int, float]:
        load = self.loads[replica]
        load.forget_idle(now_s)
        return load.cost(demand.uncached_tokens(replica)), load.last_call_s

"""A model of one replica's KV cache, by conversation.

The engine knows nothing of claims: it evicts what has been idle longest. So a claim is safe only while all
that went idle after it fits too, and the room for a newcomer is what lies before the oldest claim.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gateway.schedule.request import Outcome, SchedulingRequest, Sequel

# How long after a turn its conversation is expected back.
_RESTING_S = 120.0
# Past either, a conversation is taken at its caller's word again.
_REMEMBERED_S = 1800.0
_REMEMBERED_CONVERSATIONS = 8192


class CachedHead(NamedTuple):
    key: Hashable
    tokens: int


class Zone(Enum):
    RUNNING = auto()
    # Idle, from the oldest claim on.
    HELD = auto()
    # Idle for longer than any claim.
    SPARE = auto()
    EVICTED = auto()


@dataclass(slots=True, eq=False)
class Resident:
    conversation: Hashable
    tenant: str
    head: CachedHead
    # Beyond the head.
    tokens: int = 0
    # Of those, the tail that has been evicted. A claim still needs the room for it.
    lost_tokens: int = 0
    zone: Zone = Zone.EVICTED
    calls: int = 0
    # When memory runs out, the highest rank yields.
    rank: tuple[bool, int] = (False, 0)
    sequel: Sequel = Sequel.NOTHING
    guessed: bool = False
    idle_since_s: float = 0.0
    claim_until_s: float | None = None
    lapsed: bool = False
    # Whether its last call found what was expected in the cache.
    hit: bool = False

    @property
    def active(self) -> bool:
        return self.zone is Zone.RUNNING or self.claim_until_s is not None


class Tally:
    """The tokens of some residents, each head once."""

    def __init__(self) -> None:
        self.tokens = self.conversations = 0
        self.heads: dict[CachedHead, int] = {}

    def add(self, resident: Resident, sign: int = 1, less_tokens: int = 0) -> None:
        before = self.heads.get(head := resident.head, 0)
        self.heads[head] = after = before + sign
        if not after:
            del self.heads[head]
        self.tokens += sign * (resident.tokens - less_tokens + (0 if before and after else head.tokens))
        self.conversations += sign

    def head_to_add(self, head: CachedHead) -> int:
        return 0 if head in self.heads else head.tokens


class Residency:
    def __init__(self, tenant_tokens: Counter[str]) -> None:
        """`tenant_tokens` counts each tenant's active tokens, and is shared between replicas."""
        self._tenant_tokens = tenant_tokens
        # All in the cache; what a newcomer must leave alone; what is running or claimed.
        self.cached, self.pinned, self.active = Tally(), Tally(), Tally()
        self.actives: dict[Resident, None] = {}
        # Of those, the ones known to be in a tool loop.
        self.looping = 0
        # And the ones that are idle on a guess that they will be back.
        self.guessed_claims = 0
        self.known: OrderedDict[Hashable, Resident] = OrderedDict()
        # Whether the cache holds no conversation but those, as after the replica's restart.
        self.knows_all = False
        self._held: OrderedDict[Resident, None] = OrderedDict()
        self._spare: OrderedDict[Resident, None] = OrderedDict()
        self._resting: OrderedDict[Resident, None] = OrderedDict()

    def kept_tokens(self, request: SchedulingRequest) -> int:
        """What is left of the prompt that the conversation last sent here."""
        if (resident := self.known.get(request.conversation)) is None:
            return 0 if self.knows_all else request.warm_tokens
        kept_tokens = resident.head.tokens + resident.tokens - resident.lost_tokens
        return 0 if resident.zone is Zone.EVICTED else min(request.warm_tokens, kept_tokens)

    def start(self, conversation: Hashable, tenant: str, head: CachedHead, tokens: int) -> Resident:
        if not (resident := self.known.get(conversation)):
            resident = self.known[conversation] = Resident(conversation, tenant, head)
        self._count(resident, -1)
        # Calls of one conversation at the same time are branches, and share most of their prompts.
        resident.tokens = max(tokens, resident.tokens) if resident.calls else tokens
        resident.head, resident.claim_until_s, resident.lapsed = head, None, False
        resident.calls, resident.lost_tokens = resident.calls + 1, 0
        self._resting.pop(resident, None)
        self._move(resident, Zone.RUNNING)
        self._count(resident, 1)
        self._settle()
        return resident

    def finish(self, resident: Resident, tokens: int, outcome: Outcome, now_s: float, claim_s: float) -> None:
        resident.calls -= 1
        if resident.calls:
            return
        self._count(resident, -1)
        resident.tokens, resident.sequel, resident.idle_since_s = tokens, outcome.sequel, now_s
        resident.guessed, resident.claim_until_s = outcome.guessed, now_s + claim_s if claim_s else None
        self._move(resident, Zone.HELD if claim_s or self._held else Zone.SPARE)
        self._count(resident, 1)
        self.known.move_to_end(resident.conversation)
        if resident.sequel is Sequel.TURN or resident.guessed:
            self._resting[resident] = None
            self.resting(now_s)
        self.forget_old(now_s)

    def resting(self, now_s: float) -> int:
        """The conversations that finished a turn lately, or may have."""
        while self._resting and next(iter(self._resting)).idle_since_s < now_s - _RESTING_S:
            self._resting.popitem(last=False)
        return len(self._resting)

    def unclaim(self, resident: Resident) -> None:
        if resident.claim_until_s is not None:
            self._count(resident, -1)
            resident.claim_until_s = None
            self._count(resident, 1)
            self._settle()

    def evict_down_to(self, capacity_tokens: float) -> None:
        while self.cached.tokens > capacity_tokens and (idle := self._spare or self._held):
            oldest, excess = next(iter(idle)), self.cached.tokens - int(capacity_tokens)
            if excess < oldest.tokens - oldest.lost_tokens:
                oldest.lost_tokens += excess
                self.cached.tokens -= excess
            else:
                self._evict(oldest)

    def forget_old(self, now_s: float) -> None:
        for _ in range(len(self.known)):
            oldest = next(iter(self.known.values()))
            if oldest.calls:
                self.known.move_to_end(oldest.conversation)
            elif len(self.known) > _REMEMBERED_CONVERSATIONS or oldest.idle_since_s < now_s - _REMEMBERED_S:
                self.knows_all &= oldest.zone is Zone.EVICTED
                self._evict(self.known.pop(oldest.conversation))
            else:
                return

    def expected_back(self, now_s: float) -> tuple[int, int]:
        """The conversations that are running, or cached and may return, and their tokens."""
        self.forget_old(now_s)
        tally = Tally()
        for each in self.known.values():
            if each.calls or (each.zone is not Zone.EVICTED and each.sequel is not Sequel.NOTHING):
                tally.add(each, less_tokens=each.lost_tokens)
        return tally.conversations, tally.tokens

    def _evict(self, resident: Resident) -> None:
        self._resting.pop(resident, None)
        self._count(resident, -1)
        resident.tokens, resident.lost_tokens, resident.claim_until_s = 0, 0, None
        self._move(resident, Zone.EVICTED)
        self._settle()

    def _settle(self) -> None:
        while self._held and (oldest := next(iter(self._held))).claim_until_s is None:
            self.pinned.add(oldest, -1)
            self._move(oldest, Zone.SPARE)

    def _move(self, resident: Resident, zone: Zone) -> None:
        self._held.pop(resident, None)
        self._spare.pop(resident, None)
        resident.zone = zone
        if zone is Zone.HELD:
            self._held[resident] = None
        elif zone is Zone.SPARE:
            self._spare[resident] = None

    def _count(self, resident: Resident, sign: int) -> None:
        """Take a resident out of the tallies before it changes, and put it back after."""
        if resident.zone is Zone.EVICTED:
            return
        self.cached.add(resident, sign, resident.lost_tokens)
        if resident.zone is not Zone.SPARE:
            self.pinned.add(resident, sign)
        if resident.active:
            self.active.add(resident, sign)
            self.looping += sign * (resident.sequel is Sequel.ROUND)
            self.guessed_claims += sign * (resident.guessed and resident.zone is not Zone.RUNNING)
            if sign > 0:
                self.actives[resident] = None
            else:
                del self.actives[resident]
            self._tenant_tokens[resident.tenant] += sign * resident.tokens
            if not self._tenant_tokens[resident.tenant]:
                del self._tenant_tokens[resident.tenant]

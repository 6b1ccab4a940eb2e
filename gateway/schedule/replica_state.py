"""One replica as the scheduler sees it: whether a call fits there, and what it would cost."""

import math
from collections import Counter
from collections.abc import Callable

from gateway.schedule.capacity import Capacity
from gateway.schedule.cost import CostModel
from gateway.schedule.offload import Offload
from gateway.schedule.request import Outcome, SchedulingRequest
from gateway.schedule.residency import Residency, Resident, Tally, Zone
from gateway.schedule.ticket import Allocation, Backlog, Ticket

# What a call costs even when all of it is cached. Without it, every "hi" would follow the first.
_LEAST_CALL_TOKENS = 256
# Until the cost model has a sample.
_GUESSED_TOKEN_S = 1e-4
# A move must gain this many times what it costs.
_MOVE_FACTOR = 2.0
# Of a running call's weight, that of a conversation whose user is reading the answer.
_RESTING_WEIGHT = 0.25
# From this many conversations on a replica, their head is worth prefilling on another.
_POPULAR_HEAD = 4
# A disk that takes more than this many times a short prompt's prefill is worth waiting for a claim to avoid.
_SLOWEST_DISK = 4.0
# A small call takes at most this many tokens and this share of the cache, and all that run this share.
_SMALL_TOKENS, _SMALL_SHARE, _ALL_SMALL_SHARE = 1024, 1 / 20, 1 / 10


class ReplicaState:
    def __init__(self, url: str, cost: CostModel, tenant_tokens: Counter[str]) -> None:
        self.url, self.cost = url, cost
        self.accepts_new, self.weight = True, 1.0
        self.capacity, self.residency, self.backlog = Capacity(), Residency(tenant_tokens), Backlog()
        # With tiers, `residency` is all that it has in memory, of which the GPU has a part.
        self.offload = Offload(url)
        self.running_calls = self._small_tokens = 0
        self.last_call_s = self.last_release_s = -math.inf

    def resident(self, request: SchedulingRequest) -> Resident | None:
        return self.residency.known.get(request.conversation)

    @property
    def shares_disk(self) -> bool:
        """Whether it can load what other replicas have prefilled, and they what it has."""
        return self.offload.has_disk and self.capacity.moved_hits > 0.5

    @property
    def room_tokens(self) -> float:
        """What admission protects. Behind a shared disk that keeps up, an eviction costs no GPU time."""
        is_endless = self.shares_disk and self._disk_ratio() <= _SLOWEST_DISK
        return math.inf if is_endless else self.capacity.tokens

    def retains(self, request: SchedulingRequest) -> bool:
        """Whether the conversation that last came here has a reason to come again."""
        if self.shares_disk and (self.offload.queue or not self.accepts_new):
            return False
        resident = self.resident(request)
        return resident is None or resident.zone is not Zone.EVICTED

    def warm_tokens(self, ticket: Ticket) -> int:
        """What the cache holds of the prompt, other than as a head that it shares."""
        request = ticket.request
        if self.url in request.holders:
            return request.prompt_tokens
        if self.url != request.warm_on or request.warm_tokens > request.prompt_tokens:
            return 0
        return self.residency.kept_tokens(request)

    def prefill_s(self, new_tokens: int, cached_tokens: int) -> float:
        return self.cost.prefill_s(new_tokens, cached_tokens) or new_tokens * _GUESSED_TOKEN_S

    def miss_s(self, tokens: int, cached_tokens: int) -> float:
        """What it costs to have tokens back that are no longer in its memory."""
        return self.prefill_s(tokens, cached_tokens) * self._disk_share()

    def move_s(self, ticket: Ticket, now_s: float) -> float:
        """The wait at home from which coming here pays. A prefill stalls each running call too."""
        request = ticket.request
        loaded_tokens = self._disk_tokens(request)
        stalled_s = self.prefill_s(request.prompt_tokens - loaded_tokens, loaded_tokens) * (
            self.running_calls + 1
        )
        stalled_s += self.miss_s(loaded_tokens, 0)
        return self.backlog.wait_s(now_s) + _MOVE_FACTOR * stalled_s / self.weight

    def price(self, ticket: Ticket, now_s: float) -> tuple[float, float]:
        residency, warm_tokens = self.residency, self.warm_tokens(ticket)
        # An agent between two calls shows no load, so a claim counts like a running call.
        # A guessed one does not: many are over, and calls would flock to where claims lapse first.
        calls: float = max(self.running_calls, residency.active.conversations - residency.guessed_claims)
        calls += _RESTING_WEIGHT * residency.resting(now_s)
        if not calls:
            # Chats with one system prompt must spread, and not gather elsewhere while this replica is empty.
            warm_tokens = max(warm_tokens, ticket.head.tokens)
        elif 0 < residency.cached.heads.get(ticket.head, 0) < _POPULAR_HEAD:
            in_use = ticket.head in residency.active.heads
            warm_tokens = max(warm_tokens, ticket.head.tokens // (2 if in_use else 1))
        saved_tokens = max(0, self._disk_tokens(ticket.request) - warm_tokens) * (1 - self._disk_share())
        new_tokens = max(_LEAST_CALL_TOKENS, ticket.request.prompt_tokens - warm_tokens - saved_tokens)
        return (self.backlog.tokens + new_tokens) * (calls + 1) / self.weight, self.last_call_s

    def may_have_room(self, ticket: Ticket) -> bool:
        """Quicker than `shortfall_tokens`, and never false where that finds room."""
        wanted = ticket.own_tokens if self.residency.looping and self.url != ticket.request.warm_on else 0
        return self.residency.pinned.tokens + wanted <= self.room_tokens or self.url == ticket.request.warm_on

    def shortfall_tokens(self, ticket: Ticket, pressed: bool = True) -> float:
        """What the call lacks to start here and evict no work in progress. Not above 0 if it fits."""
        pinned, capacity, agents = self.residency.pinned, self.capacity, self.residency.active.conversations
        if not pinned.conversations or not (self.residency.looping or ticket.in_progress):
            # There is no claim to protect, and one call in the engine's own queue keeps it busy.
            return pinned.tokens - self.room_tokens
        wanted: float = (
            pinned.head_to_add(ticket.head) + ticket.own_tokens + capacity.output_of(ticket.request)
        )
        if (resident := self.resident(ticket.request)) and resident.zone in (Zone.RUNNING, Zone.HELD):
            if pinned.conversations == 1:
                return 0
            wanted -= resident.tokens
        if pressed:
            cold_share = 1 - self.warm_tokens(ticket) / max(1, ticket.request.prompt_tokens)
            wanted += capacity.headroom_tokens(agents) * (1 + cold_share) / 2
        return pinned.tokens + wanted + capacity.margin_tokens(agents) - self.room_tokens

    def takes_as_small(self, ticket: Ticket) -> bool:
        tokens, room_tokens = self._added_tokens(ticket), self.room_tokens
        is_small = tokens <= min(_SMALL_TOKENS, _SMALL_SHARE * room_tokens)
        return is_small and self._small_tokens + tokens <= _ALL_SMALL_SHARE * room_tokens

    def keeps(self, ticket: Ticket, resident: Resident) -> bool:
        """Whether work in progress may go on. If not all can, the highest ranks yield at their next call."""
        active, capacity = self.residency.active, self.capacity
        room = self.room_tokens - capacity.output_of(ticket.request) - ticket.own_tokens
        safe_room = room - capacity.margin_tokens(active.conversations)
        if active.tokens + active.head_to_add(ticket.head) - resident.tokens * resident.active <= safe_room:
            return True
        # A running junior cannot yield yet, so its tokens count once the margin is used up.
        seniors, staying = Tally(), Tally()
        for other in self.residency.actives.keys() - {resident}:
            if other.rank <= ticket.rank:
                seniors.add(other)
            if other.rank <= ticket.rank or other.calls:
                staying.add(other)
        return not seniors.conversations or (
            seniors.tokens + seniors.head_to_add(ticket.head) <= safe_room
            and staying.tokens + staying.head_to_add(ticket.head) <= room
        )

    def gives_way_s(self, ticket: Ticket) -> float:
        """When claims will have kept the replica idle for as long as evicting one for the call costs."""
        if self.running_calls:
            return math.inf
        active = self.residency.active
        lost_tokens = max(self.shortfall_tokens(ticket), active.tokens / max(1, active.conversations))
        return self.last_release_s + self.miss_s(int(lost_tokens), 0)

    def start(
        self,
        ticket: Ticket,
        now_s: float,
        on_release: Callable[[Allocation, float, Outcome], None],
        is_small: bool,
    ) -> Allocation:
        small_tokens = self._added_tokens(ticket) if is_small else 0
        self._small_tokens += small_tokens
        request, backlog, before = ticket.request, self.backlog, self.resident(ticket.request)
        warm_tokens = self.warm_tokens(ticket)
        if ticket.head in self.residency.cached.heads:
            warm_tokens = max(warm_tokens, ticket.head.tokens)
        testable = before is not None and not before.calls and self.url == request.warm_on
        reach = self.offload.reach(ticket, warm_tokens, self.prefill_s(1, 0))
        cached_tokens = max(warm_tokens, self._disk_tokens(request))
        new_tokens = request.prompt_tokens - cached_tokens
        queued_s = self.prefill_s(new_tokens, cached_tokens)
        queued_s += reach.reload(request.prompt_tokens, cached_tokens).seconds
        backlog.until_s = now_s + backlog.wait_s(now_s) + queued_s
        backlog.tokens += new_tokens
        backlog.seconds += queued_s
        tokens = self._unshared_tokens(ticket) + self.capacity.output_of(request)
        resident = self.residency.start(request.conversation or ticket, request.tenant, ticket.head, tokens)
        resident.rank = ticket.rank
        self.residency.evict_down_to(self.capacity.tokens)
        others, self.last_call_s = self.running_calls, now_s
        self.running_calls += 1
        lease = Allocation(
            self.url,
            others,
            request,
            resident,
            warm_tokens,
            testable,
            backlog,
            new_tokens,
            queued_s,
            on_release,
            small_tokens,
            reach=reach,
        )
        self.offload.start(ticket, lease, tokens)
        self._fit_gpu()
        return lease

    def finish(self, lease: Allocation, now_s: float, outcome: Outcome, claim_s: float) -> None:
        request, resident, capacity = lease.request, lease.resident, self.capacity
        self.running_calls -= 1
        self.last_release_s = now_s
        self._small_tokens -= lease.small_tokens
        # The conversation goes on with one of its answers, and nothing keeps the others in the cache.
        output_tokens = (outcome.output_tokens or 0) // request.sequences
        if outcome.output_tokens is not None:
            capacity.saw_output(output_tokens)
        if outcome.prompt_tokens:
            capacity.saw_prompt(request.prompt_tokens, outcome.prompt_tokens)
        if outcome.prompt_tokens and outcome.cached_tokens is not None:
            self._saw_cached(lease, outcome.cached_tokens * request.prompt_tokens // outcome.prompt_tokens)
        tokens = max(0, request.prompt_tokens - resident.head.tokens + output_tokens)
        self.residency.finish(resident, tokens, outcome, now_s, claim_s)
        self.residency.evict_down_to(capacity.tokens)
        self.offload.finish(lease, tokens, now_s)
        self._fit_gpu()

    def _saw_cached(self, lease: Allocation, found_tokens: int) -> None:
        request, resident = lease.request, lease.resident
        if self.offload.has_disk and request.warm_on not in (None, self.url):
            self.capacity.saw_moved(*(n - lease.expected_tokens for n in (request.warm_tokens, found_tokens)))
        # What the disk has would pass for more memory.
        if lease.testable and not self.shares_disk:
            found_tokens = min(found_tokens, max(request.warm_tokens, lease.expected_tokens))
            resident.hit = self.capacity.saw_cached(lease.expected_tokens, found_tokens, resident.hit)

    def _fit_gpu(self) -> None:
        tiers = self.offload.tiers
        self.offload.fit(self.capacity.counted(tiers.gpu_tokens if tiers else None))

    def _disk_tokens(self, request: SchedulingRequest) -> int:
        return request.warm_tokens if self.shares_disk and request.warm_tokens <= request.prompt_tokens else 0

    def _disk_share(self) -> float:
        """Of a prefill, what loading the same tokens costs. It holds up no other call, so never more."""
        return min(1.0, self._disk_ratio()) if self.shares_disk else 1.0

    def _disk_ratio(self) -> float:
        return self.offload.disk_ratio(self.prefill_s(1, 0))

    def _added_tokens(self, ticket: Ticket) -> int:
        head_tokens = self.residency.cached.head_to_add(ticket.head)
        return max(1, head_tokens + ticket.own_tokens + self.capacity.output_of(ticket.request))

    def _unshared_tokens(self, ticket: Ticket) -> int:
        """Samples of one prompt hold one copy of it."""
        shared = (
            self.running_calls and self.url in ticket.request.holders and not self.resident(ticket.request)
        )
        return 0 if shared else ticket.own_tokens

"""Placement and admission: which replica serves a call, and when."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from gateway.schedule.claims import Claims
from gateway.schedule.cost import CostModel
from gateway.schedule.replica_state import ReplicaState
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.schedule.residency import CachedHead
from gateway.schedule.rules import Rules
from gateway.schedule.ticket import Allocation, Ticket
from gateway.schedule.tiers import Tiers
from gateway.schedule.wait_queue import WaitQueue

_LEAST_WEIGHT = 0.01
_UNUSED_S = 600.0
# How long a client may take to send a call again.
_RETRY_GAP_S = 120.0


class Load(NamedTuple):
    running_calls: int = 0
    queued_tokens: int = 0
    # Those whose conversation was last here. A new conversation waits for no replica in particular.
    waiting_calls: int = 0
    # Of conversations that are running or hold a claim.
    claimed_tokens: int = 0
    # Those, and the idle ones that are thought to be cached and may come back.
    resident_conversations: int = 0
    resident_tokens: int = 0


class _Place(NamedTuple):
    turn: int
    first_try_s: float
    last_try_s: float


class Scheduler:
    """Call `advance` once `next_due_s` has come, which any other method may bring forward."""

    def __init__(
        self,
        max_wait_s: float = 120.0,
        max_waiting_calls: int = 4096,
        costs: defaultdict[str, CostModel] | None = None,
        max_unstreamed_wait_s: float = 45.0,
    ) -> None:
        self.max_wait_s, self._max_waiting_calls = max_wait_s, max_waiting_calls
        self._max_unstreamed_wait_s = min(max_wait_s, max_unstreamed_wait_s)
        # By key, the requests that have waited and not been answered.
        self._unanswered: LRUCache[bytes, _Place] = LRUCache(2 * max_waiting_calls)
        self.costs = defaultdict(CostModel) if costs is None else costs
        self._tenant_tokens: Counter[str] = Counter()
        self.states: dict[str, ReplicaState] = {}
        self._queue, self.claims = WaitQueue(self._tenant_tokens), Claims()
        self.rules = Rules(self.states, self._queue, self._tenant_tokens)
        self._turns = 0
        # When to offer each replica to the queue again.
        self._offers_s: dict[str, float] = {}

    def set_replica(
        self,
        url: str,
        kv_tokens: int | None,
        accepts_new: bool = True,
        weight: float = 1.0,
        tiers: Tiers | None = None,
    ) -> None:
        """`kv_tokens` is what it keeps in memory: the size of its GPU's cache, or of a larger RAM tier."""
        state = self.state(url)
        state.offload.tiers = tiers
        state.capacity.report(kv_tokens)
        state.accepts_new, state.weight = accepts_new, max(_LEAST_WEIGHT, weight)
        self._offer(state)

    def forget_replica(self, url: str) -> None:
        """Its cache is gone. Its leases may still be released, and waiting calls avoid it until it is set."""
        if state := self.states.pop(url, None):
            for resident in list(state.residency.actives):
                state.residency.unclaim(resident)
        self._offers_s.pop(url, None)

    def note_restart(self, url: str) -> None:
        self.forget_replica(url)
        state = self.state(url)
        state.residency.knows_all = state.offload.on_gpu.knows_all = True

    def prune(self, members: Collection[str], now_s: float) -> None:
        """Forget the replicas that have left the fleet, unless another gateway still uses them."""
        for url in {*self.states, *self.costs}.difference(members):
            state = self.states.get(url)
            if not state or not (state.running_calls or state.last_call_s > now_s - _UNUSED_S):
                self.forget_replica(url)
                self.costs.pop(url, None)

    def submit(self, request: SchedulingRequest, replicas: Collection[str], now_s: float) -> Ticket:
        # While calls wait, the room that a lapse makes is theirs first.
        if not self._queue:
            self._lapse_claims(now_s)
        self._queue.reorder()
        home = self.state(request.warm_on) if request.warm_on and request.warm_on in replicas else None
        ticket = self._ticket(request, now_s)
        if home:
            self._welcome_back(ticket, home)
        if self._unanswered and request.copy:
            self._keep_place(ticket, request.copy.key)
        if state := self.rules.place(ticket, home, lambda: map(self.state, replicas), now_s):
            self._admit(ticket, state, now_s)
        elif state := self.rules.place_small(ticket, map(self.state, replicas), now_s):
            self._admit(ticket, state, now_s, is_small=True)
        else:
            self._leave_home(request)
            self._enqueue(ticket, replicas)
        return ticket

    def advance(self, now_s: float) -> list[Ticket]:
        """The waiting tickets that have just been admitted or refused."""
        self._lapse_claims(now_s)
        self._queue.reorder()
        decided = []
        while (oldest := next(iter(self._queue), None)) and oldest.deadline_s <= now_s:
            self._queue.remove(oldest)
            self._end_wait(oldest, now_s)
            decided.append(oldest)
        while due := [url for url, at_s in self._offers_s.items() if at_s <= now_s]:
            for url in due:
                decided += self._fill(self.states[url], now_s)
        return decided

    @property
    def next_due_s(self) -> float | None:
        """None while no call waits. It may lie in the past."""
        if not (oldest := next(iter(self._queue), None)):
            return None
        due_s = min(oldest.deadline_s, self.claims.next_lapse_s, *self._offers_s.values())
        return max(oldest.submitted_s, due_s)

    def withdraw(self, ticket: Ticket) -> None:
        """For a waiting call whose client left."""
        self._queue.remove(ticket)
        self._offer_roomy(ticket.replicas)

    def redirect(self, ticket: Ticket, replicas: Collection[str]) -> None:
        """Change where a waiting ticket may go. It keeps its place in the queue."""
        if ticket in self._queue:
            self._queue.redirect(ticket, frozenset(replicas))
            self._offer_roomy(ticket.replicas)

    def resume(self, request: SchedulingRequest, url: str, is_prefilled: bool, now_s: float) -> Ticket:
        """Count a call that another scheduler started."""
        self._admit(ticket := self._ticket(request, now_s), self.state(url), now_s)
        assert ticket.lease
        if ticket.lease.send_now:
            ticket.lease.send_now()
        if is_prefilled:
            ticket.lease.prefilled()
        return ticket

    def restore(self, request: SchedulingRequest, url: str, sequel: Sequel, ended_s: float) -> None:
        """Count what a call that ended under another scheduler left in the cache. Give the oldest first."""
        if not any(state.resident(request) for state in self.states.values()):
            ticket, state = self._ticket(request, ended_s), self.state(url)
            claim_s = self.claims.length_s(state, ticket.head, ticket.own_tokens)
            resident = state.residency.start(request.conversation, request.tenant, ticket.head, 0)
            resident.rank, state.last_release_s = ticket.rank, max(state.last_release_s, ended_s)
            claim_s *= sequel is Sequel.ROUND
            state.residency.finish(resident, ticket.own_tokens, Outcome(sequel), ended_s, claim_s)
            state.residency.evict_down_to(state.capacity.tokens)
            self.claims.watch(state, resident)

    def is_idle(self, url: str) -> bool:
        """Whether no call runs there, and none waits."""
        return not self._queue and not (url in self.states and self.states[url].running_calls)

    def load(self, url: str, now_s: float) -> Load:
        if (state := self.states.get(url)) is None:
            return Load()
        self._lapse_claims(now_s)
        return Load(
            state.running_calls - len(state.offload.queue),
            state.backlog.tokens,
            self._queue.calls_from(url) + len(state.offload.queue),
            state.residency.active.tokens,
            *state.residency.expected_back(now_s),
        )

    def state(self, url: str) -> ReplicaState:
        if url not in self.states:
            self.states[url] = ReplicaState(url, self.costs[url], self._tenant_tokens)
        return self.states[url]

    def _ticket(self, request: SchedulingRequest, now_s: float) -> Ticket:
        head = CachedHead(request.head, min(request.head_tokens, request.prompt_tokens))
        # An answer that is not streamed is silent while it waits, so a proxy may cut it.
        is_silent = request.copy and request.copy.form == "whole"
        wait_s = self._max_unstreamed_wait_s if is_silent else self.max_wait_s
        return Ticket(request, now_s, (request.batch, self._next_turn()), head, now_s + wait_s)

    def _keep_place(self, ticket: Ticket, key: bytes) -> None:
        """A retry has the rank of its first try, and all its tries together wait no longer than one may."""
        request = ticket.request
        place = self._unanswered.pop(key, None)
        if place and ticket.submitted_s - place.last_try_s <= self.max_wait_s + _RETRY_GAP_S:
            self._unanswered[key] = place._replace(last_try_s=ticket.submitted_s)
            ticket.rank = request.batch, min(ticket.rank[1], place.turn)
            if not request.batch:
                ticket.deadline_s = min(ticket.deadline_s, place.first_try_s + self.max_wait_s)

    def _next_turn(self) -> int:
        self._turns += 1
        return self._turns

    def _welcome_back(self, ticket: Ticket, home: ReplicaState) -> None:
        request, resident = ticket.request, home.resident(ticket.request)
        if resident and not resident.calls and self.claims.came_back(home, resident, ticket.submitted_s):
            ticket.in_progress, ticket.rank = True, (request.batch, resident.rank[1])
            if resident.sequel is Sequel.ROUND and 0 < request.warm_tokens <= request.prompt_tokens:
                home.capacity.saw_round(request.prompt_tokens - request.warm_tokens)

    def _enqueue(self, ticket: Ticket, replicas: Collection[str]) -> None:
        queue = self._queue
        # One tenant's flood must not shut the others out.
        over_share = queue.by_tenant[ticket.request.tenant] * len(queue.by_tenant) >= len(queue)
        if not replicas or len(queue) >= self._max_waiting_calls * (1 if over_share else 2):
            self._refuse(ticket)
        else:
            ticket.replicas = frozenset(replicas)
            queue.add(ticket)
            if copy := ticket.request.copy:
                self._unanswered.setdefault(
                    copy.key, _Place(ticket.rank[1], ticket.submitted_s, ticket.submitted_s)
                )
            self._offer_roomy(ticket.replicas)

    def _fill(self, state: ReplicaState, now_s: float) -> Iterator[Ticket]:
        while True:
            ticket, at_s = self.rules.next_for(state)
            if ticket is None or at_s > now_s:
                self._offers_s[state.url] = at_s
                return
            self._queue.remove(ticket)
            self._admit(ticket if at_s == -math.inf else self._promoted(ticket), state, now_s)
            self._offer_roomy(ticket.replicas)
            yield ticket

    def _end_wait(self, ticket: Ticket, now_s: float) -> None:
        if state := self.rules.last_resort(ticket):
            self._admit(self._promoted(ticket), state, now_s)
        else:
            self._refuse(ticket)
        self._offer_roomy(ticket.replicas)

    def _promoted(self, ticket: Ticket) -> Ticket:
        """A call let in without room outranks those before it, or it would yield again at its next round."""
        ticket.rank = (ticket.request.batch, -self._next_turn())
        return ticket

    def _refuse(self, ticket: Ticket) -> None:
        ticket.retry_after_s = max(1.0, self.max_wait_s / 4)

    def _admit(self, ticket: Ticket, state: ReplicaState, now_s: float, is_small: bool = False) -> None:
        if state.url != ticket.request.warm_on:
            self._leave_home(ticket.request, for_good=True)
        ticket.lease = state.start(ticket, now_s, partial(self._release, state), is_small)

    def _leave_home(self, request: SchedulingRequest, for_good: bool = False) -> None:
        home = self.states.get(request.warm_on or "")
        if home and (resident := home.resident(request)):
            home.residency.unclaim(resident)
            if for_good and not resident.calls:
                resident.sequel = Sequel.NOTHING
            self._offer(home)

    def _release(self, state: ReplicaState, lease: Allocation, now_s: float, outcome: Outcome) -> None:
        head, claim_s = lease.resident.head, 0.0
        if self._unanswered and lease.request.copy and outcome.sequel is not Sequel.NOTHING:
            self._unanswered.pop(lease.request.copy.key, None)
        if lease.small_tokens:
            # Or an agent would get past admission by starting small.
            outcome = replace(outcome, sequel=Sequel.NOTHING, guessed=False)
        if outcome.sequel is Sequel.ROUND and self.states.get(state.url) is state:
            tokens = lease.request.prompt_tokens - head.tokens
            claim_s = self.claims.length_s(state, head, tokens)
        state.finish(lease, now_s, outcome, claim_s)
        self.claims.watch(state, lease.resident)
        self._offer(state)

    def _lapse_claims(self, now_s: float) -> None:
        for state in self.claims.lapse(now_s):
            self._offer(state)

    def _offer(self, state: ReplicaState) -> None:
        if self._queue and state.url in self.states:
            self._offers_s[state.url] = -math.inf

    def _offer_roomy(self, replicas: frozenset[str]) -> None:
        """The queue has changed. Its first may fit where another did not, and idle replicas need timers."""
        if first := self._queue.first_of(replicas):
            for url, state in self.states.items():
                untimed = not state.running_calls and self._offers_s.get(url, math.inf) == math.inf
                roomy = state.may_have_room(first) and state.shortfall_tokens(first) <= 0
                if url in replicas and (untimed or roomy):
                    self._offer(state)

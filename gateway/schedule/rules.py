"""Where a call may go and who goes first. These read the replicas and the queue, and change neither."""

import math
from collections.abc import Callable, Iterable, Mapping

from gateway.schedule.replica_state import ReplicaState
from gateway.schedule.ticket import Ticket
from gateway.schedule.wait_queue import WaitQueue

# A call may pass one that is this many times its size.
_PASSING_FACTOR = 4
# Moves that avoid a shorter wait cost reuse and leave turn times as they were.
_LEAST_WAIT_TO_MOVE_S = 10.0


class Rules:
    def __init__(
        self, states: Mapping[str, ReplicaState], queue: WaitQueue, tenant_tokens: Mapping[str, int]
    ) -> None:
        self._states, self._queue, self._tenant_tokens = states, queue, tenant_tokens

    def place(
        self,
        ticket: Ticket,
        home: ReplicaState | None,
        states: Callable[[], Iterable[ReplicaState]],
        now_s: float,
    ) -> ReplicaState | None:
        """The replica for a call that has just come, or None if it must wait."""
        if home is None or not home.retains(ticket.request):
            return self._cheapest(ticket, states(), now_s, pressed=False)
        if not self._may_stay(ticket, home):
            # Room elsewhere is better spent on a waiting call that has no cache to lose.
            return (
                None if self._queue.first(home.url) else self._cheapest(ticket, states(), now_s, pressed=True)
            )
        wait_s = home.backlog.wait_s(now_s)
        if wait_s <= max(_LEAST_WAIT_TO_MOVE_S, home.miss_s(ticket.request.prompt_tokens, 0)):
            return home
        other = self._cheapest(ticket, states(), now_s, pressed=True)
        return other if other and wait_s > other.move_s(ticket, now_s) else home

    def place_small(
        self, ticket: Ticket, states: Iterable[ReplicaState], now_s: float
    ) -> ReplicaState | None:
        """For an interactive call that has no room, but would evict next to nothing."""
        takers = (
            () if ticket.request.batch else (s for s in open_to(ticket, states) if s.takes_as_small(ticket))
        )
        return min(takers, key=lambda state: state.price(ticket, now_s), default=None)

    def next_for(self, state: ReplicaState) -> tuple[Ticket | None, float]:
        """The call that the replica takes next, and when: at once if it fits, else when claims give way."""
        tickets = sorted(self._queue.front(state.url), key=lambda ticket: self._order_at(state, ticket))
        if not state.accepts_new:
            tickets = [each for each in tickets if state in open_to(each, self.known(each.replicas))]
        if not tickets:
            return None, math.inf
        first = tickets[0]
        for ticket in tickets:
            if (ticket is first or self._may_pass(ticket, first, state)) and state.shortfall_tokens(
                ticket
            ) <= 0:
                return ticket, -math.inf
        return first, state.gives_way_s(first)

    def last_resort(self, ticket: Ticket) -> ReplicaState | None:
        """For a call that has waited its longest. Batch work is refused while interactive calls wait."""
        states = open_to(ticket, self.known(ticket.replicas))
        state = min(states, key=lambda state: (state.shortfall_tokens(ticket), state.url), default=None)
        first = self._queue.first(state.url) if state else None
        return None if ticket.request.batch and first and not first.request.batch else state

    def known(self, replicas: Iterable[str]) -> list[ReplicaState]:
        return [self._states[url] for url in replicas if url in self._states]

    def _cheapest(
        self, ticket: Ticket, states: Iterable[ReplicaState], now_s: float, pressed: bool
    ) -> ReplicaState | None:
        roomy = [state for state in open_to(ticket, states) if state.may_have_room(ticket)]
        if len(roomy) > 1:
            roomy.sort(key=lambda state: state.price(ticket, now_s))
        return next((state for state in roomy if self._may_enter(ticket, state, pressed)), None)

    def _may_stay(self, ticket: Ticket, home: ReplicaState) -> bool:
        resident = home.resident(ticket.request)
        if not (resident and (resident.active or ticket.in_progress)):
            return self._may_enter(ticket, home, pressed=False)
        first = self._queue.first(home.url)
        return not (first and self._yields(ticket, first)) and home.keeps(ticket, resident)

    def _may_enter(self, ticket: Ticket, state: ReplicaState, pressed: bool) -> bool:
        first, order = self._queue.first(state.url), self._queue.order
        if first and order(ticket) > order(first) and not self._may_pass(ticket, first, state):
            return False
        return state.shortfall_tokens(ticket, pressed or first is not None) <= 0

    def _may_pass(self, ticket: Ticket, first: Ticket, state: ReplicaState) -> bool:
        new_tokens = ticket.request.prompt_tokens - state.warm_tokens(ticket)
        return new_tokens * _PASSING_FACTOR <= first.request.prompt_tokens and not self._yields(ticket, first)

    def _yields(self, ticket: Ticket, waiting: Ticket) -> bool:
        """Batch work yields to interactive, and a tenant to one that would still hold less after the swap."""
        mine, theirs = ticket.request, waiting.request
        if mine.batch != theirs.batch:
            return mine.batch
        held, held_by_them = (self._tenant_tokens.get(each.tenant, 0) for each in (mine, theirs))
        return held - ticket.own_tokens > held_by_them + waiting.own_tokens

    def _order_at(self, state: ReplicaState, ticket: Ticket) -> tuple[bool, int, int, int]:
        """As in the queue, but one that is warm here goes early, and one that is warm elsewhere late."""
        batch, tenant_tokens, turn = self._queue.order(ticket)
        home = self._states.get(ticket.request.warm_on or "")
        is_warm = home is not None and 2 * home.warm_tokens(ticket) > ticket.request.prompt_tokens
        return batch, tenant_tokens, is_warm * (-1 if home is state else 1), turn


def open_to(ticket: Ticket, states: Iterable[ReplicaState]) -> list[ReplicaState]:
    """A draining replica takes only the conversations that it retains, unless no other is left."""
    states, request = list(states), ticket.request
    return [s for s in states if s.accepts_new or (s.url == request.warm_on and s.retains(request))] or states

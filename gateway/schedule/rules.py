"""Where a call may go and who goes first. These read the replicas and the line, and change neither."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gateway.schedule.demand import Demand
from gateway.schedule.line import Line
from gateway.schedule.residency import Resident
from gateway.schedule.seat import Seat
from gateway.schedule.ticket import Ticket

# A call may pass one that is this many times its size.
_PASSING_FACTOR = 4
# Moves that avoid a shorter wait cost reuse and leave turn times as they were.
_LEAST_WAIT_TO_MOVE_S = 10.0


class Rules:
    def __init__(self, seats: Mapping[str, Seat], line: Line, tenant_tokens: Mapping[str, int]) -> None:
        self._seats, self._line, self._tenant_tokens = seats, line, tenant_tokens

    def place(
        self, ticket: Ticket, home: Seat | None, seats: Callable[[], Iterable[Seat]], now_s: float
    ) -> Seat | None:
        """The replica for a call that has just come, or None if it must wait."""
        if home is None or not home.retains(ticket.demand):
            return self._cheapest(ticket, seats(), now_s, pressed=False)
        if not self._may_stay(ticket, home):
            # Room elsewhere is better spent on a waiting call that has no cache to lose.
            return (
                None if self._line.first(home.url) else self._cheapest(ticket, seats(), now_s, pressed=True)
            )
        wait_s = home.backlog.wait_s(now_s)
        if wait_s <= max(_LEAST_WAIT_TO_MOVE_S, home.miss_s(ticket.demand.prompt_tokens, 0)):
            return home
        other = self._cheapest(ticket, seats(), now_s, pressed=True)
        return other if other and wait_s > other.move_s(ticket, now_s) else home

    def added_tokens(self, demand: Demand, now_s: float) -> int:
        """The most that the call takes of its replica's room, beyond any claim."""
        resident = self._claimed(demand, now_s)
        return max(0, demand.prompt_tokens - (resident.head.tokens + resident.tokens if resident else 0))

    def is_routine(self, demand: Demand, unseen_tokens: int, now_s: float) -> bool:
        """Whether the call stays on its replica at once, even if `unseen_tokens` more have started there."""
        home = self._seats.get(demand.warm_on or "")
        if home is None or not home.retains(demand) or home.backlog.wait_s(now_s) > _LEAST_WAIT_TO_MOVE_S:
            return False
        if resident := self._claimed(demand, now_s):
            # Also under pressure, where its claim could lapse while it waited for a turn.
            larger = replace(demand, prompt_tokens=demand.prompt_tokens + unseen_tokens)
            return self._may_stay(
                Ticket(larger, now_s, (demand.batch, resident.rank[1]), resident.head), home
            )
        capacity, agents = home.capacity, home.residency.active.conversations + 1
        wanted = unseen_tokens + demand.prompt_tokens + capacity.output_tokens
        wanted += capacity.margin_tokens(agents) + capacity.headroom_tokens(agents)
        return not self._line.first(home.url) and home.residency.pinned.tokens + wanted <= home.room_tokens

    def next_for(self, seat: Seat) -> tuple[Ticket | None, float]:
        """The call that the replica takes next, and when: at once if it fits, else when claims give way."""
        tickets = sorted(self._line.front(seat.url), key=lambda ticket: self._order_at(seat, ticket))
        if not seat.accepts_new:
            tickets = [each for each in tickets if seat in open_to(each, self.known(each.replicas))]
        if not tickets:
            return None, math.inf
        first = tickets[0]
        for ticket in tickets:
            if (ticket is first or self._may_pass(ticket, first, seat)) and seat.shortfall_tokens(
                ticket
            ) <= 0:
                return ticket, -math.inf
        return first, seat.gives_way_s(first)

    def last_resort(self, ticket: Ticket) -> Seat | None:
        """For a call that has waited its longest. Batch work is refused while interactive calls wait."""
        seats = open_to(ticket, self.known(ticket.replicas))
        seat = min(seats, key=lambda seat: (seat.shortfall_tokens(ticket), seat.url), default=None)
        first = self._line.first(seat.url) if seat else None
        return None if ticket.demand.batch and first and not first.demand.batch else seat

    def known(self, replicas: Iterable[str]) -> list[Seat]:
        return [self._seats[url] for url in replicas if url in self._seats]

    def _claimed(self, demand: Demand, now_s: float) -> Resident | None:
        home = self._seats.get(demand.warm_on or "")
        resident = home.resident(demand) if home else None
        is_claimed = resident and (resident.claim_until_s or 0) > now_s and resident.head.key == demand.head
        return resident if is_claimed else None

    def _cheapest(self, ticket: Ticket, seats: Iterable[Seat], now_s: float, pressed: bool) -> Seat | None:
        roomy = [seat for seat in open_to(ticket, seats) if seat.may_have_room(ticket)]
        roomy.sort(key=lambda seat: seat.price(ticket, now_s))
        return next((seat for seat in roomy if self._may_enter(ticket, seat, pressed)), None)

    def _may_stay(self, ticket: Ticket, home: Seat) -> bool:
        resident = home.resident(ticket.demand)
        if not (resident and (resident.active or ticket.in_progress)):
            return self._may_enter(ticket, home, pressed=False)
        first = self._line.first(home.url)
        return not (first and self._yields(ticket, first)) and home.keeps(ticket, resident)

    def _may_enter(self, ticket: Ticket, seat: Seat, pressed: bool) -> bool:
        first, order = self._line.first(seat.url), self._line.order
        if first and order(ticket) > order(first) and not self._may_pass(ticket, first, seat):
            return False
        return seat.shortfall_tokens(ticket, pressed or first is not None) <= 0

    def _may_pass(self, ticket: Ticket, first: Ticket, seat: Seat) -> bool:
        new_tokens = ticket.demand.prompt_tokens - seat.warm_tokens(ticket)
        return new_tokens * _PASSING_FACTOR <= first.demand.prompt_tokens and not self._yields(ticket, first)

    def _yields(self, ticket: Ticket, waiting: Ticket) -> bool:
        """Batch work yields to interactive, and a tenant to one that would still hold less after the swap."""
        mine, theirs = ticket.demand, waiting.demand
        if mine.batch != theirs.batch:
            return mine.batch
        held, held_by_them = (self._tenant_tokens.get(each.tenant, 0) for each in (mine, theirs))
        return held - ticket.own_tokens > held_by_them + waiting.own_tokens

    def _order_at(self, seat: Seat, ticket: Ticket) -> tuple[bool, int, int, int]:
        """As in the line, but one that is still warm here goes early, and one that is warm elsewhere late."""
        batch, tenant_tokens, turn = self._line.order(ticket)
        home = self._seats.get(ticket.demand.warm_on or "")
        is_warm = home is not None and 2 * home.warm_tokens(ticket) > ticket.demand.prompt_tokens
        return batch, tenant_tokens, is_warm * (-1 if home is seat else 1), turn


def open_to(ticket: Ticket, seats: Iterable[Seat]) -> list[Seat]:
    """A draining replica takes only the conversations that it retains, unless no other is left."""
    seats, demand = list(seats), ticket.demand
    return [s for s in seats if s.accepts_new or (s.url == demand.warm_on and s.retains(demand))] or seats

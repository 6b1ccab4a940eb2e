"""Placement and admission: which replica serves a call, and when."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

from gateway.schedule.cost import CostModel
from gateway.schedule.demand import Demand, Outcome, Sequel
from gateway.schedule.gaps import Gaps
from gateway.schedule.line import Line
from gateway.schedule.residency import Head, Resident
from gateway.schedule.seat import Seat
from gateway.schedule.ticket import Lease, Ticket

# A move costs the fleet a prefill as well as the call, so the wait at home must be this many times longer.
_MOVE_FACTOR = 2.0
# A call may pass one that is this many times its size.
_PASSING_FACTOR = 4
_LEAST_WEIGHT = 0.01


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


class Scheduler:
    """Call `advance` once `next_due_s` has come, which any other method may bring forward."""

    def __init__(self, max_wait_s: float = 120.0, max_waiting_calls: int = 4096) -> None:
        self._max_wait_s, self._max_waiting_calls = max_wait_s, max_waiting_calls
        self.costs: defaultdict[str, CostModel] = defaultdict(CostModel)
        self._tenant_tokens: Counter[str] = Counter()
        self._seats: dict[str, Seat] = {}
        self._line, self._gaps = Line(self._tenant_tokens), Gaps()
        self._claims: list[tuple[float, int, Seat, Resident]] = []
        self._serial = itertools.count()
        # When to offer each replica to the line again.
        self._offers_s: dict[str, float] = {}

    def set_replica(
        self, url: str, kv_tokens: int | None, accepts_new: bool = True, weight: float = 1.0
    ) -> None:
        seat = self._seat(url)
        seat.capacity.report(kv_tokens)
        seat.accepts_new, seat.weight = accepts_new, max(_LEAST_WEIGHT, weight)
        self._offer(seat)

    def forget_replica(self, url: str) -> None:
        """Its cache is gone. Its leases may still be released, and waiting calls avoid it until it is set."""
        if seat := self._seats.pop(url, None):
            for resident in list(seat.residency.actives):
                seat.residency.unclaim(resident)
        self._offers_s.pop(url, None)

    def submit(self, demand: Demand, replicas: Collection[str], now_s: float) -> Ticket:
        if not self._line:
            self._expire_claims(now_s)
        home = self._seat(demand.warm_on) if demand.warm_on and demand.warm_on in replicas else None
        resident = home.resident(demand) if home else None
        looping = resident is not None and resident.sequel is Sequel.ROUND
        head = Head(demand.head, min(demand.head_tokens, demand.prompt_tokens))
        ticket = Ticket(
            demand, now_s, (demand.batch, resident.rank[1] if resident and looping else now_s), head
        )
        if home and resident and looping and not resident.calls:
            self._gaps.returned(now_s - resident.idle_since_s, resident.lapsed)
            if demand.warm_tokens:
                home.capacity.saw_round(max(0, demand.prompt_tokens - demand.warm_tokens))
        if seat := self._place(ticket, home, replicas, now_s):
            self._admit(ticket, seat, now_s)
        else:
            self._leave_home(demand)
            self._enqueue(ticket, replicas)
        return ticket

    def advance(self, now_s: float) -> list[Ticket]:
        """The waiting tickets that have just been admitted or refused."""
        self._expire_claims(now_s)
        decided = []
        while (oldest := next(iter(self._line), None)) and oldest.submitted_s + self._max_wait_s <= now_s:
            self._line.remove(oldest)
            self._end_wait(oldest, now_s)
            decided.append(oldest)
        while due := [url for url, at_s in self._offers_s.items() if at_s <= now_s]:
            for url in due:
                decided += self._fill(self._seats[url], now_s)
        return decided

    @property
    def next_due_s(self) -> float | None:
        """None while no call waits. It may lie in the past."""
        if not (oldest := next(iter(self._line), None)):
            return None
        claim_s = self._claims[0][0] if self._claims else math.inf
        return max(
            oldest.submitted_s, min(oldest.submitted_s + self._max_wait_s, claim_s, *self._offers_s.values())
        )

    def withdraw(self, ticket: Ticket, now_s: float | None = None) -> None:
        """For a client that left. If the ticket was admitted meanwhile, its lease is released."""
        if ticket in self._line:
            self._line.remove(ticket)
            self._offer_all(ticket.replicas)
        elif ticket.lease:
            ticket.lease.release(ticket.submitted_s if now_s is None else now_s, Outcome())

    def redirect(self, ticket: Ticket, replicas: Collection[str]) -> None:
        """Change where a waiting ticket may go. It keeps its place in the line."""
        if ticket in self._line:
            self._line.redirect(ticket, frozenset(replicas))
            self._offer_all(replicas)

    @property
    def waiting_calls(self) -> int:
        return len(self._line)

    def load(self, url: str, now_s: float) -> Load:
        if (seat := self._seats.get(url)) is None:
            return Load()
        self._expire_claims(now_s)
        return Load(
            seat.running_calls,
            seat.backlog.tokens,
            sum(1 for _ in self._line.from_home(url)),
            seat.residency.active.tokens,
            *seat.residency.expected_back(now_s),
        )

    def _seat(self, url: str) -> Seat:
        if url not in self._seats:
            self._seats[url] = Seat(url, self.costs[url], self._tenant_tokens)
        return self._seats[url]

    def _place(
        self, ticket: Ticket, home: Seat | None, replicas: Collection[str], now_s: float
    ) -> Seat | None:
        stays = (
            home is not None
            and home.warm_tokens(ticket) > ticket.head.tokens
            and self._may_stay(ticket, home)
        )
        if home and stays:
            home_s = home.first_token_s(ticket, now_s)
            if home_s <= _MOVE_FACTOR * home.prefill_s(ticket.demand.prompt_tokens, 0):
                return home
        seats = _open_to(ticket, map(self._seat, replicas))
        seats.sort(key=lambda seat: seat.price(ticket))
        best = next((seat for seat in seats if self._may_enter(ticket, seat)), None)
        if home and stays and not (best and home_s > _MOVE_FACTOR * best.first_token_s(ticket, now_s)):
            return home
        return best

    def _may_stay(self, ticket: Ticket, home: Seat) -> bool:
        resident = home.resident(ticket.demand)
        if not (resident and resident.active):
            return self._may_enter(ticket, home)
        first = self._line.first(home.url)
        return not (first and self._yields(ticket, first)) and home.keeps(ticket, resident)

    def _may_enter(self, ticket: Ticket, seat: Seat) -> bool:
        return seat.shortfall_tokens(ticket) <= 0 and self._may_pass(ticket, self._line.first(seat.url), seat)

    def _may_pass(self, ticket: Ticket, first: Ticket | None, seat: Seat) -> bool:
        if first is None or self._line.order(ticket) <= self._line.order(first):
            return True
        new_tokens = ticket.demand.prompt_tokens - seat.warm_tokens(ticket)
        return not self._yields(ticket, first) and new_tokens * _PASSING_FACTOR <= first.demand.prompt_tokens

    def _yields(self, ticket: Ticket, waiting: Ticket) -> bool:
        """Batch work yields to interactive, and a tenant to one that would still hold less after the swap."""
        mine, theirs = ticket.demand, waiting.demand
        if mine.batch != theirs.batch:
            return mine.batch
        tokens = self._tenant_tokens
        return tokens[mine.tenant] - ticket.own_tokens > tokens[theirs.tenant] + waiting.own_tokens

    def _enqueue(self, ticket: Ticket, replicas: Collection[str]) -> None:
        line = self._line
        # One tenant's flood must not shut the others out.
        over_share = line.by_tenant[ticket.demand.tenant] * len(line.by_tenant) >= len(line)
        if not replicas or len(line) >= self._max_waiting_calls * (1 if over_share else 2):
            return self._refuse(ticket)
        ticket.replicas = frozenset(replicas)
        line.add(ticket)
        return self._offer_all(url for url in replicas if not self._seats[url].running_calls)

    def _fill(self, seat: Seat, now_s: float) -> list[Ticket]:
        admitted = []
        while ticket := self._next_for(seat, now_s):
            self._line.remove(ticket)
            self._admit(ticket, seat, now_s)
            admitted.append(ticket)
        if admitted:
            # Another call is first now, and may fit where its predecessor did not.
            self._offer_all(admitted[-1].replicas - {seat.url})
        return admitted

    def _next_for(self, seat: Seat, now_s: float) -> Ticket | None:
        self._offers_s.pop(seat.url, None)
        line = self._line
        warm = [
            each for each in line.from_home(seat.url) if seat.url in each.replicas and seat.warm_tokens(each)
        ]
        tickets = sorted(warm + line.front(seat.url), key=line.order)
        if not seat.accepts_new:
            tickets = [each for each in tickets if seat in _open_to(each, self._known(each.replicas))]
        if not tickets:
            return None
        first = tickets[0]
        for ticket in tickets:
            if self._may_pass(ticket, first, seat) and seat.shortfall_tokens(ticket) <= 0:
                return ticket
        if (at_s := seat.gives_way_s(first, seat.shortfall_tokens(first))) <= now_s:
            return _promoted(first, now_s)
        if at_s < math.inf:
            self._offers_s[seat.url] = at_s
        return None

    def _end_wait(self, ticket: Ticket, now_s: float) -> None:
        seats = _open_to(ticket, self._known(ticket.replicas))
        seat = min(seats, key=lambda seat: (seat.shortfall_tokens(ticket), seat.url), default=None)
        first = self._line.first(seat.url) if seat else None
        if seat is None or (ticket.demand.batch and first and not first.demand.batch):
            self._refuse(ticket)
        else:
            self._admit(_promoted(ticket, now_s), seat, now_s)
        self._offer_all(ticket.replicas)

    def _refuse(self, ticket: Ticket) -> None:
        ticket.retry_after_s = max(1.0, self._max_wait_s / 4)

    def _admit(self, ticket: Ticket, seat: Seat, now_s: float) -> None:
        if seat.url != ticket.demand.warm_on:
            self._leave_home(ticket.demand, for_good=True)
        ticket.lease = seat.start(ticket, now_s, partial(self._release, seat))

    def _leave_home(self, demand: Demand, for_good: bool = False) -> None:
        home = self._seats.get(demand.warm_on or "")
        if home and (resident := home.resident(demand)):
            home.residency.unclaim(resident)
            if for_good:
                resident.sequel = Sequel.NOTHING
            self._offer(home)

    def _release(self, seat: Seat, lease: Lease, now_s: float, outcome: Outcome) -> None:
        claim_s, tokens = 0.0, lease.demand.prompt_tokens - lease.resident.head.tokens
        if outcome.sequel is Sequel.ROUND and self._seats.get(seat.url) is seat and tokens > 0:
            miss_s = seat.prefill_s(tokens, lease.resident.head.tokens)
            claim_s = self._gaps.claim_s(miss_s, tokens / seat.capacity.tokens)
        seat.finish(lease, now_s, outcome, claim_s)
        if (until_s := lease.resident.claim_until_s) is not None:
            heapq.heappush(self._claims, (until_s, next(self._serial), seat, lease.resident))
        self._offer(seat)

    def _expire_claims(self, now_s: float) -> None:
        """Also drops the entries of claims that were taken up, so that the first is a true deadline."""
        while self._claims:
            until_s, _, seat, resident = self._claims[0]
            if resident.claim_until_s == until_s:
                if until_s > now_s:
                    return
                resident.lapsed = True
                self._gaps.lapsed()
                seat.residency.unclaim(resident)
                self._offer(seat)
            heapq.heappop(self._claims)

    def _known(self, replicas: Iterable[str]) -> list[Seat]:
        return [self._seats[url] for url in replicas if url in self._seats]

    def _offer(self, seat: Seat) -> None:
        if self._line and seat.url in self._seats:
            self._offers_s[seat.url] = -math.inf

    def _offer_all(self, replicas: Iterable[str]) -> None:
        for seat in self._known(sorted(replicas)):
            self._offer(seat)


def _open_to(ticket: Ticket, seats: Iterable[Seat]) -> list[Seat]:
    """A draining replica takes only its own conversations, unless no other is left."""
    seats = list(seats)
    return [seat for seat in seats if seat.accepts_new or seat.url == ticket.demand.warm_on] or seats


def _promoted(ticket: Ticket, now_s: float) -> Ticket:
    """A call let in without room outranks those before it, or it would yield again at its next round."""
    ticket.rank = (ticket.demand.batch, -now_s)
    return ticket

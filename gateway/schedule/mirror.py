"""Keep a scheduler in step with those of other gateways: it holds their calls as it holds its own.

Whichever gateway has the turn decides for the whole line, so any may start or refuse a call that waits.
Only a call's own gateway ends it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import structs

from gateway.schedule import caches
from gateway.schedule.news import Ended, Name, Placed, Prefilled, Refused, Schedule, Timed, Wish
from gateway.schedule.request import Outcome, SchedulingRequest
from gateway.schedule.residency import CachedHead
from gateway.schedule.scheduler import Scheduler
from gateway.schedule.spans import Span
from gateway.schedule.ticket import Ticket
from gateway.schedule.witness import Witness

_MOST_CONVERSATIONS_TOLD = 20_000


class Mirror(Witness):
    def __init__(
        self, scheduler: Scheduler, gateway: str, tell: Callable[[object], None], clock: Callable[[], float]
    ) -> None:
        self._scheduler, self._gateway, self._tell, self._clock = scheduler, gateway, tell, clock
        # While no other gateway listens, no news is even written.
        self.has_listeners = False
        self._is_following = False
        self._numbers = itertools.count()
        self._tickets: dict[Name, Ticket] = {}
        self._names: dict[Ticket, Name] = {}
        scheduler.witness = self

    def placed(self, ticket: Ticket) -> None:
        if ticket not in self._names:
            self._track(Name(self._gateway, next(self._numbers)), ticket)
        if self._speaks:
            self._tell(self._describe(ticket))

    def prefilled(self, ticket: Ticket) -> None:
        if self._speaks:
            self._tell(Prefilled(self._names[ticket]))

    def ended(self, ticket: Ticket, outcome: Outcome, claim_s: float) -> None:
        if (name := self._untrack(ticket)) and self._speaks:
            self._tell(Ended(name, outcome, claim_s))

    def refused(self, ticket: Ticket) -> None:
        if (name := self._untrack(ticket)) and self._speaks:
            self._tell(Refused(name))

    def timed(self, replica: str, tokens: tuple[int, int, int], span: Span, other_calls: int) -> None:
        if self._speaks:
            now_s = self._clock()
            self._tell(Timed(replica, tokens, (now_s - span.start_s, now_s - span.end_s), other_calls))

    def state(self) -> Schedule:
        states, now_s = self._scheduler.states, self._clock()
        most = _MOST_CONVERSATIONS_TOLD // max(1, len(states))
        return Schedule(
            [self._describe(ticket) for ticket in self._names if ticket.is_own],
            {url: caches.describe(state, now_s, most) for url, state in states.items()},
            self._scheduler.claims.gaps.learned,
        )

    def hear(self, gateway: str, news: Placed | Prefilled | Ended | Refused) -> Ticket | None:
        """The call that the news is of, if it is known here."""
        ticket, is_owner = self._tickets.get(news.name), gateway == news.name.gateway
        if isinstance(news, Placed) and news.name.gateway == self._gateway and not ticket:
            # It was started just as it ended here.
            self._tell(Ended(news.name, Outcome(), 0.0))
        with self._following():
            match news:
                case Placed() if is_owner or (ticket and not ticket.lease):
                    return self._place(news, is_new=True)
                case Prefilled() if ticket and ticket.lease:
                    ticket.lease.prefilled()
                case Ended() if ticket:
                    self._end(ticket, news.outcome, news.claim_s)
                case Refused() if ticket:
                    self._scheduler.refuse(ticket)
        return ticket

    def hear_timed(self, news: Timed) -> None:
        now_s = self._clock()
        with self._following():
            span = Span(now_s - news.ages_s[0], now_s - news.ages_s[1])
            self._scheduler.costs[news.replica].observe(*news.tokens, span, news.other_calls)

    def hear_state(self, gateway: str, state: Schedule) -> None:
        scheduler = self._scheduler
        self.forget_gateway(gateway, but={call.name for call in state.calls})
        scheduler.claims.gaps.adopt(state.gaps)
        for url, cache in state.caches.items():
            caches.adopt(scheduler.state(url), scheduler.claims, cache, self._clock())
            scheduler.saw_turn(max((abs(each.rank[1]) for each in cache.conversations), default=0))
        with self._following():
            for call in state.calls:
                self._place(call, is_new=False)

    def forget_gateway(self, gateway: str, but: set[Name] | None = None) -> None:
        """Its calls end with it. Claims stay, since their conversations can come back through another."""
        with self._following():
            for name, ticket in list(self._tickets.items()):
                if name.gateway == gateway and name not in (but or ()):
                    self._end(ticket, Outcome(), 0.0)

    def _place(self, news: Placed, is_new: bool) -> Ticket:
        scheduler, now_s, ticket = self._scheduler, self._clock(), self._tickets.get(news.name)
        if ticket is None:
            request = SchedulingRequest(*structs.astuple(news.wish))
            head = CachedHead(request.head, min(request.head_tokens, request.prompt_tokens))
            ticket = Ticket(request, now_s - news.age_s, (request.batch, news.turn), head, is_own=False)
            self._track(news.name, ticket)
            if is_new:
                scheduler.note_arrival(ticket)
        if not ticket.lease:
            ticket.in_progress = news.in_progress
            scheduler.put(ticket, news.turn, news.replica or frozenset(news.replicas), now_s)
        return ticket

    def _end(self, ticket: Ticket, outcome: Outcome, claim_s: float) -> None:
        if ticket.lease:
            ticket.claim_s = claim_s
            ticket.lease.release(self._clock(), outcome)
        else:
            self._scheduler.withdraw(ticket)

    def _describe(self, ticket: Ticket) -> Placed:
        request, replica = ticket.request, ticket.lease.replica if ticket.lease else None
        wish = Wish(*(getattr(request, name) for name in Wish.__struct_fields__))
        age_s, replicas = self._clock() - ticket.submitted_s, [] if replica else list(ticket.replicas)
        return Placed(self._names[ticket], wish, ticket.rank[1], ticket.in_progress, age_s, replica, replicas)

    def _track(self, name: Name, ticket: Ticket) -> None:
        self._tickets[name], self._names[ticket] = ticket, name

    def _untrack(self, ticket: Ticket) -> Name | None:
        if name := self._names.pop(ticket, None):
            del self._tickets[name]
        return name

    @property
    def _speaks(self) -> bool:
        return self.has_listeners and not self._is_following

    @contextmanager
    def _following(self) -> Iterator[None]:
        self._is_following = True
        try:
            yield
        finally:
            self._is_following = False

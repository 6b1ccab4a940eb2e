"""The policies under comparison: three common ones, and the gateway's own scheduler."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from itertools import count
from typing import Any

from simpy import Environment, Event
from xxhash import xxh3_64_intdigest

from bench.simulate.profile import Profile
from gateway.schedule.request import Outcome, SchedulingRequest
from gateway.schedule.scheduler import Scheduler
from gateway.schedule.spans import Span
from gateway.schedule.ticket import Allocation, Ticket


class Passage:
    """One call's way through a router."""

    def __init__(self, replica: str) -> None:
        self.replica = replica

    def prefilled(self, prompt_tokens: int, cached_tokens: int, span: Span) -> None:
        pass

    def release(self, outcome: Outcome) -> None:
        pass


class RoundRobin:
    def __init__(self, clock: Environment, replicas: Sequence[str], profile: Profile) -> None:
        self._replicas, self._turns = replicas, count()
        self.running_calls = dict.fromkeys(replicas, 0)
        self.refusals = 0

    def route(self, session: str, request: SchedulingRequest) -> Generator[Event, Any, Passage]:
        yield from ()
        return Passage(self._pick(session))

    def cordon(self, replica: str) -> None:
        pass

    def replaced(self, replica: str) -> None:
        pass

    def _pick(self, session: str) -> str:
        return self._replicas[next(self._turns) % len(self._replicas)]


class LeastLoad(RoundRobin):
    def _pick(self, session: str) -> str:
        start = next(self._turns) % len(self._replicas)
        return min([*self._replicas[start:], *self._replicas[:start]], key=self.running_calls.__getitem__)


class SessionHashing(RoundRobin):
    """Every client sends it a true session id."""

    def _pick(self, session: str) -> str:
        return self._replicas[xxh3_64_intdigest(session.encode()) % len(self._replicas)]


class Warmline(RoundRobin):
    def __init__(self, clock: Environment, replicas: Sequence[str], profile: Profile) -> None:
        super().__init__(clock, replicas, profile)
        self.clock, self.scheduler = clock, Scheduler()
        self._waiters: dict[Ticket, Event] = {}
        self._alarm_s = math.inf
        kv_tokens = max(profile.kv_tokens, profile.cpu_tokens)
        self._set = partial(self.scheduler.set_replica, kv_tokens=kv_tokens, tiers=profile.tiers)
        for url in replicas:
            self._set(url)

    def cordon(self, replica: str) -> None:
        self._set(replica, accepts_new=False)

    def replaced(self, replica: str) -> None:
        self.scheduler.note_restart(replica)
        self._set(replica)
        self.advance()

    def route(self, session: str, request: SchedulingRequest) -> Generator[Event, Any, Passage]:
        while True:
            ticket = self.scheduler.submit(request, self._replicas, self.clock.now)
            if ticket.lease is None and ticket.retry_after_s is None:
                decided = self._waiters[ticket] = self.clock.event()
                self.advance()
                yield decided
            if ticket.lease:
                self.advance()
                yield from self._wait_for_gpu(ticket, ticket.lease)
                return _Leased(self, ticket.lease)
            self.refusals += 1
            yield self.clock.timeout(ticket.retry_after_s or 0)

    def advance(self) -> None:
        for ticket in self.scheduler.advance(self.clock.now):
            self._waiters.pop(ticket).succeed()
        if (due_s := self.scheduler.next_due_s) is not None and due_s < self._alarm_s:
            self._alarm_s = due_s
            # A little late, so that rounding cannot make it early.
            self.clock.timeout(due_s - self.clock.now + 1e-6).callbacks.append(self._ring)

    def _wait_for_gpu(self, ticket: Ticket, lease: Allocation) -> Generator[Event, Any, None]:
        if lease.send_now:
            sent = self.clock.event()
            lease.on_sent = sent.succeed
            left_s = ticket.deadline_s - self.clock.now
            yield sent | self.clock.timeout(max(0.0, left_s))
        if lease.send_now:
            lease.send_now()

    def _ring(self, _: Event) -> None:
        if self._alarm_s <= self.clock.now:
            self._alarm_s = math.inf
            self.advance()


class _Leased(Passage):
    def __init__(self, router: Warmline, lease: Allocation) -> None:
        super().__init__(lease.replica)
        self._router, self._lease = router, lease

    def prefilled(self, prompt_tokens: int, cached_tokens: int, span: Span) -> None:
        self._lease.prefilled()
        cost = self._router.scheduler.costs[self.replica]
        span = span.less(self._lease.reach.reload(prompt_tokens, cached_tokens).seconds)
        cost.observe(prompt_tokens - cached_tokens, cached_tokens, 0, span, self._lease.other_calls)

    def release(self, outcome: Outcome) -> None:
        self._lease.release(self._router.clock.now, outcome)
        self._router.advance()


ROUTERS = {
    "round-robin": RoundRobin,
    "least-load": LeastLoad,
    "session-hashing": SessionHashing,
    "warmline": Warmline,
}

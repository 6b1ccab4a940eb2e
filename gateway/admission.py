"""Run the scheduler against the clock and the fleet, and hold the calls that it tells to wait."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence

from gateway.api.errors import ApiError
from gateway.replicas.fleet import Fleet
from gateway.schedule.demand import Demand, Outcome
from gateway.schedule.scheduler import Scheduler
from gateway.schedule.ticket import Lease, Ticket

# How soon a waiting call learns that replicas have come or gone.
_LOOK_AGAIN_S = 0.5
# Well within the minute after which proxies commonly drop a silent response.
KEEP_ALIVE_S = 10.0


class Admission:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet, self.scheduler = fleet, scheduler
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self.waited_calls = 0
        self._timer: asyncio.TimerHandle | None = None
        # Of each replica that is up, as the scheduler last heard: its boot, and the rest.
        self._told: dict[str, tuple[int, tuple[int | None, bool, float]]] = {}

    async def enter(
        self,
        demand: Demand,
        replicas: Callable[[], Sequence[str]],
        keep_alive: Callable[[], Awaitable[None]] | None = None,
    ) -> Lease:
        """`replicas` says where the call may go now, or raises if nowhere. Hand the lease to `leave`."""
        urls = replicas()
        self._follow_fleet(urls)
        ticket = self.scheduler.submit(demand, urls, time.monotonic())
        try:
            if ticket.lease is None and ticket.retry_after_s is None:
                await self._wait(ticket, replicas, keep_alive)
        except BaseException:
            self.scheduler.withdraw(ticket, time.monotonic())
            raise
        finally:
            self._advance()
        if ticket.lease is None:
            raise _overloaded(ticket)
        return ticket.lease

    def leave(self, lease: Lease, outcome: Outcome) -> None:
        lease.release(time.monotonic(), outcome)
        self._advance()

    async def _wait(
        self,
        ticket: Ticket,
        replicas: Callable[[], Sequence[str]],
        keep_alive: Callable[[], Awaitable[None]] | None,
    ) -> None:
        decided = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        spoke_s = time.monotonic()
        self.waited_calls += 1
        try:
            self._advance()
            while not (await asyncio.wait([decided], timeout=_LOOK_AGAIN_S))[0]:
                urls = replicas()
                self._follow_fleet(urls)
                if ticket.replicas != frozenset(urls):
                    self.scheduler.redirect(ticket, urls)
                self._advance()
                if keep_alive and not decided.done() and time.monotonic() - spoke_s >= KEEP_ALIVE_S:
                    await keep_alive()
                    spoke_s = time.monotonic()
        finally:
            del self._waiting[ticket]

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._waiting:
            return
        for ticket in self.scheduler.advance(time.monotonic()):
            self._waiting[ticket].set_result(None)
        if (due_s := self.scheduler.next_due_s) is not None:
            self._timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._advance)

    def _follow_fleet(self, urls: Sequence[str]) -> None:
        now_s = time.monotonic()
        for url in urls:
            replica = self._fleet.replicas[url]
            state = replica.kv_tokens, replica.accepts_new, round(replica.weight(now_s), 2)
            boot, told = self._told.get(url, (replica.boot, None))
            if boot != replica.boot:
                self.scheduler.forget_replica(url)
            if (boot, told) != (replica.boot, state):
                self.scheduler.set_replica(url, *state)
                self._told[url] = replica.boot, state


def _overloaded(ticket: Ticket) -> ApiError:
    wait_s = math.ceil(ticket.retry_after_s or 1)
    message = f"The replicas' cache is full of conversations in progress. Try again in {wait_s} s."
    return ApiError(429, message, code="overloaded", headers={"retry-after": str(wait_s)})

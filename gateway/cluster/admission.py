"""Run the scheduler against the clock, the fleet and the other gateways, and hold the calls that wait."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial

from gateway.peers.peers import Peers
from gateway.protocol.errors import ApiError
from gateway.schedule.mirror import Mirror
from gateway.schedule.news import Ended, Placed, Prefilled, Refused, Schedule, Timed
from gateway.schedule.request import Outcome, SchedulingRequest
from gateway.schedule.scheduler import Scheduler
from gateway.schedule.ticket import Lease, Ticket
from gateway.schedule.tiers import Tiers
from gateway.upstream.fleet import Fleet

# How soon a waiting call learns that replicas have come or gone.
_LOOK_AGAIN_S = 0.5
# Well within the minute after which proxies commonly drop a silent response.
KEEP_ALIVE_S = 10.0

Replicas = Callable[[], Sequence[str]]
KeepAlive = Callable[[], Awaitable[None]] | None


class Admission:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet, self.scheduler = fleet, scheduler
        self._waiting: dict[Ticket, asyncio.Event] = {}
        self.waited_calls = 0
        self._timer: asyncio.TimerHandle | None = None
        # Of each replica that is up, as the scheduler last heard: its boot, and the rest.
        self._told: dict[str, tuple[int, tuple[int | None, bool, float, Tiers | None]]] = {}
        self.peers = peers = Peers()
        self._mirror = Mirror(scheduler, peers.name, peers.tell, time.monotonic)
        self._wants_turn = False
        # Of the calls that were started without a turn, and that the others may not have heard of.
        self._untold_tokens = 0
        peers.on(Placed, self._hear)
        peers.on(Prefilled, self._hear)
        peers.on(Ended, self._hear)
        peers.on(Refused, self._hear)
        peers.on(Timed, lambda _, news: self._mirror.hear_timed(news))
        peers.on(Schedule, self._hear_state)
        peers.on_meeting.append(self._tell_state)
        peers.on_parting.append(self._forget_gateway)

    async def enter(
        self, request: SchedulingRequest, replicas: Replicas, keep_alive: KeepAlive = None
    ) -> Lease:
        """`replicas` says where the call may go now, or raises if nowhere. Hand the lease to `leave`."""
        deadline_s = time.monotonic() + self.scheduler.max_wait_s
        while True:
            lease = await self._admit(request, replicas, keep_alive)
            try:
                if not lease.send_now or await _wait_for_gpu(lease, deadline_s, replicas, keep_alive):
                    return lease
            except BaseException:
                self.leave(lease, Outcome())
                raise
            self.leave(lease, Outcome())

    def leave(self, lease: Lease, outcome: Outcome) -> None:
        lease.release(time.monotonic(), outcome)
        self._advance()

    def waiting_for(self, urls: Collection[str]) -> int:
        """This gateway's waiting calls that one of these replicas could take."""
        in_line = sum(not ticket.replicas.isdisjoint(urls) for ticket in self._waiting)
        return in_line + sum(
            len(state.offload.queue) for url, state in self.scheduler.states.items() if url in urls
        )

    async def _admit(self, request: SchedulingRequest, replicas: Replicas, keep_alive: KeepAlive) -> Lease:
        urls = replicas()
        self._follow_fleet(urls)
        if self.peers.count and not self._is_routine(request, urls):
            ticket = await self.peers.in_turn(
                partial(self._submit_in_turn, request, replicas), self._withdraw
            )
        else:
            ticket = self.scheduler.submit(request, urls, time.monotonic())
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

    def _is_routine(self, request: SchedulingRequest, urls: Sequence[str]) -> bool:
        """A call needs no turn if it would fit though every gateway started as much at the same moment."""
        rules, now_s = self.scheduler.rules, time.monotonic()
        tokens = rules.added_tokens(request, now_s) + (0 if self.peers.has_told_all else self._untold_tokens)
        is_routine = request.warm_on in urls and rules.is_routine(request, self.peers.count * tokens, now_s)
        self._untold_tokens = tokens if is_routine else 0
        return is_routine

    def _submit_in_turn(self, request: SchedulingRequest, replicas: Replicas) -> Ticket:
        self._follow_fleet(urls := replicas())
        # Room that others have made is first for those that wait.
        self._decide()
        ticket = self.scheduler.submit(request, urls, time.monotonic())
        self._decide()
        return ticket

    def _withdraw(self, ticket: Ticket) -> None:
        self.scheduler.withdraw(ticket, time.monotonic())
        self._advance()

    async def _wait(self, ticket: Ticket, replicas: Replicas, keep_alive: KeepAlive) -> None:
        def look_again() -> None:
            self._follow_fleet(urls := replicas())
            if ticket.replicas != frozenset(urls):
                self.scheduler.redirect(ticket, urls)
            self._advance()

        decided = self._waiting[ticket] = asyncio.Event()
        self.waited_calls += 1
        try:
            self._advance()
            await _hold(decided, look_again, keep_alive)
        finally:
            del self._waiting[ticket]

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.scheduler.next_due_s is None:
            return
        if not self.peers.count:
            self._decide()
        elif self.scheduler.would_decide(time.monotonic()):
            # A gateway with no call in the queue leaves it to those that have one.
            if self.scheduler.waiting_calls and not self._wants_turn:
                self._wants_turn = True
                self.peers.take_turn(self._take_turn)
            return
        self._set_timer()

    def _take_turn(self) -> None:
        self._wants_turn = False
        self._decide()
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due_s := self.scheduler.next_due_s) is not None:
            self._timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._advance)

    def _decide(self) -> None:
        if self.scheduler.next_due_s is not None:
            for ticket in self.scheduler.advance(time.monotonic()):
                self._wake(ticket)

    def _wake(self, ticket: Ticket) -> None:
        if (decided := self._waiting.get(ticket)) and (ticket.lease or ticket.retry_after_s):
            decided.set()

    def _hear(self, gateway: str, news: Placed | Prefilled | Ended | Refused) -> None:
        if isinstance(news, Placed):
            self._follow_those_up([news.replica] if news.replica else news.replicas)
        if ticket := self._mirror.hear(gateway, news):
            self._wake(ticket)
        self._advance()

    def _hear_state(self, gateway: str, state: Schedule) -> None:
        self._follow_those_up(state.caches)
        self._mirror.hear_state(gateway, state)
        self._advance()

    def _tell_state(self) -> None:
        self._mirror.has_listeners = True
        self.peers.tell(self._mirror.state())

    def _forget_gateway(self, gateway: str) -> None:
        self._mirror.has_listeners = bool(self.peers.count)
        self._mirror.forget_gateway(gateway)
        self._advance()

    def _follow_those_up(self, urls: Iterable[str]) -> None:
        replicas = self._fleet.replicas
        self._follow_fleet([url for url in urls if url in replicas and replicas[url].up])

    def _follow_fleet(self, urls: Sequence[str]) -> None:
        now_s = time.monotonic()
        for url in urls:
            if url not in self._told:
                self._prune(now_s)
            replica = self._fleet.replicas[url]
            tiers = self._fleet.replicas.tiers_of(replica)
            state = replica.kv_tokens, replica.accepts_new, round(replica.weight(now_s), 2), tiers
            boot, told = self._told.get(url, (replica.boot, None))
            if boot != replica.boot:
                self.scheduler.note_restart(url)
            if (boot, told) != (replica.boot, state):
                self.scheduler.set_replica(url, *state)
                self._told[url] = replica.boot, state

    def _prune(self, now_s: float) -> None:
        """Under discovery, addresses come and go for ever."""
        members = {*self._fleet.replicas, *self._fleet.replicas.former}
        self._told = {url: told for url, told in self._told.items() if url in members}
        self.scheduler.prune(members, now_s)


async def _wait_for_gpu(lease: Lease, deadline_s: float, replicas: Replicas, keep_alive: KeepAlive) -> bool:
    """False if the replica went down meanwhile."""

    def look_again() -> None:
        if lease.replica not in replicas():
            over.set()
        elif lease.send_now and time.monotonic() >= deadline_s:
            lease.send_now()

    over = asyncio.Event()
    lease.on_sent = over.set
    await _hold(over, look_again, keep_alive)
    return lease.replica in replicas() and not lease.send_now


async def _hold(over: asyncio.Event, look_again: Callable[[], None], keep_alive: KeepAlive) -> None:
    spoke_s = time.monotonic()
    while not over.is_set():
        try:
            async with asyncio.timeout(_LOOK_AGAIN_S):
                await over.wait()
        except TimeoutError:
            look_again()
        if keep_alive and not over.is_set() and time.monotonic() - spoke_s >= KEEP_ALIVE_S:
            await keep_alive()
            spoke_s = time.monotonic()


def _overloaded(ticket: Ticket) -> ApiError:
    wait_s = math.ceil(ticket.retry_after_s or 1)
    message = f"The replicas' cache is full of conversations in progress. Try again in {wait_s} s."
    return ApiError(429, message, code="overloaded", headers={"retry-after": str(wait_s)})

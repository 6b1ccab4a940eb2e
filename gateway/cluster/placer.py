"""Run the scheduler against the clock and the fleet, and tell each call what becomes of it."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from gateway.cluster.messages import Message, Place, Placed, Refused, Running, Waiting
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.schedule.scheduler import Load, Scheduler
from gateway.schedule.ticket import Ticket
from gateway.schedule.tiers import Tiers
from gateway.state.stored_calls import LatestCall
from gateway.upstream.fleet import Fleet


@dataclass(slots=True, eq=False)
class Placement:
    ticket: Ticket
    tell: Callable[[Message], None]
    deadline_s: float = math.inf


class Placer:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet, self.scheduler = fleet, scheduler
        self._waiting: dict[Ticket, Placement] = {}
        self._timer: asyncio.TimerHandle | None = None
        # Of each replica, as the scheduler last heard: its boot, and the rest.
        self._told: dict[str, tuple[int, tuple[int | None, bool, float, Tiers | None]]] = {}

    def place(self, asked: Place, tell: Callable[[Message], None]) -> Placement:
        self._follow_fleet(asked.replicas)
        ticket = self.scheduler.submit(asked.request, asked.replicas, time.monotonic())
        self._report(placement := Placement(ticket, tell, ticket.deadline_s))
        self._advance()
        return placement

    def look_again(self, placement: Placement, replicas: list[str]) -> None:
        ticket, lease, now_s = placement.ticket, placement.ticket.lease, time.monotonic()
        self._follow_fleet(replicas)
        if lease and lease.send_now and lease.replica not in replicas:
            lease.release(now_s, Outcome())
            placement.ticket = self.scheduler.submit(ticket.request, replicas, now_s)
            self._report(placement)
        elif lease and lease.send_now and now_s >= placement.deadline_s:
            lease.send_now()
        elif ticket.replicas != frozenset(replicas):
            self.scheduler.redirect(ticket, replicas)
        self._advance()

    def resume(self, call: Running) -> Placement:
        self._follow_fleet([call.replica])
        ticket = self.scheduler.resume(call.request, call.replica, call.is_prefilled, time.monotonic())
        return Placement(ticket, lambda _: None)

    def restore(self, calls: Iterable[LatestCall]) -> None:
        """Model what the replicas still hold from before this gateway led."""
        clock_gap_s = time.monotonic() - time.time()
        for tenant, node, trace in calls:
            replica = self._fleet.replicas.get(trace.cache.replica)
            if replica and replica.up and trace.cache.boot == replica.boot:
                self._follow_fleet([replica.url])
                head, head_tokens = node.cached_head
                request = SchedulingRequest(
                    node.conversation, node.prompt_tokens, tenant=tenant, head=head, head_tokens=head_tokens
                )
                sequel = Sequel.ROUND if trace.called else Sequel.TURN
                ended_s = min(time.monotonic(), trace.ended_s + clock_gap_s)
                self.scheduler.restore(request, replica.url, sequel, ended_s)

    def prefilled(self, placement: Placement) -> None:
        if lease := placement.ticket.lease:
            lease.prefilled()

    def end(self, placement: Placement, outcome: Outcome) -> None:
        if lease := placement.ticket.lease:
            lease.release(time.monotonic(), outcome)
        elif self._waiting.pop(placement.ticket, None):
            self.scheduler.withdraw(placement.ticket)
        self._advance()

    def loads(self, urls: list[str]) -> dict[str, Load]:
        # A replica may have restarted since the last call was placed.
        self._follow_fleet(urls)
        loads = {url: self.scheduler.load(url, time.monotonic()) for url in urls}
        for url in urls:
            if (replica := self._fleet.replicas.get(url)) and not replica.up:
                loads[url] = loads[url]._replace(
                    claimed_tokens=0, resident_conversations=0, resident_tokens=0
                )
        self._advance()
        return loads

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _report(self, placement: Placement) -> None:
        ticket, lease = placement.ticket, placement.ticket.lease
        if lease and not lease.send_now:
            lease.on_sent = None
            placement.tell(Placed(lease.replica, lease.other_calls, lease.reach, lease.queued_s))
        elif lease:
            lease.on_sent = partial(self._report, placement)
            placement.tell(Waiting(lease.replica))
        elif ticket.retry_after_s:
            wait_s = math.ceil(ticket.retry_after_s)
            message = f"The replicas' cache is full of conversations in progress. Try again in {wait_s} s."
            placement.tell(Refused(429, message, "overloaded", {"retry-after": str(wait_s)}))
        else:
            self._waiting[ticket] = placement
            placement.tell(Waiting(None))

    def _advance(self) -> None:
        self.stop()
        if self._waiting:
            for ticket in self.scheduler.advance(time.monotonic()):
                self._report(self._waiting.pop(ticket))
        if self._waiting and (due_s := self.scheduler.next_due_s) is not None:
            self._timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._advance)

    def _follow_fleet(self, urls: Iterable[str]) -> None:
        now_s = time.monotonic()
        for url in urls:
            # Another gateway may have found it first.
            replica = self._fleet.replicas.get(url)
            if replica is None or not (replica.up or replica.outlier_detector.answers):
                self.scheduler.state(url)
                continue
            if url not in self._told:
                self._prune(now_s)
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

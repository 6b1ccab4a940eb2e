"""Have a call placed, and hold it while it waits."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.cluster import messages as m
from gateway.cluster.client import ClusterClient, expect
from gateway.schedule.cost import CostModel
from gateway.schedule.request import GpuShare, Outcome, SchedulingRequest
from gateway.schedule.scheduler import Load
from gateway.schedule.spans import Span
from gateway.schedule.ticket import Lease
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet

# How soon a waiting call learns that replicas have come or gone.
_LOOK_AGAIN_S = 0.5

Replicas = Callable[[], Sequence[str]]


@dataclass(slots=True)
class _Waiter:
    asked: m.Place
    answer: asyncio.Future[m.Message]
    # Once it has a replica, and waits for its GPU.
    replica: str | None = None


class Admission:
    def __init__(self, fleet: Fleet, cluster: ClusterClient) -> None:
        self._fleet, self._cluster = fleet, cluster
        self.costs, self.waited_calls = defaultdict[str, CostModel](CostModel), 0
        self._waiting: dict[int, _Waiter] = {}
        self._running: dict[Lease, int] = {}
        self._uncharged: dict[int, asyncio.Future[GpuShare | None]] = {}
        cluster.on(m.Waiting, self._note_waiting)
        cluster.on(m.Charged, self._note_charged)
        cluster.on_attach.append(self._give_up_charges)

    async def enter(self, request: SchedulingRequest, replicas: Replicas) -> Lease:
        """`replicas` says where the call may go now, or raises if nowhere. Hand the lease to `leave`."""
        cluster, number = self._cluster, self._cluster.next_number()
        answer = cluster.post(number, m.Place(request, list(replicas())))
        try:
            word = await answer
            if waiter := self._waiting.get(number):
                word = await self._wait(number, waiter, replicas)
            placed = expect(word, m.Placed)
            is_gone = waiter and placed.replica not in replicas()
        except BaseException:
            cluster.end(number, m.End())
            raise
        finally:
            self._waiting.pop(number, None)
        if is_gone:
            cluster.end(number, m.End())
            return await self.enter(request, replicas)
        cluster.open[number] = running = m.Running(request, placed.replica)
        on_prefilled = partial(self._prefilled, number, running)
        lease = Lease(placed.replica, placed.other_calls, reach=placed.reach, on_prefilled=on_prefilled)
        self._running[lease] = number
        return lease

    def enter_unplaced(self, request: SchedulingRequest, replica: str) -> Lease:
        """For warming, which gives way to any other call. It is only charged."""
        number = self._running[lease := Lease(replica, 0)] = self._cluster.next_number()
        self._cluster.tell(number, m.Warming(request, replica))
        return lease

    def leave(self, lease: Lease, outcome: Outcome, attempt: Attempt) -> None:
        """Gives the attempt its `gpu_share`."""
        if number := self._running.pop(lease, 0):
            attempt.gpu_share = self._uncharged[number] = asyncio.get_running_loop().create_future()
            self._cluster.end(number, m.End(outcome, has_run=True, prompt_counts=attempt.prompt_counts))

    def observe(self, replica: str, tokens: tuple[int, int, int], span: Span, other_calls: int) -> None:
        """Teach a replica's cost model, here and at the leader: new, cached and decoded `tokens`."""
        self.costs[replica].observe(*tokens, span, other_calls)
        if self._cluster.is_following:
            now_s, members = time.monotonic(), self._fleet.replicas
            ages_s = now_s - span.start_s, now_s - span.end_s
            self._cluster.tell(0, m.Timed(replica, tokens, ages_s, other_calls))
            # Addresses come and go, and the scheduler that would forget them is not running here.
            if len(self.costs) > len(members) + len(members.former) + len(self._fleet.hosted):
                for url in self.costs.keys() - members.keys() - members.former.keys():
                    del self.costs[url]

    @property
    def waiting_calls(self) -> int:
        return len(self._waiting)

    def waiting_for(self, urls: Collection[str]) -> int:
        """This gateway's waiting calls that one of these replicas could take."""
        return sum(any(url in urls for url in each.asked.replicas) for each in self._waiting.values())

    async def loads(self) -> defaultdict[str, Load]:
        """By replica. Calls are this gateway's own. Tokens and conversations are those of all gateways."""
        found = await self._cluster.ask(m.FindLoads(list(self._fleet.replicas)), m.Found)
        running = Counter(lease.replica for lease in self._running)
        waiting = Counter(each.replica or each.asked.request.warm_on for each in self._waiting.values())
        loads = defaultdict[str, Load](Load)
        for url, load in found.loads.items():
            loads[url] = load._replace(running_calls=running[url], waiting_calls=waiting[url])
        return loads

    async def _wait(self, number: int, waiter: _Waiter, replicas: Replicas) -> m.Message:
        answer = waiter.answer
        while not (await asyncio.wait([answer], timeout=_LOOK_AGAIN_S))[0] and not answer.done():
            waiter.asked.replicas = list(replicas())
            self._cluster.tell(number, waiter.asked)
        return answer.result()

    def _note_waiting(self, number: int, waiting: m.Waiting) -> None:
        if isinstance(asked := self._cluster.open.get(number), m.Place):
            if number not in self._waiting:
                self.waited_calls += not waiting.replica
                self._waiting[number] = _Waiter(asked, self._cluster.postpone(number, waiting))
            self._waiting[number].replica = waiting.replica

    def _note_charged(self, number: int, charged: m.Charged) -> None:
        if share := self._uncharged.pop(number, None):
            share.set_result(charged.share)

    def _give_up_charges(self) -> None:
        """The leader that timed these calls is gone."""
        for number in list(self._uncharged):
            self._note_charged(number, m.Charged())

    def _prefilled(self, number: int, running: m.Running) -> None:
        running.is_prefilled = True
        self._cluster.tell(number, m.Prefilled())

"""The watch over the replicas. Each has its own tasks, so that one that is slow holds up no other."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from math import inf
from typing import Any

import httpx

from gateway.tasks import TaskSet
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.members import Members
from gateway.upstream.replicas.watchdog import end_stuck_calls, try_out

_TICK_S = 0.25


class HealthChecker:
    """`learn` reads the replicas' models, and tells whether it has them all."""

    def __init__(
        self,
        members: Members,
        http: httpx.AsyncClient,
        interval_s: float,
        learn: Callable[[], Coroutine[Any, Any, bool]],
    ) -> None:
        self._members, self._http, self._interval_s, self._learn = members, http, interval_s, learn
        self._tasks = TaskSet()
        self._running: set[tuple[str, str]] = set()
        self._checked_s: dict[str, float] = {}
        self._learn_at_s = -inf

    async def run(self) -> None:
        try:
            # All at once, or the first to answer would get the conversations of the others.
            checks = [self._tasks.start(self._check(replica)) for replica in self._members.values()]
            await asyncio.gather(*checks, return_exceptions=True)
            while True:
                self._tick(time.monotonic())
                await asyncio.sleep(min(self._interval_s, _TICK_S))
        finally:
            await self._tasks.close()

    def _tick(self, now_s: float) -> None:
        served = _models(replica for replica in self._members.values() if replica.up)
        for url, replica in self._members.items():
            # Nothing is gained by leaving alone a model's last replica, or one that is still starting.
            needed = not replica.up and not (replica.cards and replica.cards.keys() <= served)
            if needed:
                replica.outlier_detector.cut_rest_short()
            if needed or now_s - self._checked_s.get(url, -inf) >= self._interval_s:
                self._start("check", replica, self._check)
        for replica in self._members.with_leaving():
            end_stuck_calls(replica, now_s)
            if replica.outlier_detector.wants_trial(now_s) or replica.hang_detector.is_quiet(now_s):
                self._start("trial", replica, lambda replica: try_out(replica, self._http))
            replica.log_change()
        if now_s >= self._learn_at_s:
            self._start("learn", None, lambda _: self._learn_models())

    def _start(
        self, job: str, replica: Replica | None, work: Callable[[Any], Coroutine[Any, Any, None]]
    ) -> None:
        if (key := (job, replica.url if replica else "")) not in self._running:
            self._running.add(key)
            self._tasks.start(work(replica)).add_done_callback(lambda _: self._running.discard(key))

    async def _check(self, replica: Replica) -> None:
        before = replica.up, replica.cards, replica.boot
        self._checked_s[replica.url] = time.monotonic()
        await replica.probe(self._http)
        ranks = self._members.follow_ranks(replica)
        await asyncio.gather(*map(self._check, ranks))
        if (replica.up, replica.cards, replica.boot) != before:
            self._learn_at_s = -inf

    async def _learn_models(self) -> None:
        self._learn_at_s = time.monotonic() + self._interval_s
        if not await self._learn():
            self._learn_at_s = -inf


def _models(replicas: Iterable[Replica]) -> set[str]:
    return {name for replica in replicas for name in replica.cards}

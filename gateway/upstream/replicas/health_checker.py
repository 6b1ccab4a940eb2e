"""The watch over the replicas. Each has its own tasks, so that one that is slow holds up no other."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from math import inf
from typing import Any

import httpx

from gateway.tasks import TaskSet
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.pace import Pace, compare
from gateway.upstream.replicas.pool import ReplicaPool
from gateway.upstream.replicas.watchdog import end_stuck_calls, needs_trial, send_trial, time_decoding

_TICK_S = 0.25
# In health checks' intervals: how often a slow replica is timed.
_TIMING_GAP = 5


class HealthChecker:
    """`learn` reads the replicas' models, and tells whether it has them all."""

    def __init__(
        self,
        pool: ReplicaPool,
        http: httpx.AsyncClient,
        interval_s: float,
        learn: Callable[[], Coroutine[Any, Any, bool]],
    ) -> None:
        self._pool, self._http, self._interval_s, self._learn = pool, http, interval_s, learn
        self._tasks = TaskSet()
        self._running: set[str] = set()
        self._checked_s: dict[str, float] = {}
        self._learn_at_s = -inf

    async def run(self) -> None:
        try:
            # All at once, or the first to answer would get the conversations of the others.
            checks = [self._tasks.start(self._check(replica)) for replica in self._pool.values()]
            await asyncio.gather(*checks, return_exceptions=True)
            while True:
                self._tick(time.monotonic())
                await asyncio.sleep(min(self._interval_s, _TICK_S))
        finally:
            await self._tasks.close()

    def _tick(self, now_s: float) -> None:
        served = {name for replica in self._pool.values() if replica.up for name in replica.cards}
        for url, replica in self._pool.items():
            # Nothing is gained by leaving alone a model's last replica, or one that is still starting.
            needed = not replica.up and not (replica.cards and replica.cards.keys() <= served)
            if needed:
                replica.outlier_detector.cut_rest_short()
            if needed or now_s - self._checked_s.get(url, -inf) >= self._interval_s:
                self._start(f"check {url}", partial(self._check, replica))
        self._compare_paces(now_s)
        for replica in self._pool.with_leaving():
            end_stuck_calls(replica, now_s)
            if needs_trial(replica, now_s):
                self._start(f"trial {replica.url}", partial(send_trial, replica, self._http))
            replica.log_change()
        if now_s >= self._learn_at_s:
            self._start("learn", self._learn_models)

    def _compare_paces(self, now_s: float) -> None:
        by_model: defaultdict[str | None, list[Pace]] = defaultdict(list)
        for url, replica in self._pool.items():
            if replica.up:
                by_model[replica.base_model].append(pace := replica.pace)
                if pace.fault and now_s - pace.timed_s >= _TIMING_GAP * self._interval_s:
                    self._start(f"time {url}", partial(time_decoding, replica, self._http))
        for peers in by_model.values():
            compare(peers)

    def _start(self, job: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if job not in self._running:
            self._running.add(job)
            self._tasks.start(work()).add_done_callback(lambda _: self._running.discard(job))

    async def _check(self, replica: Replica) -> None:
        before = replica.up, replica.cards, replica.boot, replica.tasks
        self._checked_s[replica.url] = time.monotonic()
        await replica.probe(self._http)
        ranks = self._pool.follow_ranks(replica)
        await asyncio.gather(*map(self._check, ranks))
        if (replica.up, replica.cards, replica.boot, replica.tasks) != before:
            self._learn_at_s = -inf

    async def _learn_models(self) -> None:
        self._learn_at_s = time.monotonic() + self._interval_s
        if not await self._learn():
            self._learn_at_s = -inf

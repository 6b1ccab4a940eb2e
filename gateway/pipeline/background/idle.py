"""Record the fleet's idle GPU time. Only the leader knows it."""

import asyncio
import time
from collections.abc import Callable

from gateway.cluster.client import ClusterClient
from gateway.cluster.gpu_time import GpuTime
from gateway.ledger.clean import clean_text
from gateway.store.executor import StoreExecutor
from gateway.store.idle import Idle, IdleSums

INTERVAL_S = 5.0
_LAST_WRITE_S = 1.0


class IdleRecorder:
    def __init__(
        self, gpu_time: GpuTime, cluster: ClusterClient, executor: StoreExecutor, tell: Callable[[Idle], None]
    ) -> None:
        self._gpu_time, self._cluster, self._executor, self._tell = gpu_time, cluster, executor, tell
        self._unstored = IdleSums()

    async def keep_recording(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            await self._record()

    async def close(self) -> None:
        await asyncio.wait([writing := asyncio.ensure_future(self._record())], timeout=_LAST_WRITE_S)
        writing.cancel()

    async def _record(self) -> None:
        spans = self._gpu_time.take_idle()
        if self._cluster.is_leader:
            for span in spans:
                self._tell(span)
            self._unstored.add((span._replace(model=clean_text(span.model)) for span in spans), time.time())
        # Set aside first: a write that a shutdown stops waiting for may still commit.
        sums, self._unstored = self._unstored, IdleSums()
        if sums and not await self._executor.write(sums.store):
            self._unstored = sums

"""Store work on behalf of calls, off the event loop and with a bound on the wait."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.store.disk import require_room
from gateway.store.errors import reason
from gateway.tasks import TaskSet

log = logging.getLogger(__name__)

T = TypeVar("T")
Item = TypeVar("Item")

# How long the store may answer no read at all, and how long one read may wait behind others.
_READ_TIMEOUT_S, _LONGEST_READ_S = 1.0, 5.0
# After a failed read, calls do without the store for this long rather than each wait for it.
_REST_S = 3.0
# A commit costs more than its rows, so in a rush they gather for this long. A lone write does not wait.
_COMMIT_PAUSE_S = 0.01


class StoreExecutor:
    """`read` and `write` give None if the store failed. The others raise, for a call that needs the store."""

    def __init__(self, database: Engine, readers: int = 2, writers: int = 1) -> None:
        self._database = database
        # Threads of their own, so that a store that hangs holds up no other work.
        self._readers, self._writers = ThreadPoolExecutor(readers), ThreadPoolExecutor(writers)
        self._queues: dict[Hashable, dict[asyncio.Future[Any], Any]] = {}
        self._batching = TaskSet()
        self._rest_until_s = self._read_s = 0.0
        self._writes_fail = False

    async def read(self, work: Callable[[Connection], T]) -> T | None:
        def timed() -> T:
            result = self._in_transaction(work)
            self._read_s = time.monotonic()
            return result

        if (began_s := time.monotonic()) < self._rest_until_s:
            return None
        reading = asyncio.get_running_loop().run_in_executor(self._readers, timed)
        try:
            while not (await asyncio.wait([reading], timeout=_READ_TIMEOUT_S))[0]:
                # A read that waits behind others, which are being answered, shows no fault of the store.
                if time.monotonic() - self._read_s >= _READ_TIMEOUT_S:
                    raise TimeoutError
                if time.monotonic() - began_s >= _LONGEST_READ_S:
                    return None
            return reading.result()
        except (TimeoutError, SQLAlchemyError) as error:
            self._rest_until_s = time.monotonic() + _REST_S
            log.warning("the store cannot be read, which may cost cache misses: %s", reason(error))
            return None
        finally:
            reading.cancel()

    async def write(self, work: Callable[[Connection], T]) -> T | None:
        def if_room(connection: Connection) -> T:
            require_room(self._database)
            return work(connection)

        try:
            result = await self.run(partial(self._in_transaction, if_room), writes=True, timeout_s=None)
        except SQLAlchemyError as error:
            if not self._writes_fail:
                log.warning("the store cannot be written, so a restart may cost misses: %s", reason(error))
            self._writes_fail = True
            return None
        self._writes_fail = False
        return result

    async def run(self, work: Callable[[], T], writes: bool = False, timeout_s: float | None = 10.0) -> T:
        async with asyncio.timeout(timeout_s):
            pool = self._writers if writes else self._readers
            return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def run_batched(
        self, work: Callable[[str, list[Item]], Sequence[T]], tenant: str, item: Item, writes: bool = False
    ) -> T:
        """The items that come while `work` runs for a tenant share its next run, and so one commit."""

        async def run_batches() -> None:
            while batch := {waiter: item for waiter, item in queue.items() if not waiter.done()}:
                queue.clear()
                try:
                    results = await self.run(partial(work, tenant, list(batch.values())), writes)
                    endings = [partial(w.set_result, each) for w, each in zip(batch, results, strict=True)]
                except Exception as error:
                    endings = [partial(waiter.set_exception, error) for waiter in batch]
                for end in endings:
                    # Its call may have been stopped.
                    with suppress(asyncio.InvalidStateError):
                        end()
                if writes and len(batch) + len(queue) > 1:
                    await asyncio.sleep(_COMMIT_PAUSE_S)
            del self._queues[work, tenant]

        if (work, tenant) not in self._queues:
            self._batching.start(run_batches())
        queue = self._queues.setdefault((work, tenant), {})
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        queue[waiter] = item
        return await waiter

    def close(self) -> None:
        for pool in (self._readers, self._writers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _in_transaction(self, work: Callable[[Connection], T]) -> T:
        with self._database.begin() as connection:
            return work(connection)

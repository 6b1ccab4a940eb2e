"""Store work on behalf of calls, which must go on whatever becomes of it."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.store.disk import require_room
from gateway.store.errors import reason

log = logging.getLogger(__name__)

T = TypeVar("T")

_READ_TIMEOUT_S = 1.0
# After a failed read, calls do without the store for this long rather than each wait for it.
_REST_S = 3.0


class StoreExecutor:
    """Each gives None if the store failed."""

    def __init__(self, database: Engine) -> None:
        self._database = database
        # Threads of their own, so that a store that hangs holds up no other work.
        self._readers, self._writer = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._rest_until_s = 0.0
        self._writes_fail = False

    async def read(self, work: Callable[[Connection], T]) -> T | None:
        if time.monotonic() < self._rest_until_s:
            return None
        try:
            return await asyncio.wait_for(self._run(self._readers, work), _READ_TIMEOUT_S)
        except (TimeoutError, SQLAlchemyError) as error:
            self._rest_until_s = time.monotonic() + _REST_S
            log.warning("the store cannot be read, which may cost cache misses: %s", reason(error))
            return None

    async def write(self, work: Callable[[Connection], T]) -> T | None:
        def if_room(connection: Connection) -> T:
            require_room(self._database)
            return work(connection)

        try:
            result = await self._run(self._writer, if_room)
        except SQLAlchemyError as error:
            if not self._writes_fail:
                log.warning("the store cannot be written, so a restart may cost misses: %s", reason(error))
            self._writes_fail = True
            return None
        self._writes_fail = False
        return result

    def close(self) -> None:
        for pool in (self._readers, self._writer):
            pool.shutdown(wait=False, cancel_futures=True)

    def _run(self, pool: ThreadPoolExecutor, work: Callable[[Connection], T]) -> asyncio.Future[T]:
        def in_transaction() -> T:
            with self._database.begin() as connection:
                return work(connection)

        return asyncio.get_running_loop().run_in_executor(pool, in_transaction)

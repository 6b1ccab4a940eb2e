"""Cuts that an engine's overflow forced. Later calls must repeat them, or the prompt's front would move."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

import sqlalchemy
from cachetools import LRUCache

from gateway.ledger.write.forgotten import is_forgotten
from gateway.store.executor import StoreExecutor
from gateway.store.sql import insert
from gateway.store.tables import FORCED_CUTS_KEEP_S, forced_cuts
from gateway.tasks import TaskSet

_MAX_IN_MEMORY = 50_000
# How often to look for cuts that the leader did not pass on, and how far other gateways' clocks may lag.
_READ_AGAIN_S, _CLOCK_LAG_S = 2.0, 30.0
# A call does not wait longer for a store that is busy. The write goes on.
_WAIT_S = 0.1


class ForcedCuts:
    def __init__(
        self,
        database: sqlalchemy.Engine,
        executor: StoreExecutor,
        tasks: TaskSet,
        tell: Callable[[bytes, int], None],
    ) -> None:
        """`tell` is for the other gateways, which `hold` the cut."""
        self._executor, self._tasks, self._tell, self._read_s = executor, tasks, tell, time.time()
        self._depths: LRUCache[bytes, int] = LRUCache(_MAX_IN_MEMORY)
        with database.connect() as connection:
            for key, depth in _stored(self._read_s - FORCED_CUTS_KEEP_S, connection):
                self.hold(key, depth)

    async def keep_reading(self) -> None:
        while True:
            now_s = time.time()
            if (cuts := await self._executor.read(partial(_stored, self._read_s - _CLOCK_LAG_S))) is not None:
                self._read_s = now_s
                for key, depth in cuts:
                    self.hold(key, depth)
            await asyncio.sleep(_READ_AGAIN_S)

    def along(self, chain: Sequence[bytes], terms: Callable[[], bytes]) -> dict[int, int]:
        """By position in the history, the depth of each cut."""
        if not self._depths:
            return {}
        suffix = terms()
        keys = (history + suffix for history in chain)
        return {index: self._depths[key] for index, key in enumerate(keys) if key in self._depths}

    async def remember(self, history: bytes, terms: bytes, depth: int, tenant: str, began_s: float) -> None:
        """`began_s` is when the call began."""
        self.hold(history + terms, depth)
        self._tell(history + terms, depth)

        def write(connection: sqlalchemy.Connection) -> None:
            if not is_forgotten(connection, tenant, began_s):
                row = (history, terms, depth, time.time(), tenant)
                connection.execute(insert(connection, forced_cuts).values(row).on_conflict_do_nothing())

        await asyncio.wait([self._tasks.start(self._executor.write(write))], timeout=_WAIT_S)

    def hold(self, key: bytes, depth: int) -> None:
        self._depths[key] = max(depth, self._depths.get(key, 0))


def _stored(since_s: float, connection: sqlalchemy.Connection) -> list[tuple[bytes, int]]:
    query = forced_cuts.select().where(forced_cuts.c.created_s > since_s).order_by(forced_cuts.c.created_s)
    return [(row.history + row.terms, row.depth) for row in connection.execute(query)]

"""Cuts that an engine's overflow forced. Later calls must repeat them, or the prompt's front would move."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

import sqlalchemy
from cachetools import LRUCache
from msgspec import Struct

from gateway.ledger.write.forgotten import is_forgotten
from gateway.peers.peers import Peers
from gateway.store.disk import require_room
from gateway.store.tables import FORCED_CUTS_KEEP_S, forced_cuts

log = logging.getLogger(__name__)

_MAX_IN_MEMORY = 50_000
_RETOLD = 1000
# A call does not wait longer for a store that is busy. The write goes on.
_WAIT_S = 0.1


class Forced(Struct, array_like=True):
    key: bytes
    depth: int


class ForcedCuts:
    def __init__(self, database: sqlalchemy.Engine, peers: Peers | None = None) -> None:
        self._database, self._peers = database, peers or Peers()
        self._recent: deque[Forced] = deque(maxlen=_RETOLD)
        self._peers.on(Forced, self._hear)
        self._peers.on_meeting.append(self._retell)
        self._depths: LRUCache[bytes, int] = LRUCache(_MAX_IN_MEMORY)
        live = forced_cuts.select().where(forced_cuts.c.created_s > time.time() - FORCED_CUTS_KEEP_S)
        with database.connect() as connection:
            for row in connection.execute(live.order_by(forced_cuts.c.created_s, forced_cuts.c.depth)):
                self._depths[row.history + row.terms] = row.depth

    def along(self, chain: Sequence[bytes], terms: bytes) -> dict[int, int]:
        """By position in the history, the depth of each cut."""
        if not self._depths:
            return {}
        keys = (history + terms for history in chain)
        return {index: self._depths[key] for index, key in enumerate(keys) if key in self._depths}

    async def remember(self, history: bytes, terms: bytes, depth: int, tenant: str, began_s: float) -> None:
        """`began_s` is when the call began."""
        self._recent.append(cut := Forced(history + terms, depth))
        self._hear("", cut)
        self._peers.tell(cut)
        insert = partial(self._insert, history, terms, depth, tenant, began_s)
        await asyncio.wait([asyncio.get_running_loop().run_in_executor(None, insert)], timeout=_WAIT_S)

    def _hear(self, _: str, cut: Forced) -> None:
        self._depths[cut.key] = max(cut.depth, self._depths.get(cut.key, 0))

    def _retell(self) -> None:
        """A gateway reads the store only at its start."""
        for cut in self._recent:
            self._peers.tell(cut)

    def _insert(self, history: bytes, terms: bytes, depth: int, tenant: str, began_s: float) -> None:
        try:
            require_room(self._database)
            with self._database.begin() as connection:
                if not is_forgotten(connection, tenant, began_s):
                    row = (history, terms, depth, time.time(), tenant)
                    connection.execute(forced_cuts.insert().values(row))
        except sqlalchemy.exc.IntegrityError:
            pass  # An identical call got there first.
        except sqlalchemy.exc.SQLAlchemyError as error:
            log.warning(
                "a forced cut was not stored, so a restart will cost a cache miss: %s", type(error).__name__
            )

"""Small values that shape prompts: shared tool orders, lessons and written summaries."""

import time

from cachetools import LRUCache, TTLCache
from sqlalchemy import Connection, select

from gateway.ledger.write.forgotten import is_forgotten
from gateway.store.disk import has_room_for_text
from gateway.store.executor import StoreExecutor
from gateway.store.quota import stored_bytes
from gateway.store.sql import put
from gateway.store.tables import facts

_KEEP_S = 7 * 24 * 3600
# How soon what another gateway has stored is found, if the leader did not pass it on.
_ABSENT_S = 10.0


class Facts:
    def __init__(self, executor: StoreExecutor, max_bytes: int) -> None:
        self._executor = executor
        self._known: LRUCache[bytes, bytes] = LRUCache(max_bytes, lambda value: 300 + len(value))
        self._absent: TTLCache[bytes, bool] = TTLCache(10_000, _ABSENT_S)

    async def get(self, key: bytes) -> bytes | None:
        if key not in self._known and key not in self._absent:
            value = await self._executor.read(lambda connection: _stored(connection, key))
            if value is None:
                self._absent[key] = True
            elif key not in self._known:
                self.hold(key, value)
        return self._known.get(key)

    def expect(self, key: bytes) -> None:
        """Another gateway has just stored it."""
        self._absent.pop(key, None)

    def holds(self, key: bytes) -> bool:
        return key in self._known

    def hold(self, key: bytes, value: bytes) -> None:
        """Use a value at once, in this process."""
        if self._known.getsizeof(value) <= self._known.maxsize:
            self._known[key] = value

    async def is_full(self, tenant: str, quota_bytes: float) -> bool:
        """Whether the tenant may store no more text."""

        def read(connection: Connection) -> bool:
            return stored_bytes(connection, tenant) >= quota_bytes or not has_room_for_text(connection, 0)

        return bool(await self._executor.read(read))

    async def put(
        self, tenant: str, key: bytes, value: bytes, began_s: float, first_wins: bool = False
    ) -> None:
        """`began_s` is when the call that gave it began. With `first_wins`, only what is stored is used."""

        def write(connection: Connection) -> bytes | None:
            if is_forgotten(connection, tenant, began_s):
                return None
            row = key, tenant, value, time.time() + _KEEP_S
            put(connection, facts, [row], keeping=("value", "expires_s") if first_wins else ())
            return _stored(connection, key) if first_wins else None

        if (winner := await self._executor.write(write)) is not None:
            self.hold(key, winner)


def _stored(connection: Connection, key: bytes) -> bytes | None:
    value: bytes | None = connection.scalar(select(facts.c.value).where(facts.c.key == key))
    return value

"""Each conversation's latest calls, written behind, so that a restart changes neither prompts nor places."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    select,
)

from gateway.conversation.prefix_keys import PrefixKeys
from gateway.conversation.tree import CallNode
from gateway.ledger.write.forgotten import forgotten_until
from gateway.misses.trace import Trace
from gateway.protocol.packed import unpacked
from gateway.store.executor import StoreExecutor
from gateway.store.sql import lock_out_others, put
from gateway.store.tables import visits

_NAMED = visits.c.id.in_(bindparam("named", expanding=True))
_CLOSE, _DELETE = visits.update().where(_NAMED).values(open=False), visits.delete().where(_NAMED)

# Longer than any engine keeps a cache that is in use.
_KEEP_S = 24 * 3600
_BATCH_GAP_S = 0.2
_RETRY_S = 1.0
_MAX_WAITING = 2000
_MAX_FOUND = 64
# How far back to look when the latest calls were lost with a gateway that was killed.
_ANCESTORS = 32
# The conversations that a new leader counts as cached.
_LATEST_S, _MAX_LATEST = 600, 2000

# With its tenant.
LatestCall = tuple[str, CallNode, Trace]


class Row(msgspec.Struct, frozen=True):
    tenant: str
    call_node: CallNode
    trace: Trace
    request: bytes
    answered: bytes | None = None
    response: bytes | None = None
    # The call before its parent, which no retry or regenerated answer goes back to.
    replaces: str | None = None


class StoredCalls:
    def __init__(self, executor: StoreExecutor) -> None:
        self._executor = executor
        self._waiting: dict[str, Row] = {}
        self._has_work = asyncio.Event()

    def save(self, row: Row) -> None:
        self._waiting[row.call_node.id] = row
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        self._has_work.set()

    @property
    def unwritten(self) -> list[Row]:
        return list(self._waiting.values())

    async def keep_writing(self) -> None:
        while True:
            await self._has_work.wait()
            await asyncio.sleep(_BATCH_GAP_S if await self.flush() else _RETRY_S)

    async def flush(self) -> bool:
        rows = self.unwritten
        if rows and not await self._executor.write(partial(_write, rows)):
            return False
        for row in rows:
            if self._waiting.get(row.call_node.id) is row:
                del self._waiting[row.call_node.id]
        if not self._waiting:
            self._has_work.clear()
        return True

    async def find(self, prefix_keys: PrefixKeys) -> list[tuple[CallNode, list[bytes]]]:
        """Calls that this one may continue, oldest first, each with its keys in the tree."""

        def read(connection: Connection) -> list[tuple[CallNode, list[bytes]]]:
            earlier = [*prefix_keys.predecessors[:1], *prefix_keys.ancestors[-_ANCESTORS:]]
            answered = _found(connection, visits.c.answered == prefix_keys.answered)
            return answered or _found(
                connection, visits.c.request.in_(earlier) | visits.c.answered.in_(earlier)
            )

        return await self._executor.read(read) or []

    async def latest(self) -> list[LatestCall]:
        """The last call of each conversation that was lately active, oldest first."""

        def read(connection: Connection) -> list[LatestCall]:
            is_recent = visits.c.expires_s > time.time() + _KEEP_S - _LATEST_S
            query = select(visits.c.tenant, visits.c.visit, visits.c.trace).where(is_recent, visits.c.open)
            calls: dict[str, LatestCall] = {}
            for row in connection.execute(query.order_by(visits.c.expires_s.desc()).limit(_MAX_LATEST)):
                if (node := unpacked(row.visit, CallNode)) and (trace := unpacked(row.trace, Trace)):
                    calls.setdefault(node.conversation, (row.tenant, node, trace))
            return sorted(calls.values(), key=lambda call: call[2].ended_s)

        return await self._executor.read(read) or []

    async def trace(self, node_id: str | None = None, response: bytes | None = None) -> Trace | None:
        """By a call's id, or else by the hash of its response's id."""
        query = select(visits.c.trace).where(
            visits.c.id == node_id if node_id else visits.c.response == response
        )
        packed = await self._executor.read(lambda connection: connection.scalar(query))
        return unpacked(packed, Trace) if packed else None


def _found(connection: Connection, which: ColumnElement[bool]) -> list[tuple[CallNode, list[bytes]]]:
    query = select(visits.c.visit, visits.c.open, visits.c.request, visits.c.answered).where(which)
    found = []
    for row in connection.execute(query.order_by(visits.c.expires_s.desc()).limit(_MAX_FOUND)):
        if call_node := unpacked(row.visit, CallNode):
            call_node.open = row.open
            found.append((call_node, [key for key in (row.request, row.answered) if key]))
    return found[::-1]


def _write(rows: Sequence[Row], connection: Connection) -> bool:
    # Gateways write each other's rows, in no common order, and could deadlock.
    lock_out_others(connection, "visits")
    until_s = forgotten_until(connection, (row.tenant for row in rows))
    rows = [row for row in rows if row.call_node.at_s > until_s.get(row.tenant, -1)]
    put(
        connection,
        visits,
        filter(None, map(_values, rows)),
        keeping=("tenant", "request", "open", "expires_s"),
    )
    if parents := [row.call_node.parent for row in rows if row.call_node.parent]:
        connection.execute(_CLOSE, {"named": parents})
    if replaced := [row.replaces for row in rows if row.replaces]:
        connection.execute(_DELETE, {"named": replaced})
    return True


def _values(row: Row) -> tuple[object, ...]:
    call_node, pack = row.call_node, msgspec.msgpack.encode
    try:
        packed = pack(call_node), pack(row.trace)
    except (OverflowError, ValueError):
        # One such row must not hold up all that come after it.
        return ()
    keys = row.request, row.answered, row.response
    return call_node.id, row.tenant, *keys, call_node.open, *packed, call_node.at_s + _KEEP_S

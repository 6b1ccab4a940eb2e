"""A broadcast over LISTEN and NOTIFY. All listeners, the sender too, hear its messages in one order."""

import asyncio
import base64
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import psycopg
import sqlalchemy
from psycopg.pq import ExecStatus

from gateway.store.errors import StoreError, reason

# PostgreSQL takes a payload of less than 8,000 bytes.
_PART_BYTES = 7900
_NOTIFY = b"select pg_notify($1, part) from unnest(string_to_array($2, ' ')) part"
_LISTENERS = """
    select count(*) from pg_locks where locktype = 'advisory' and classid = 0 and objid = %s::bigint::oid
    and database = (select oid from pg_database where datname = current_database())
"""


class Channel:
    """It drives libpq from the event loop, so that one connection both sends and listens, and never waits."""

    def __init__(self, database: sqlalchemy.Engine) -> None:
        """This blocks, and raises `StoreError`."""
        try:
            with ExitStack() as on_failure:
                pooled = database.raw_connection()
                connection: Any = pooled.driver_connection
                pooled.detach()
                self._connection: psycopg.Connection[Any] = connection
                on_failure.callback(connection.close)
                self._listen()
                on_failure.pop_all()
        except (psycopg.Error, sqlalchemy.exc.SQLAlchemyError) as error:
            raise StoreError(reason(error)) from None
        self._pq = self._connection.pgconn
        self._socket = self._pq.socket
        self._parts: list[bytes] = []
        self.is_free = True

    def start(self, hear: Callable[[bytes], None], on_free: Callable[[], None]) -> asyncio.Future[str]:
        """The future gives the reason once the connection is lost."""
        self._hear, self._on_free = hear, on_free
        self._loop = asyncio.get_running_loop()
        self._lost: asyncio.Future[str] = self._loop.create_future()
        self._loop.add_reader(self._socket, self._guarded, self._read)
        return self._lost

    def send(self, message: bytes) -> None:
        """Only while it `is_free`."""
        text = base64.b64encode(message)
        starts = range(0, len(text), _PART_BYTES)
        parts = (b"%d:%d:%b" % (n, len(starts), text[at : at + _PART_BYTES]) for n, at in enumerate(starts))
        self.is_free = False
        self._guarded(lambda: self._pq.send_query_params(_NOTIFY, [self._name, b" ".join(parts)]))
        self._guarded(self._write)

    def close(self, why: str = "closed") -> None:
        if not self._lost.done():
            self.is_free = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._connection.close()
            self._lost.set_result(why)

    def _listen(self) -> None:
        self._connection.autocommit = True
        # The server keeps every notification until its slowest listener has it.
        self._value("select set_config('tcp_user_timeout', '30s', false)")
        # Channels are the database's, and each of its schemas may hold a store.
        key = zlib.crc32(f"gateways {self._value('select current_schema()')}".encode())
        self._name = b"warmline_%d" % key
        self._connection.execute(b"listen " + self._name)
        self._value("select pg_advisory_lock_shared(%s::bigint)", key)
        self.other_listeners: int = self._value(_LISTENERS, key) - 1

    def _value(self, query: str, *values: object) -> Any:
        return self._connection.execute(query.encode(), values).fetchall()[0][0]

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            if not self._lost.done():
                step()
        except psycopg.Error as error:
            self.close(reason(error))

    def _write(self) -> None:
        if self._pq.flush():
            self._loop.add_writer(self._socket, self._guarded, self._write)
        else:
            self._loop.remove_writer(self._socket)
            # While it writes, libpq also reads, and the socket then shows nothing of what has come.
            self._loop.call_soon(self._guarded, self._take)

    def _read(self) -> None:
        self._pq.consume_input()
        self._take()

    def _take(self) -> None:
        pq = self._pq
        while not self.is_free and not pq.is_busy():
            if (result := pq.get_result()) is None:
                self.is_free = True
            elif result.status != ExecStatus.TUPLES_OK:
                raise psycopg.OperationalError(result.get_error_message())
        while notice := pq.notifies():
            self._assemble(bytes(notice.extra))
        if self.is_free:
            self._on_free()

    def _assemble(self, payload: bytes) -> None:
        """The parts of a message are of one transaction, so no other comes between them."""
        try:
            number, total, part = payload.split(b":")
            self._parts = [*self._parts, part] if int(number) else [part]
            if not len(self._parts) == int(number) + 1 == int(total):
                return
            message, self._parts = base64.b64decode(b"".join(self._parts)), []
        except ValueError:
            return
        self._hear(message)

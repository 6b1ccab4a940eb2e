"""The advisory lock that makes a gateway the leader. Its session's name says where the holder listens."""

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import psycopg
import sqlalchemy

from gateway.store.errors import StoreError, reason

# The server ends a session that has been silent for so long, which frees the lock of a frozen leader.
SESSION_TIMEOUT_S = 3.0
# Locks are the database's, and each of its schemas may hold a store.
_CLASS, _SCHEMA = int.from_bytes(b"warm"), "(select oid from pg_namespace where nspname = current_schema())"
_TAKE = f"select pg_try_advisory_lock({_CLASS}, {_SCHEMA}::int)"
_HOLDER = f"""
    select pid = pg_backend_pid(), application_name from pg_locks join pg_stat_activity using (pid)
    where locktype = 'advisory' and granted and (classid, objid, objsubid) = ({_CLASS}, {_SCHEMA}, 2)
    and datname = current_database() and application_name ~ '^warmline [^ ]+ [0-9]+$'
"""
# A server that is too old to have the setting skips it.
_SET = "select set_config(name, %s, false) from pg_settings where name = %s"


class Holder(NamedTuple):
    is_own: bool
    host: str
    port: int


class Lock:
    """Its methods block, and are for one thread."""

    def __init__(self, database: sqlalchemy.Engine, address: Callable[[str], tuple[str, int]]) -> None:
        """`address` gives this gateway's, from the local address of its connection to the database."""
        self._database, self._address = database, address
        self._session: psycopg.Connection[Any] | None = None

    def holder(self, may_take: bool) -> Holder | None:
        """Asking keeps the session alive. Raises `StoreError`."""
        try:
            session = self._session or self._connect()
            row = session.execute(_HOLDER.encode()).fetchone()
            if row is None and may_take:
                session.execute(_TAKE.encode())
                row = session.execute(_HOLDER.encode()).fetchone()
        except (psycopg.Error, sqlalchemy.exc.SQLAlchemyError, OSError) as error:
            self.release()
            raise StoreError(reason(error)) from None
        if row is None:
            return None
        _, host, port = row[1].split()
        return Holder(row[0], host, int(port))

    def release(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def _connect(self) -> psycopg.Connection[Any]:
        pooled = self._database.raw_connection()
        driver_connection: Any = pooled.driver_connection
        pooled.detach()
        session: psycopg.Connection[Any] = driver_connection
        self._session, session.autocommit = session, True
        with socket.socket(fileno=socket.dup(session.fileno())) as link:
            host, port = self._address("" if link.family == socket.AF_UNIX else link.getsockname()[0])
        session.execute(_SET, [f"warmline {host} {port}", "application_name"])
        session.execute(_SET, [str(round(SESSION_TIMEOUT_S * 1000)), "idle_session_timeout"])
        return session

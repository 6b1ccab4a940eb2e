"""Where SQLite and PostgreSQL differ."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite


def is_sqlite(database: Engine | Connection) -> bool:
    return database.dialect.name == "sqlite"


def insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return sqlite.insert(table) if is_sqlite(connection) else postgresql.insert(table)


@contextmanager
def exclusive(database: Engine, purpose: str) -> Iterator[Connection]:
    """A transaction that runs while no other for this purpose does, in any process."""
    with database.begin() as connection:
        if is_sqlite(database):
            connection.exec_driver_sql("begin immediate")
        else:
            connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(f"warmline {purpose}".encode()))))
        yield connection


@contextmanager
def snapshot(database: Engine) -> Iterator[Connection]:
    """A transaction whose queries all see the same rows."""
    with database.connect() as connection:
        connection.exec_driver_sql(
            "begin" if is_sqlite(database) else "set transaction isolation level repeatable read, read only"
        )
        yield connection

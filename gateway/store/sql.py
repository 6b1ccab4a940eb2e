"""Where SQLite and PostgreSQL differ."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, Dialect, Engine, Table, func, select

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite

T = TypeVar("T")

_ROWS_A_STATEMENT = 50


def is_sqlite(database: Engine | Connection) -> bool:
    return database.dialect.name == "sqlite"


def insert(connection: Connection, table: Table) -> "sqlite.Insert | postgresql.Insert":
    """An insert that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    # A report needs no insert, and would spend a tenth of its time importing the other dialect.
    from sqlalchemy.dialects import postgresql, sqlite

    return sqlite.insert(table) if is_sqlite(connection) else postgresql.insert(table)


def put(
    connection: Connection,
    table: Table,
    rows: Iterable[Sequence[Any]],
    adding: Collection[str] = (),
    keeping: Collection[str] = (),
) -> None:
    """Insert rows of all the columns in order, less a generated id.

    A row whose key is there replaces it, except that the columns in `adding` are summed, and those in
    `keeping` stay. The rows go straight to the driver, which takes a third of the time.
    """
    values = list(map(tuple, rows))
    upsert = partial(_upsert, connection.dialect, table, tuple(adding), tuple(keeping))
    if is_sqlite(connection):
        # Its driver gives up the interpreter's lock for each execution, and must then wait to get it back.
        for chunk in chunks(values, _ROWS_A_STATEMENT):
            connection.exec_driver_sql(upsert(len(chunk)), tuple(chain.from_iterable(chunk)))
    elif values:
        connection.exec_driver_sql(upsert(1), values)


@lru_cache(1024)
def _upsert(
    dialect: Dialect, table: Table, adding: tuple[str, ...], keeping: tuple[str, ...], rows: int
) -> str:
    quote = dialect.identifier_preparer.quote
    columns = [column for column in table.columns if column is not table.autoincrement_column]
    names = [quote(column.name) for column in columns]
    marks = ", ".join(["?" if dialect.name == "sqlite" else "%s"] * len(names))
    statement = f"insert into {table.name} ({', '.join(names)}) values {', '.join([f'({marks})'] * rows)}"
    if table.autoincrement_column is not None:
        return statement
    changes = (
        f"{name} = excluded.{name}" + (f" + {table.name}.{name}" if column.name in adding else "")
        for name, column in zip(names, columns, strict=True)
        if not column.primary_key and column.name not in keeping
    )
    key = ", ".join(quote(column.name) for column in table.primary_key)
    return f"{statement} on conflict ({key}) do update set {', '.join(changes)}"


def chunks(items: Sequence[T], size: int = 1000) -> Iterator[Sequence[T]]:
    """Both databases limit the parameters of a statement."""
    return (items[start : start + size] for start in range(0, len(items), size))


@contextmanager
def exclusive(database: Engine, purpose: str) -> Iterator[Connection]:
    """A transaction that runs while no other for this purpose does, in any process."""
    with database.begin() as connection:
        if is_sqlite(database):
            connection.exec_driver_sql("begin immediate")
        lock_out_others(connection, purpose)
        yield connection


def lock_out_others(connection: Connection, purpose: str) -> None:
    """Until the transaction ends. SQLite has one writer at a time anyway."""
    if not is_sqlite(connection):
        connection.execute(select(func.pg_advisory_xact_lock(_lock_key(purpose))))


def share_lock(connection: Connection, purpose: str) -> None:
    """Until the transaction ends, nobody can `lock_out_others` for this purpose."""
    if not is_sqlite(connection):
        connection.execute(select(func.pg_advisory_xact_lock_shared(_lock_key(purpose))))
    elif not connection.connection.in_transaction:
        # The driver would begin only at the first write.
        connection.exec_driver_sql("begin immediate")


def _lock_key(purpose: str) -> int:
    return zlib.crc32(f"warmline {purpose}".encode())


@contextmanager
def snapshot(database: Engine) -> Iterator[Connection]:
    """A transaction whose queries all see the same rows."""
    with database.connect() as connection:
        connection.exec_driver_sql(
            "begin" if is_sqlite(database) else "set transaction isolation level repeatable read, read only"
        )
        yield connection

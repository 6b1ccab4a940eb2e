"""Delete any number of rows without holding up other writers, and with little room on the disk."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Delete,
    Engine,
    LargeBinary,
    Row,
    Table,
    bindparam,
    func,
    literal,
    select,
)
from sqlalchemy.exc import OperationalError

from gateway.store.scrub import empty_log
from gateway.store.sql import exclusive

KEYS_PER_SEARCH = 100_000
ROWS_PER_BATCH = 1000
# SQLite overwrites what it deletes, so a batch writes as much to the log.
_BYTES_PER_BATCH = 4 * 2**20


def delete_rows(database: Engine, table: Table, condition: ColumnElement[bool]) -> Iterator[int]:
    """Yields the size of each batch once it is committed. Stop iterating to stop deleting."""
    key = list(table.primary_key)
    # A row may be renewed between the search, which takes no lock, and its batch.
    deletion = table.delete().where(condition, *(column == bindparam(f"key_{column.name}") for column in key))
    sizes = (
        func.length(each) for each in table.c if isinstance(each.type, LargeBinary) and not each.nullable
    )
    size = sum(sizes, literal(0)).label("size_bytes")
    search = select(size, *(column.label(f"key_{column.name}") for column in key)).where(condition)
    while True:
        with database.connect() as connection:
            found = connection.execute(search.limit(KEYS_PER_SEARCH)).all()
        for batch in _batches(found):
            yield from _delete(database, deletion, batch)
        if len(found) < KEYS_PER_SEARCH:
            return


def _batches(rows: Sequence[Row[Any]]) -> Iterator[Sequence[Row[Any]]]:
    start = size_bytes = 0
    for end, row in enumerate(rows):
        if end > start and (end - start == ROWS_PER_BATCH or size_bytes + row.size_bytes > _BYTES_PER_BATCH):
            yield rows[start:end]
            start, size_bytes = end, 0
        size_bytes += row.size_bytes
    if rows:
        yield rows[start:]


def _delete(database: Engine, deletion: Delete, batch: Sequence[Row[Any]]) -> Iterator[int]:
    try:
        with exclusive(database, "ledger") as connection:
            started_s = time.monotonic()
            deleted = connection.execute(deletion, [row._asdict() for row in batch]).rowcount
    except OperationalError as error:
        if getattr(error.orig, "sqlite_errorcode", None) != sqlite3.SQLITE_FULL or len(batch) == 1:
            raise
        empty_log(database)
        yield from _delete(database, deletion, batch[: len(batch) // 2])
        yield from _delete(database, deletion, batch[len(batch) // 2 :])
        return
    empty_log(database)
    yield deleted
    # SQLite's writers poll for the lock, so they get it only if it is often free.
    time.sleep(min(time.monotonic() - started_s, 0.2))

"""Delete any number of rows without holding up other writers."""

import time
from collections.abc import Iterator

from sqlalchemy import ColumnElement, Engine, Table, bindparam, select

from gateway.store.sql import chunks, exclusive

KEYS_PER_SEARCH = 100_000
ROWS_PER_BATCH = 1000


def delete_rows(database: Engine, table: Table, condition: ColumnElement[bool]) -> Iterator[int]:
    """Yields the size of each batch once it is committed. Stop iterating to stop deleting."""
    key = list(table.primary_key)
    # A row may be renewed between the search, which takes no lock, and its batch.
    deletion = table.delete().where(condition, *(column == bindparam(f"key_{column.name}") for column in key))
    search = select(*(column.label(f"key_{column.name}") for column in key)).where(condition)
    while True:
        with database.connect() as connection:
            found = connection.execute(search.limit(KEYS_PER_SEARCH)).all()
        for batch in chunks(found, ROWS_PER_BATCH):
            with exclusive(database, "ledger") as connection:
                started_s = time.monotonic()
                deleted = connection.execute(deletion, [row._asdict() for row in batch]).rowcount
            yield deleted
            # SQLite's writers poll for the lock, so they get it only if it is often free.
            time.sleep(min(time.monotonic() - started_s, 0.2))
        if len(found) < KEYS_PER_SEARCH:
            return

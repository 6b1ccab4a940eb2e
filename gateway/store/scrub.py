"""Get deleted text out of the database's files."""

from sqlalchemy import Engine

from gateway.store import sqlite
from gateway.store.disk import folder_of, spare_bytes, unused_bytes
from gateway.store.quota import stored_bytes_by_tenant
from gateway.store.sql import is_sqlite
from gateway.store.triggers import TEXT_COLUMNS

# Writers wait for as long.
_WAIT_MS = 100
# Others wait for a rewrite too, and this much takes a second or two.
QUICK_REWRITE_BYTES = 128 * 2**20


def empty_log(database: Engine) -> bool:
    """SQLite's write-ahead log has the pages as they were. False if a reader or a writer is in the way."""
    if not is_sqlite(database):
        return True
    with database.connect() as connection:
        connection.exec_driver_sql(f"pragma busy_timeout = {_WAIT_MS}")
        try:
            return not connection.exec_driver_sql("pragma wal_checkpoint(truncate)").scalar()
        finally:
            connection.exec_driver_sql(f"pragma busy_timeout = {round(sqlite.BUSY_TIMEOUT_S * 1000)}")


def can_rewrite_quickly(database: Engine) -> bool:
    with database.connect() as connection:
        if not (folder := folder_of(database)):
            return sum(stored_bytes_by_tenant(connection).values()) <= QUICK_REWRITE_BYTES
        live_bytes = (folder / sqlite.FILE).stat().st_size - unused_bytes(connection)
    # It is copied to a temporary file, and from there to the log.
    return live_bytes <= min(QUICK_REWRITE_BYTES, spare_bytes(folder) / 2)


def rewrite(database: Engine) -> None:
    """PostgreSQL leaves deleted rows in its files. SQLite overwrites them, but not a copy left by a move."""
    with database.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        if is_sqlite(database):
            connection.exec_driver_sql("vacuum")
            return
        # Every query of a table would queue behind this one, for as long as a backup holds that table.
        connection.exec_driver_sql("set lock_timeout = '2s'")
        try:
            connection.exec_driver_sql(f"vacuum full {', '.join(TEXT_COLUMNS)}")
        finally:
            connection.invalidate()

"""SQLite, shared by several threads and processes."""

import sqlite3
from pathlib import Path

import sqlalchemy

FILE = "warmline.db"
BUSY_TIMEOUT_S = 5.0


def create(path: Path) -> None:
    # SQLite gives its log files the mode of this one.
    if not path.exists():
        path.touch(mode=0o600)
    path.chmod(0o600)


def connect(path: Path) -> sqlalchemy.Engine:
    database = sqlalchemy.create_engine(
        sqlalchemy.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": BUSY_TIMEOUT_S},
        hide_parameters=True,
        pool_timeout=BUSY_TIMEOUT_S,
    )

    @sqlalchemy.event.listens_for(database, "connect")
    def prepare(connection: sqlite3.Connection, _: object) -> None:
        # With a write-ahead log, a long report holds up no write.
        connection.execute("pragma journal_mode = wal")
        connection.execute(f"pragma journal_size_limit = {2**26}")
        connection.execute("pragma secure_delete = on")

    return database

"""The data folder, the secret, and the database at its newest schema."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy

from gateway.store import sqlite
from gateway.store.disk import keep_reserve, reserve_lent
from gateway.store.errors import StoreError as StoreError
from gateway.store.errors import reason
from gateway.store.migrate import is_newest, migrate
from gateway.store.secret import secret_in_database, secret_in_folder
from gateway.store.sqlite import FILE

_ELSEWHERE = "uses-postgresql"
# Neither a command nor a migration has a client waiting on it.
_COMMAND_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Store:
    secret: bytes
    database: sqlalchemy.Engine
    folder: Path


def open_store(folder: Path, secret: str | None, database_url: str | None = None) -> Store:
    """Without a URL, the database is in the folder. Without a `secret`, one is generated once and kept."""
    database = _connect(folder, database_url)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock, reserve_lent(folder), _explained(database):
            # Gateways that start together must agree on one secret.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not database_url:
                _check_is_sqlite(folder)
                sqlite.create(folder / FILE)
            with _explained(_connect(folder, database_url, _COMMAND_TIMEOUT_S)) as for_migration:
                migrate(for_migration, _place(database))
            keep_reserve(folder)
            if database_url:
                (folder / _ELSEWHERE).touch()
            if secret:
                return Store(secret.encode(), database, folder)
            kept = secret_in_database(database, folder) if database_url else secret_in_folder(folder)
            return Store(kept, database, folder)
    except OSError as error:
        raise StoreError(f"cannot use {folder}: {error}") from None


@contextmanager
def existing_database(folder: Path, database_url: str | None = None) -> Iterator[sqlalchemy.Engine]:
    """The database that a gateway made. This creates none, and failures are `StoreError`."""
    if not database_url:
        require_sqlite_file(folder)
    database = _connect(folder, database_url, _COMMAND_TIMEOUT_S)
    with reserve_lent(folder), _explained(database):
        if not sqlalchemy.inspect(database).has_table("alembic_version"):
            raise StoreError(f"no gateway has used {_place(database)}")
        if not is_newest(database):
            migrate(database, _place(database))
        yield database


def require_sqlite_file(folder: Path) -> None:
    try:
        _check_is_sqlite(folder)
        if not (folder / FILE).is_file():
            raise StoreError(f"{folder} holds no {FILE}; give the gateway's --data-dir or --config")
    except OSError as error:
        raise StoreError(f"cannot use {folder}: {error}") from None


def uses_postgresql(folder: Path) -> bool:
    return (folder / _ELSEWHERE).exists()


def _check_is_sqlite(folder: Path) -> None:
    """A forgotten `database_url` would otherwise give an empty store: no keys, and nothing to delete."""
    if uses_postgresql(folder):
        raise StoreError(
            f"the gateway of {folder} keeps its store in PostgreSQL; give its --config or "
            f"WARMLINE_DATABASE_URL. To use SQLite there instead, delete {folder / _ELSEWHERE}"
        )


@contextmanager
def _explained(database: sqlalchemy.Engine) -> Iterator[sqlalchemy.Engine]:
    try:
        yield database
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise StoreError(f"cannot use {_place(database)}: {reason(error)}") from None
    finally:
        database.dispose()


def _connect(folder: Path, url: str | None, statement_timeout_s: float | None = None) -> sqlalchemy.Engine:
    if not url:
        return sqlite.connect(folder / FILE)
    from gateway.store import postgres

    return postgres.connect(url, statement_timeout_s)


def _place(database: sqlalchemy.Engine) -> str:
    url = database.url
    # A password can be in the query too.
    return str(url.database if url.drivername == "sqlite" else url.set("postgresql", query={}))

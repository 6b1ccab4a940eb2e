"""The data folder: the secret, and the database at its newest schema."""

import fcntl
import secrets
from dataclasses import dataclass
from pathlib import Path

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy

_MIGRATIONS = Path(__file__).with_name("migrations")


class StoreError(Exception):
    pass


@dataclass(frozen=True)
class Store:
    secret: bytes
    database: sqlalchemy.Engine


def open_store(folder: Path, secret: str | None) -> Store:
    """Without a `secret`, one is generated once and kept in the folder."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            # Gateways that start together must agree on one secret and migrate once.
            fcntl.flock(lock, fcntl.LOCK_EX)
            return Store(
                secret.encode() if secret else _kept_secret(folder), _migrated(folder / "warmline.db")
            )
    except (OSError, sqlalchemy.exc.DatabaseError) as error:
        raise StoreError(f"cannot use {folder}: {getattr(error, 'orig', error)}") from None
    except alembic.util.CommandError as error:
        raise StoreError(f"{folder} was written by a newer Warmline: {error}") from None


def _kept_secret(folder: Path) -> bytes:
    path = folder / "secret"
    if not path.exists():
        draft = path.with_suffix(".new")
        draft.touch(mode=0o600)
        draft.write_text(secrets.token_hex(32))
        draft.rename(path)
    return path.read_bytes().strip()


def _migrated(path: Path) -> sqlalchemy.Engine:
    database = sqlalchemy.create_engine(sqlalchemy.URL.create("sqlite", database=str(path)))
    config = alembic.config.Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    with database.begin() as connection:
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, "head")
    return database

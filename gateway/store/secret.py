"""The secret of a gateway that is given none."""

import secrets
from pathlib import Path

import sqlalchemy
from sqlalchemy import select

from gateway.store.errors import StoreError
from gateway.store.sql import insert, is_sqlite
from gateway.store.tables import generated


def secret_in_folder(folder: Path) -> bytes:
    path = folder / "secret"
    if not path.exists():
        draft = path.with_suffix(".new")
        draft.touch(mode=0o600)
        draft.write_text(secrets.token_hex(32))
        draft.rename(path)
    if not (secret := path.read_bytes().strip()):
        # Anyone could work out the cache salts.
        raise StoreError(f"{path} is empty. Restore it, or delete it to get a new secret")
    return secret


def generated_secret(database: sqlalchemy.Engine, folder: Path) -> bytes | None:
    """That which a gateway has made, if any has. This makes none."""
    if is_sqlite(database):
        return secret_in_folder(folder) if (folder / "secret").exists() else None
    with database.connect() as connection:
        kept: bytes | None = connection.scalar(select(generated.c.value).filter_by(name="secret"))
    return kept


def secret_in_database(database: sqlalchemy.Engine, folder: Path) -> bytes:
    """One for all its gateways. The first brings any that its folder has, so that what it stored holds."""
    offered = secret_in_folder(folder) if (folder / "secret").exists() else secrets.token_hex(32).encode()
    with database.begin() as connection:
        connection.execute(
            insert(connection, generated).values(name="secret", value=offered).on_conflict_do_nothing()
        )
        kept: bytes = connection.execute(select(generated.c.value).filter_by(name="secret")).scalar_one()
    return kept

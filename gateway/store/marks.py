"""The mark that a gateway has had keys. The folder and the database both have it, as either can be lost."""

from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Engine, select

from gateway.store.sql import put
from gateway.store.tables import generated

HAD_KEYS = "had-keys"
# A `no_auth` that was set beside keys is a leftover, and says nothing about their loss.
HAD_KEYS_AND_NO_AUTH = "had-keys-and-no-auth"
MARKS = (HAD_KEYS, HAD_KEYS_AND_NO_AUTH)


def find_marks(database: Engine, folder: Path) -> set[str]:
    return _in_database(database) | {name for name in MARKS if (folder / name).exists()}


def mark_folder(folder: Path, names: Collection[str]) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in names:
        if not (folder / name).exists():
            (folder / name).touch()


def set_marks(database: Engine, folder: Path, names: Collection[str]) -> None:
    """This writes only what is missing, so it works on a full disk if nothing is."""
    mark_folder(folder, names)
    if missing := set(names) - _in_database(database):
        with database.begin() as connection:
            put(connection, generated, [(name, b"") for name in sorted(missing)])


def clear_marks(database: Engine, folder: Path) -> None:
    with database.begin() as connection:
        connection.execute(generated.delete().where(generated.c.name.in_(MARKS)))
    for name in MARKS:
        (folder / name).unlink(missing_ok=True)


def _in_database(database: Engine) -> set[str]:
    with database.connect() as connection:
        return set(connection.scalars(select(generated.c.name).where(generated.c.name.in_(MARKS))))

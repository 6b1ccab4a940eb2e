"""Bring a database to the newest schema."""

from pathlib import Path

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy

from gateway.store.errors import StoreError
from gateway.store.sql import exclusive

_MIGRATIONS = Path(__file__).with_name("migrations")


def migrate(database: sqlalchemy.Engine, place: str) -> None:
    """In one transaction, so that gateways that start together migrate once, and a crash migrates nothing."""
    config = alembic.config.Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    try:
        with exclusive(database, "migration") as connection:
            config.attributes["connection"] = connection
            alembic.command.upgrade(config, "head")
    except alembic.util.CommandError as error:
        raise StoreError(f"{place} was written by a newer Warmline: {error}") from None

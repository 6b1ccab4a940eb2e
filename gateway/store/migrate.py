"""Bring a database to the newest schema, while older gateways go on using it.

`schema_version` names the latest migration that was applied. `alembic_version` names the latest that a
gateway must know to use the database, so one that only adds tables or columns leaves it as it is.
"""

from pathlib import Path

import sqlalchemy
from sqlalchemy import Column, Connection, MetaData, String, Table, select

from gateway.store.errors import StoreError
from gateway.store.sql import exclusive, lock_out_others

NEWEST = "quotas"
_REQUIRED = "responses"

_MIGRATIONS = Path(__file__).with_name("migrations")
VERSIONS = MetaData()
_applied, _required = (
    Table(name, VERSIONS, Column("version_num", String(32), primary_key=True))
    for name in ("schema_version", "alembic_version")
)


def is_newest(database: sqlalchemy.Engine) -> bool:
    with database.connect() as connection:
        return (
            sqlalchemy.inspect(connection).has_table(_applied.name) and _read(connection, _applied) == NEWEST
        )


def migrate(database: sqlalchemy.Engine, place: str) -> None:
    """In one transaction, so that gateways that start together migrate once, and a crash migrates nothing."""
    # Alembic takes longer to import than a report takes to run.
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    known = {None, *(script.revision for script in ScriptDirectory.from_config(config).walk_revisions())}
    with exclusive(database, "migration") as connection:
        VERSIONS.create_all(connection)
        applied, required = _read(connection, _applied), _read(connection, _required)
        if required not in known:
            raise StoreError(f"{place} was written by a newer Warmline: it needs the migration {required!r}")
        if applied not in known:
            return
        if required and not applied:
            _write(connection, _applied, required)
        if applied != NEWEST:
            # A running gateway's ledger writes take this and then the tables, so the reverse would deadlock.
            lock_out_others(connection, "ledger")
        config.attributes.update(connection=connection, version_table=_applied.name)
        command.upgrade(config, NEWEST)
        if required != _REQUIRED:
            _write(connection, _required, _REQUIRED)


def _read(connection: Connection, table: Table) -> str | None:
    revision: str | None = connection.scalar(select(table.c.version_num))
    return revision


def _write(connection: Connection, table: Table, revision: str) -> None:
    connection.execute(table.delete())
    connection.execute(table.insert().values(version_num=revision))

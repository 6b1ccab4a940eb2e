"""Bring a database to the newest schema, while older gateways go on using it.

A schema only gains tables, and columns that have a default, so a migration adds what is missing.
`schema_version` names the database's schema. `alembic_version` names the oldest that a gateway may have.
"""

import sqlalchemy
from sqlalchemy import Column, Connection, MetaData, String, Table, select
from sqlalchemy.schema import CreateColumn

from gateway.store.errors import StoreError
from gateway.store.ledger_tables import calls
from gateway.store.sql import exclusive, is_sqlite, lock_out_others
from gateway.store.tables import metadata, retention_clock, stored_text
from gateway.store.triggers import count_text, lock_text_tables

# Oldest first.
_SCHEMAS = ("responses", "quotas", "tasks", "repairs", "accounting", "budgets", "examples")
_NEWEST, _REQUIRED = _SCHEMAS[-1], "responses"

VERSIONS = MetaData()
_applied, _required = (
    Table(name, VERSIONS, Column("version_num", String(32), primary_key=True))
    for name in ("schema_version", "alembic_version")
)


def is_newest(database: sqlalchemy.Engine) -> bool:
    with database.connect() as connection:
        return (
            sqlalchemy.inspect(connection).has_table(_applied.name) and _read(connection, _applied) == _NEWEST
        )


def migrate(database: sqlalchemy.Engine, place: str) -> None:
    """In one transaction, so that gateways that start together migrate once, and a crash migrates nothing."""
    with exclusive(database, "migration") as connection:
        VERSIONS.create_all(connection)
        applied, required = _read(connection, _applied), _read(connection, _required)
        if required not in (None, *_SCHEMAS):
            raise StoreError(f"{place} was written by a newer Warmline: it needs the migration {required!r}")
        if applied in (None, *_SCHEMAS[:-1]):
            # A running gateway's ledger writes take this and then the tables, so the reverse would deadlock.
            lock_out_others(connection, "ledger")
            if required and not is_sqlite(connection):
                lock_text_tables(connection)
            _add_what_is_missing(connection)
            _write(connection, _applied, _NEWEST)
            _write(connection, _required, _REQUIRED)


def _add_what_is_missing(connection: Connection) -> None:
    found = sqlalchemy.inspect(connection).get_multi_columns()
    had = {name: {each["name"] for each in columns} for (_, name), columns in found.items()}
    metadata.create_all(connection)
    for table in metadata.tables.values():
        for column in table.columns:
            if table.name in had and column.name not in had[table.name]:
                definition = CreateColumn(column).compile(connection)
                connection.exec_driver_sql(f"alter table {table.name} add column {definition}")
    if stored_text.name not in had:
        count_text(connection)
    if retention_clock.name not in had:
        latest = select(1, calls.c.at_s, calls.c.at_s.label("seen_s")).order_by(calls.c.at_s.desc()).limit(1)
        connection.execute(retention_clock.insert().from_select(list(retention_clock.c), latest))


def _read(connection: Connection, table: Table) -> str | None:
    revision: str | None = connection.scalar(select(table.c.version_num))
    return revision


def _write(connection: Connection, table: Table, revision: str) -> None:
    connection.execute(table.delete())
    connection.execute(table.insert().values(version_num=revision))

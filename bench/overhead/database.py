"""A place for a check's tables in the operator's PostgreSQL, apart from all that is there."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from bench.errors import BenchError
from gateway.store import postgres
from gateway.store.errors import reason

_STATEMENT_TIMEOUT_S = 120


@contextmanager
def scratch_schema(database_url: str | None) -> Iterator[str | None]:
    """Gives a URL that sees only a new, empty schema. Gateways in different schemas do not meet."""
    if not database_url:
        yield None
        return
    database, name = (
        postgres.connect(database_url, _STATEMENT_TIMEOUT_S),
        f"warmline_bench_{secrets.token_hex(6)}",
    )
    # The last setting wins, so a search path in the given URL cannot lead to its owner's tables.
    options = " ".join([*database.url.normalized_query.get("options", ()), f"-csearch_path={name}"])
    url = database.url.update_query_dict({"options": options})
    _execute(database, f"create schema {name}")
    try:
        # A pooler may drop the option, and the check would then write among a live gateway's rows.
        scratch = postgres.connect(text := url.render_as_string(hide_password=False))
        if _execute(scratch, "select current_schema()") != name:
            raise BenchError(
                "--database-url: the server ignores `search_path`; connect to PostgreSQL directly"
            )
        yield text
    finally:
        _execute(database, f"drop schema {name} cascade")


def _execute(database: Engine, statement: str) -> object:
    try:
        with database.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalar() if result.returns_rows else None
    except SQLAlchemyError as error:
        raise BenchError(f"--database-url: `{statement}` failed: {reason(error)}") from None
    finally:
        database.dispose()

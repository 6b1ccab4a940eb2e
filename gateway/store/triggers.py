"""The triggers that count each tenant's stored text, whichever gateway or operator writes it."""

from sqlalchemy import Connection
from sqlalchemy.exc import OperationalError

from gateway.store.sql import is_sqlite

TEXT_COLUMNS = {
    "response_parts": "content",
    "responses": "body",
    "transcript_texts": "body",
    "transcript_steps": "change",
    "transcripts": "latest",
    "facts": "value",
}
# About what a row's keys and indexes take.
_ROW_BYTES = 200
_LOCK_TRIES = 100


def count_text(connection: Connection) -> None:
    """Count what is stored now, and from now on."""
    triggers = _sqlite_triggers if is_sqlite(connection) else _postgres_triggers
    for table, column in TEXT_COLUMNS.items():
        size = f"sum({_ROW_BYTES} + length({column}))"
        count = f"insert into stored_text select tenant, '{table}', {size} from {table} group by tenant"
        for statement in [*triggers(table, column, _changes(table, column)), count]:
            connection.exec_driver_sql(statement)


def lock_text_tables(connection: Connection) -> None:
    """Running gateways take them in either order, so back off before PostgreSQL would see a deadlock."""
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            with connection.begin_nested():
                connection.exec_driver_sql("set local lock_timeout = '300ms'")
                connection.exec_driver_sql(f"lock {', '.join(TEXT_COLUMNS)} in share row exclusive mode")
                connection.exec_driver_sql("set local lock_timeout to default")
            return
        except OperationalError:
            if not tries_left or connection.invalidated:
                raise


def _changes(table: str, column: str) -> dict[str, str]:
    new, old = (f"({_ROW_BYTES} + length({row}.{column}))" for row in ("new", "old"))
    own = f"owner = old.tenant and kind = '{table}'"
    return {
        "insert": f"insert into stored_text values (new.tenant, '{table}', {new}) on conflict (owner, kind) "
        "do update set size_bytes = stored_text.size_bytes + excluded.size_bytes;",
        "update": f"update stored_text set size_bytes = size_bytes + {new} - {old} where {own};",
        "delete": f"update stored_text set size_bytes = size_bytes - {old} where {own}; "
        f"delete from stored_text where {own} and size_bytes <= 0;",
    }


def _sqlite_triggers(table: str, column: str, changes: dict[str, str]) -> list[str]:
    return [
        f"create trigger count_{table}_{event} after {event} {f'of {column}' if event == 'update' else ''} "
        f"on {table} begin {change} end"
        for event, change in changes.items()
    ]


def _postgres_triggers(table: str, column: str, changes: dict[str, str]) -> list[str]:
    changes = changes | {"truncate": f"delete from stored_text where kind = '{table}';"}
    # One lock for all of a tenant's counts, which writers change in different orders. Only the ledger's
    # transactions span tenants, and those run one at a time.
    lock = "perform pg_advisory_xact_lock(1, hashtext(coalesce(new.tenant, old.tenant)) & 63);"
    cases = " ".join(f"when '{event.upper()}' then {change}" for event, change in changes.items())
    return [
        f"create function count_{table}() returns trigger language plpgsql as "
        f"$$ begin {lock} case tg_op {cases} end case; return null; end $$",
        # At the commit, so that whoever has a tenant's lock waits for no other row.
        f"create constraint trigger count_rows after insert or update of {column} or delete on {table} "
        f"initially deferred for each row execute function count_{table}()",
        f"create trigger count_truncate after truncate on {table} execute function count_{table}()",
    ]

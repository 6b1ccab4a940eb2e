"""KV tiers' measures, forgotten tenants' salts, models' contexts, the retention clock and stored text."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.exc import OperationalError

from gateway.store.sql import is_sqlite

revision = "quotas"
down_revision = "responses"

_TEXT_COLUMNS = {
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


def upgrade() -> None:
    if not is_sqlite(op.get_bind()):
        _lock_text_tables(op.get_bind())
    for table in ("ledger_calls", "ledger_days"):
        for name in ("ram_tokens", "disk_tokens", "reload_s", "would_remove_tokens"):
            kind = sa.Double if name.endswith("_s") else sa.BigInteger
            # An older gateway writes its rows without them.
            op.add_column(table, sa.Column(name, kind, nullable=False, server_default="0"))
    op.create_table(
        "salts",
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("nonce", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "contexts",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("longest_tokens", sa.BigInteger, nullable=False),
        sa.Column("replicas", sa.BigInteger, nullable=False),
        sa.Column("seen_s", sa.Double, nullable=False),
    )
    op.add_column("forced_cuts", sa.Column("tenant", sa.Text, nullable=False, server_default=""))
    op.create_table(
        "retention_clock",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("reached_s", sa.Double, nullable=False),
        sa.Column("seen_s", sa.Double, nullable=False),
    )
    op.execute(
        "insert into retention_clock select 1, at_s, at_s from ledger_calls order by at_s desc limit 1"
    )
    op.create_table(
        "stored_text",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
    )
    for table, column in _TEXT_COLUMNS.items():
        triggers = _sqlite_triggers if is_sqlite(op.get_bind()) else _postgres_triggers
        for statement in triggers(table, column, _changes(table, column)):
            op.execute(statement)
        size = f"sum({_ROW_BYTES} + length({column}))"
        op.execute(f"insert into stored_text select tenant, '{table}', {size} from {table} group by tenant")


def _lock_text_tables(connection: sa.Connection) -> None:
    """Running gateways take them in either order, so back off before PostgreSQL would see a deadlock."""
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            with connection.begin_nested():
                connection.exec_driver_sql("set local lock_timeout = '300ms'")
                connection.exec_driver_sql(f"lock {', '.join(_TEXT_COLUMNS)} in share row exclusive mode")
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

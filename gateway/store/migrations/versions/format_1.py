"""The store's first format."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "responses"
down_revision = None

# Any other column is a float if its name ends in `_s`, and else an integer.
_NAMES_BY_TYPE = {
    sa.Text: "id request_id response_id tenant model kind outcome policy conversation name replica head "
    "cause place edits guard observed facet value",
    sa.LargeBinary: "digest change body latest",
    sa.Boolean: "estimated",
}
_TYPES: dict[str, Any] = {name: kind for kind, names in _NAMES_BY_TYPE.items() for name in names.split()}

# A column may be null if it has a `?`.
_CALLS = """
    request_id at_s tenant? model? kind outcome policy? conversation? name? turn? round? replica? response_id?
    sent_chars head? head_tokens input_tokens cached_tokens cache_write_tokens output_tokens estimated
    distinct_tokens capped_tokens cut_tokens queue_ms first_token_ms? elapsed_ms prefill_s saved_s lost_s
    cause? lost_tokens place? character? edits? guard? observed? would_save_tokens?
"""
_SUMS = """
    calls input_tokens cached_tokens cache_write_tokens output_tokens distinct_tokens head_tokens
    capped_tokens cut_tokens lost_tokens would_save_tokens prefill_s saved_s lost_s
"""
_BRIEF_SUMS = "calls input_tokens cached_tokens output_tokens distinct_tokens prefill_s saved_s lost_s"

# By table: its primary key, and its other columns.
_LEDGER = {
    "ledger_batches": ("id", "loaded_s"),
    "ledger_conversations": ("conversation tenant", f"day model last_s first_s name turns {_BRIEF_SUMS}"),
    "ledger_days": ("facet day tenant model value", _SUMS),
    "ledger_forgotten": ("digest", "until_s"),
    "ledger_heads": ("head tenant model day", "calls head_tokens"),
    "ledger_hours": ("hour tenant model", _BRIEF_SUMS),
    "ledger_misses": ("cause place day tenant model", "calls lost_tokens lost_s conversation"),
    "ledger_names": ("name tenant conversation", "last_s"),
    "ledger_rounds": ("rounds day tenant model", "turns"),
    "ledger_turns": ("conversation tenant turn", f"day model last_s rounds {_BRIEF_SUMS}"),
}
_TRANSCRIPTS = {
    "transcript_steps": ("tenant conversation step", "used_s change"),
    "transcript_texts": ("tenant digest", "used_s body"),
    "transcripts": ("tenant conversation", "steps used_s latest"),
}
_INDEXES = {
    "ledger_calls": ["at_s", "conversation", "tenant"],
    "ledger_conversations": ["day tenant model input_tokens", "day tenant model last_s"],
    "ledger_heads": ["day tenant model head_tokens"],
    "ledger_names": ["last_s"],
    "ledger_turns": ["day tenant model input_tokens"],
    **{table: ["used_s"] for table in _TRANSCRIPTS},
}


def upgrade() -> None:
    _create_ledger()
    op.create_table(
        "forced_cuts",
        sa.Column("history", sa.LargeBinary, primary_key=True),
        sa.Column("terms", sa.LargeBinary, primary_key=True),
        sa.Column("depth", sa.Integer, primary_key=True),
        sa.Column("created_s", sa.Float, nullable=False, index=True),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("created_s", sa.Float, nullable=False),
        sa.Column("revoked_s", sa.Float),
    )
    op.create_table(
        "visits",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("request", sa.LargeBinary, nullable=False, index=True),
        sa.Column("answered", sa.LargeBinary, index=True),
        sa.Column("response", sa.LargeBinary, index=True),
        sa.Column("open", sa.Boolean, nullable=False),
        sa.Column("visit", sa.LargeBinary, nullable=False),
        sa.Column("trace", sa.LargeBinary, nullable=False),
        sa.Column("expires_s", sa.Float, nullable=False, index=True),
    )
    op.create_table(
        "facts",
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("value", sa.LargeBinary, nullable=False),
        sa.Column("expires_s", sa.Float, nullable=False, index=True),
    )
    op.create_table(
        "replicas",
        sa.Column("url", sa.String, primary_key=True),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("added", sa.Boolean, nullable=False),
    )
    op.create_table(
        "generated",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("value", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("root", sa.LargeBinary, nullable=False),
        sa.Column("head", sa.LargeBinary, nullable=False, index=True),
        sa.Column("input", sa.LargeBinary, nullable=False, index=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("expires_s", sa.Float, nullable=False, index=True),
    )
    op.create_table(
        "response_parts",
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("parent", sa.LargeBinary, index=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Column("expires_s", sa.Float, nullable=False, index=True),
    )


def _create_ledger() -> None:
    serial = sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)
    op.create_table("ledger_calls", serial, *map(_column, _CALLS.split()))
    for table, (key, others) in (_LEDGER | _TRANSCRIPTS).items():
        columns = *map(_column, f"{key} {others}".split()), sa.PrimaryKeyConstraint(*key.split())
        op.create_table(table, *columns, sqlite_with_rowid=table in _TRANSCRIPTS)
    for table, indexes in _INDEXES.items():
        for names in map(str.split, indexes):
            op.create_index(f"ix_{table}_{names[-1]}", table, names)


def _column(written: str) -> sa.Column[Any]:
    name = written.removesuffix("?")
    kind = _TYPES.get(name, sa.Double if name.endswith("_s") else sa.BigInteger)
    return sa.Column(name, kind, nullable=written.endswith("?"))

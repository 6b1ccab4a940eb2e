"""The ledger: calls, their rollups and transcripts."""

import sqlalchemy as sa
from alembic import op

revision = "ledger"
down_revision = "api_keys"


def upgrade() -> None:
    op.create_table(
        "ledger_batches",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("loaded_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_calls",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        sa.Column("request_id", sa.Text, nullable=False),
        sa.Column("at_s", sa.Double, nullable=False),
        sa.Column("tenant", sa.Text, nullable=True),
        sa.Column("model", sa.Text, nullable=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("policy", sa.Text, nullable=True),
        sa.Column("conversation", sa.Text, nullable=True),
        sa.Column("name", sa.Text, nullable=True),
        sa.Column("turn", sa.BigInteger, nullable=True),
        sa.Column("round", sa.BigInteger, nullable=True),
        sa.Column("replica", sa.Text, nullable=True),
        sa.Column("response_id", sa.Text, nullable=True),
        sa.Column("sent_chars", sa.BigInteger, nullable=False),
        sa.Column("head", sa.Text, nullable=True),
        sa.Column("head_tokens", sa.BigInteger, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("cache_write_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("estimated", sa.Boolean, nullable=False),
        sa.Column("distinct_tokens", sa.BigInteger, nullable=False),
        sa.Column("capped_tokens", sa.BigInteger, nullable=False),
        sa.Column("cut_tokens", sa.BigInteger, nullable=False),
        sa.Column("queue_ms", sa.BigInteger, nullable=False),
        sa.Column("first_token_ms", sa.BigInteger, nullable=True),
        sa.Column("elapsed_ms", sa.BigInteger, nullable=False),
        sa.Column("prefill_s", sa.Double, nullable=False),
        sa.Column("saved_s", sa.Double, nullable=False),
        sa.Column("lost_s", sa.Double, nullable=False),
        sa.Column("cause", sa.Text, nullable=True),
        sa.Column("lost_tokens", sa.BigInteger, nullable=False),
        sa.Column("place", sa.Text, nullable=True),
        sa.Column("character", sa.BigInteger, nullable=True),
        sa.Column("edits", sa.Text, nullable=True),
        sa.Column("guard", sa.Text, nullable=True),
        sa.Column("observed", sa.Text, nullable=True),
        sa.Column("would_save_tokens", sa.BigInteger, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_ledger_calls_at_s", "ledger_calls", ["at_s"])
    op.create_index("ix_ledger_calls_conversation", "ledger_calls", ["conversation"])
    op.create_index("ix_ledger_calls_tenant", "ledger_calls", ["tenant"])
    op.create_table(
        "ledger_conversations",
        sa.Column("conversation", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("day", sa.BigInteger, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("last_s", sa.Double, nullable=False),
        sa.Column("first_s", sa.Double, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("turns", sa.BigInteger, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("distinct_tokens", sa.BigInteger, nullable=False),
        sa.Column("prefill_s", sa.Double, nullable=False),
        sa.Column("saved_s", sa.Double, nullable=False),
        sa.Column("lost_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("conversation", "tenant"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "ix_ledger_conversations_input_tokens",
        "ledger_conversations",
        ["day", "tenant", "model", "input_tokens"],
    )
    op.create_index(
        "ix_ledger_conversations_last_s", "ledger_conversations", ["day", "tenant", "model", "last_s"]
    )
    op.create_table(
        "ledger_days",
        sa.Column("facet", sa.Text, nullable=False),
        sa.Column("day", sa.BigInteger, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("cache_write_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("distinct_tokens", sa.BigInteger, nullable=False),
        sa.Column("head_tokens", sa.BigInteger, nullable=False),
        sa.Column("capped_tokens", sa.BigInteger, nullable=False),
        sa.Column("cut_tokens", sa.BigInteger, nullable=False),
        sa.Column("lost_tokens", sa.BigInteger, nullable=False),
        sa.Column("would_save_tokens", sa.BigInteger, nullable=False),
        sa.Column("prefill_s", sa.Double, nullable=False),
        sa.Column("saved_s", sa.Double, nullable=False),
        sa.Column("lost_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("facet", "day", "tenant", "model", "value"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_forgotten",
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("until_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("digest"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_heads",
        sa.Column("head", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("day", sa.BigInteger, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("head_tokens", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("head", "tenant", "model", "day"),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_ledger_heads_head_tokens", "ledger_heads", ["day", "tenant", "model", "head_tokens"])
    op.create_table(
        "ledger_hours",
        sa.Column("hour", sa.BigInteger, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("distinct_tokens", sa.BigInteger, nullable=False),
        sa.Column("prefill_s", sa.Double, nullable=False),
        sa.Column("saved_s", sa.Double, nullable=False),
        sa.Column("lost_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("hour", "tenant", "model"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_misses",
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("place", sa.Text, nullable=False),
        sa.Column("day", sa.BigInteger, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("lost_tokens", sa.BigInteger, nullable=False),
        sa.Column("lost_s", sa.Double, nullable=False),
        sa.Column("conversation", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("cause", "place", "day", "tenant", "model"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_names",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("conversation", sa.Text, nullable=False),
        sa.Column("last_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", "tenant", "conversation"),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_ledger_names_last_s", "ledger_names", ["last_s"])
    op.create_table(
        "ledger_rounds",
        sa.Column("rounds", sa.BigInteger, nullable=False),
        sa.Column("day", sa.BigInteger, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("turns", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("rounds", "day", "tenant", "model"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger_turns",
        sa.Column("conversation", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("turn", sa.BigInteger, nullable=False),
        sa.Column("day", sa.BigInteger, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("last_s", sa.Double, nullable=False),
        sa.Column("rounds", sa.BigInteger, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("distinct_tokens", sa.BigInteger, nullable=False),
        sa.Column("prefill_s", sa.Double, nullable=False),
        sa.Column("saved_s", sa.Double, nullable=False),
        sa.Column("lost_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("conversation", "tenant", "turn"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "ix_ledger_turns_input_tokens", "ledger_turns", ["day", "tenant", "model", "input_tokens"]
    )
    op.create_table(
        "transcript_steps",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("conversation", sa.Text, nullable=False),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("used_s", sa.Double, nullable=False),
        sa.Column("change", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "conversation", "step"),
        sqlite_with_rowid=True,
    )
    op.create_index("ix_transcript_steps_used_s", "transcript_steps", ["used_s"])
    op.create_table(
        "transcript_texts",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("used_s", sa.Double, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "digest"),
        sqlite_with_rowid=True,
    )
    op.create_index("ix_transcript_texts_used_s", "transcript_texts", ["used_s"])
    op.create_table(
        "transcripts",
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("conversation", sa.Text, nullable=False),
        sa.Column("steps", sa.BigInteger, nullable=False),
        sa.Column("used_s", sa.Double, nullable=False),
        sa.Column("latest", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "conversation"),
        sqlite_with_rowid=True,
    )
    op.create_index("ix_transcripts_used_s", "transcripts", ["used_s"])

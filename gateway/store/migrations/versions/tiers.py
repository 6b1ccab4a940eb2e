"""What each call reloaded from a KV tier, forgotten tenants' salts, and models' contexts."""

import sqlalchemy as sa
from alembic import op

revision = "tiers"
down_revision = "responses"


def upgrade() -> None:
    for table in ("ledger_calls", "ledger_days"):
        for name, kind in (
            ("ram_tokens", sa.BigInteger),
            ("disk_tokens", sa.BigInteger),
            ("reload_s", sa.Double),
        ):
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

"""The text that an observed policy would have removed, apart from what it would have saved."""

import sqlalchemy as sa
from alembic import op

revision = "would_remove"
down_revision = "tiers"


def upgrade() -> None:
    for table in ("ledger_calls", "ledger_days"):
        # An older gateway writes its rows without it.
        op.add_column(
            table, sa.Column("would_remove_tokens", sa.BigInteger, nullable=False, server_default="0")
        )

"""What is remembered of conversations: their latest calls, shared forms and written summaries."""

import sqlalchemy as sa
from alembic import op

revision = "conversations"
down_revision = "ledger"


def upgrade() -> None:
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

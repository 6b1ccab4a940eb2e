"""Stored responses, and the parts of conversations that they share."""

import sqlalchemy as sa
from alembic import op

revision = "responses"
down_revision = "generated"


def upgrade() -> None:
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

"""Cuts that an engine's overflow forced."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "forced_cuts",
        sa.Column("history", sa.LargeBinary, primary_key=True),
        sa.Column("terms", sa.LargeBinary, primary_key=True),
        sa.Column("depth", sa.Integer, primary_key=True),
        sa.Column("created_s", sa.Float, nullable=False, index=True),
    )

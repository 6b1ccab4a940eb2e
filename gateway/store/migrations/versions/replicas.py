"""Replicas that admins have added, cordoned or removed."""

import sqlalchemy as sa
from alembic import op

revision = "replicas"
down_revision = "conversations"


def upgrade() -> None:
    op.create_table(
        "replicas",
        sa.Column("url", sa.String, primary_key=True),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("added", sa.Boolean, nullable=False),
    )

"""The secret that gateways on one PostgreSQL database share when they are given none."""

import sqlalchemy as sa
from alembic import op

revision = "generated"
down_revision = "replicas"


def upgrade() -> None:
    op.create_table(
        "generated",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("value", sa.LargeBinary, nullable=False),
    )

"""Alembic's entry point. The caller owns the connection and its transaction."""

from alembic import context

context.configure(**context.config.attributes)
with context.begin_transaction():
    context.run_migrations()

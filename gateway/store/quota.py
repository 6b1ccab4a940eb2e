"""How much text each tenant has stored: responses, transcripts and summaries.

Triggers keep the count, so it also follows what an older gateway or an operator writes and deletes.
"""

from sqlalchemy import BigInteger, Column, Connection, Table, Text, func, select

from gateway.store.tables import metadata

TEXT_TABLES = ("responses", "response_parts", "transcripts", "transcript_steps", "transcript_texts", "facts")

stored_text = Table(
    "stored_text",
    metadata,
    # Not `tenant`, by which `forget` would delete the row. It goes when its size reaches 0.
    Column("owner", Text, primary_key=True),
    # The table that is counted.
    Column("kind", Text, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
)
_SIZE = func.sum(stored_text.c.size_bytes)


def stored_bytes(connection: Connection, tenant: str) -> int:
    return int(connection.scalar(select(_SIZE).where(stored_text.c.owner == tenant)) or 0)


def stored_bytes_by_tenant(connection: Connection) -> dict[str, int]:
    query = select(stored_text.c.owner, _SIZE).group_by(stored_text.c.owner)
    return {tenant: int(size) for tenant, size in connection.execute(query)}

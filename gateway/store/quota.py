"""How much text each tenant has stored: responses, transcripts and summaries."""

from sqlalchemy import Connection, func, select

from gateway.store.tables import stored_text

_SIZE = func.sum(stored_text.c.size_bytes)


def stored_bytes(connection: Connection, tenant: str) -> int:
    return int(connection.scalar(select(_SIZE).where(stored_text.c.owner == tenant)) or 0)


def stored_bytes_by_tenant(connection: Connection) -> dict[str, int]:
    query = select(stored_text.c.owner, _SIZE).group_by(stored_text.c.owner)
    return {tenant: int(size) for tenant, size in connection.execute(query)}

"""Keep what a call that began before the end of `forget` would store out of the store."""

from collections.abc import Iterable

from sqlalchemy import Connection, Engine, bindparam, select

from gateway.store.ledger_tables import forgotten
from gateway.store.salts import tenant_digest
from gateway.store.sql import exclusive, lock_out_others, put, share_lock

_BY_DIGEST = select(forgotten).where(forgotten.c.digest.in_(bindparam("digests")))


def forget_until(database: Engine, tenant: str, until_s: float) -> None:
    """Once this returns, no write of a call that began by then is in progress, and none will be."""
    with exclusive(database, "ledger") as connection:
        lock_out_others(connection, "forget")
        put(connection, forgotten, [(tenant_digest(tenant), until_s)])


def forgotten_until(connection: Connection, tenants: Iterable[str]) -> dict[str, float]:
    """Ask in the transaction that writes: the answer holds until it ends."""
    names = {tenant_digest(tenant): tenant for tenant in set(tenants)}
    share_lock(connection, "forget")
    rows = connection.execute(_BY_DIGEST, {"digests": list(names)})
    return {names[row.digest]: row.until_s for row in rows}


def is_forgotten(connection: Connection, tenant: str, began_s: float) -> bool:
    return began_s <= forgotten_until(connection, [tenant]).get(tenant, -1)

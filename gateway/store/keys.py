"""API keys in the store. A revoked key keeps its row, so the gateway knows that it once had keys."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy

from gateway.config.keys import key_digest, key_id, new_key
from gateway.store.tables import api_keys

# It precedes the digest of a key that expires. A gateway too old to know of expiry would otherwise take
# that key for ever. As it is, such a gateway finds no match, and refuses the key.
_EXPIRING = b"expiring "


def create_key(
    database: sqlalchemy.Engine,
    tenant: str,
    admin: bool = False,
    label: str | None = None,
    valid_until_s: float | None = None,
) -> str:
    key = new_key()
    digest = key_digest(key) if valid_until_s is None else _EXPIRING + key_digest(key)
    row = key_id(key), digest, tenant, admin, time.time(), None, label, valid_until_s
    with database.begin() as connection:
        connection.execute(api_keys.insert().values(row))
    return key


def stored_keys(database: sqlalchemy.Engine) -> Sequence[sqlalchemy.Row[*tuple[Any, ...]]]:
    with database.connect() as connection:
        return connection.execute(api_keys.select().order_by(api_keys.c.created_s)).all()


def digest_of(row: sqlalchemy.Row[*tuple[Any, ...]]) -> bytes:
    return bytes(row.digest if row.valid_until_s is None else row.digest.removeprefix(_EXPIRING))


def revoke_key(database: sqlalchemy.Engine, key_or_id: str) -> bool:
    """False if there is no such key. Revoking one twice changes nothing."""
    revoked_s = sqlalchemy.func.coalesce(api_keys.c.revoked_s, time.time())
    revoke = api_keys.update().where(api_keys.c.id == key_id(key_or_id)).values(revoked_s=revoked_s)
    with database.begin() as connection:
        return connection.execute(revoke).rowcount > 0

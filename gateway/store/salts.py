"""What makes a forgotten tenant's cache salt a new one, so that no call finds what engines have kept."""

import hashlib
import secrets

from sqlalchemy import Engine

from gateway.store.sql import put
from gateway.store.tables import salts


def tenant_digest(tenant: str) -> bytes:
    return hashlib.sha256(tenant.encode()).digest()


def renew_salt(database: Engine, tenant: str) -> None:
    with database.begin() as connection:
        put(connection, salts, [(tenant_digest(tenant), secrets.token_bytes(16))])


def stored_nonces(database: Engine) -> dict[bytes, bytes]:
    with database.connect() as connection:
        return {row.digest: row.nonce for row in connection.execute(salts.select())}

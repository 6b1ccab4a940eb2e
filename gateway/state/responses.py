"""Stored responses. A conversation's items are stored once, however many responses build on them.

A part is a run of items that follows its parent's, and its key is the hash of all the items up to its end. So
a call adds only what is new, whether it names the previous response or sends the whole history again.
"""

import math
import re
import time
from collections.abc import Collection, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from sqlalchemy import CTE, Column, Connection, Engine, Float, LargeBinary, Table, Text, exists, select

from gateway.ledger.write.forgotten import is_forgotten
from gateway.store.sql import chunks, exclusive, put, snapshot
from gateway.store.tables import metadata

responses = Table(
    "responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    # The hash of the first item. Only responses that have it in common share parts.
    Column("root", LargeBinary, nullable=False),
    Column("head", LargeBinary, nullable=False, index=True),
    Column("input", LargeBinary, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
    Column("expires_s", Float, nullable=False, index=True),
)
parts = Table(
    "response_parts",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("parent", LargeBinary, index=True),
    Column("content", LargeBinary, nullable=False),
    Column("expires_s", Float, nullable=False, index=True),
)

_ID = re.compile(r"resp_[0-9a-f]{24}")
# Parts expire at the end of a day, so that a live chain is renewed once a day and not on every call.
_RENEWAL_S = 24 * 3600
# Nothing is built on a part that a sweep could take before the commit.
_MARGIN_S = 600
_KEYS_PER_SEARCH = 200


class StoredResponse(NamedTuple):
    body: bytes
    # Stored once for a conversation's responses that have the same.
    head: bytes
    items: Sequence[Raw] = ()


def save(
    database: Engine, tenant: str, response_id: str, kept: StoredResponse, began_s: float, expires_s: float
) -> bool:
    """False if the tenant has been forgotten since the call began."""
    keys = list(accumulate(kept.items, _link, initial=sha256(tenant.encode()).digest()))[1:]
    root, head = keys[0], _link(keys[0], b"head " + kept.head)
    until_s = math.ceil(expires_s / _RENEWAL_S) * _RENEWAL_S
    with exclusive(database, f"responses {root.hex()}") as connection:
        if is_forgotten(connection, tenant, began_s):
            return False
        count, rows = _stored_count(connection, keys), []
        if count and not _renew(connection, keys[count - 1], until_s):
            count = 0
        if count < len(keys):
            content = msgspec.json.encode(kept.items[count:])
            rows.append((keys[-1], tenant, keys[count - 1] if count else None, content, until_s))
        if not _renew(connection, head, until_s):
            rows.append((head, tenant, None, kept.head, until_s))
        put(connection, parts, rows)
        put(connection, responses, [(response_id, tenant, root, head, keys[-1], kept.body, expires_s)])
    return True


def load(database: Engine, tenant: str, response_id: str, with_items: bool) -> StoredResponse | None:
    if not _ID.fullmatch(response_id):
        return None
    with snapshot(database) as connection:
        query = select(responses, parts.c.content).join(parts, parts.c.key == responses.c.head)
        row = connection.execute(query.where(responses.c.id == response_id, *_live(tenant))).first()
        if row is None or not with_items:
            return StoredResponse(row.body, row.content) if row else None
        query = select(parts).where(parts.c.key.in_(select(_line(row.input).c.key)))
        found = {part.key: part for part in connection.execute(query)}
    runs, key = [], row.input
    while key is not None:
        # The tenant is being forgotten.
        if key not in found:
            return None
        runs.append(msgspec.json.decode(found[key].content, type=list[Raw]))
        key = found[key].parent
    return StoredResponse(row.body, row.content, [item for run in reversed(runs) for item in run])


def bodies(database: Engine, tenant: str, response_ids: Collection[str]) -> dict[str, bytes]:
    query = select(responses.c.id, responses.c.body).where(*_live(tenant))
    with database.connect() as connection:
        return {
            row.id: row.body
            for some in chunks(list(response_ids))
            for row in connection.execute(query.where(responses.c.id.in_(some)))
        }


def delete(database: Engine, tenant: str, response_id: str) -> bool:
    """With it goes each part that no other response needs."""
    if not _ID.fullmatch(response_id):
        return False
    wanted = (responses.c.id == response_id, responses.c.tenant == tenant)
    with database.connect() as connection:
        row = connection.execute(select(responses).where(*wanted)).first()
    if row is None:
        return False
    with exclusive(database, f"responses {row.root.hex()}") as connection:
        deleted = connection.execute(responses.delete().where(*wanted)).rowcount
        _free(connection, row.head)
        _free(connection, row.input)
    return bool(deleted and row.expires_s > time.time())


def _link(before: bytes, item: Raw | bytes) -> bytes:
    digest = sha256(before)
    digest.update(item)
    return digest.digest()


def _live(tenant: str) -> tuple[Any, ...]:
    return responses.c.tenant == tenant, responses.c.expires_s > time.time()


def _line(key: bytes) -> CTE:
    """A part and all those before it."""
    columns = (parts.c.key, parts.c.parent, parts.c.expires_s)
    line = select(*columns).where(parts.c.key == key).cte("line", recursive=True)
    return line.union_all(select(*columns).join(line, parts.c.key == line.c.parent))


def _stored_count(connection: Connection, keys: Sequence[bytes]) -> int:
    """How many of the first items are stored."""
    for end in range(len(keys), 0, -_KEYS_PER_SEARCH):
        some = keys[max(0, end - _KEYS_PER_SEARCH) : end]
        if found := set(connection.scalars(select(parts.c.key).where(parts.c.key.in_(some)))):
            return next(count for count in range(end, 0, -1) if keys[count - 1] in found)
    return 0


def _renew(connection: Connection, key: bytes, until_s: float) -> bool:
    """Keep a part and those before it for so long. False if any is gone, or about to go."""
    line = connection.execute(select(_line(key))).all()
    if all(part.parent for part in line) or min(part.expires_s for part in line) < time.time() + _MARGIN_S:
        return False
    for some in chunks([part.key for part in line if part.expires_s < until_s]):
        connection.execute(parts.update().where(parts.c.key.in_(some)).values(expires_s=until_s))
    return True


def _free(connection: Connection, key: bytes | None) -> None:
    later = parts.alias()
    while key is not None:
        uses = (later.c.parent, responses.c.head, responses.c.input)
        unused = (~exists().where(column == key) for column in uses)
        key = connection.scalar(parts.delete().where(parts.c.key == key, *unused).returning(parts.c.parent))

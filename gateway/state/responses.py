"""Stored responses. A conversation's items are stored once, however many responses build on them.

A part is a run of items that follows its parent's, and its key is the hash of all the items up to its end. So
a call adds only what is new, whether it names the previous response or sends the whole history again.
"""

import math
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import accumulate
from threading import Lock
from typing import Any, NamedTuple

import msgspec
import sqlalchemy
from cachetools import LRUCache
from msgspec import Raw
from sqlalchemy import Connection, Engine, bindparam, exists, select
from xxhash import xxh3_128_digest

from gateway.ledger.write.forgotten import forgotten_until
from gateway.prompt.memo import Memo
from gateway.protocol.jsontext import decoder_of
from gateway.store.sql import chunks, exclusive, lock_out_others, put
from gateway.store.tables import parts, responses

_ID = re.compile(r"resp_[0-9a-f]{24}")
# Parts expire at the end of a day, so that a live chain is renewed once a day and not on every call.
_RENEWAL_S = 24 * 3600
# Nothing is built on a part that a sweep could take before the commit.
_MARGIN_S = 600
# Most calls add fewer items than this to the store, and fewer parts to an input that is in memory.
_RECENT = 12
_KEYS_PER_SEARCH, _HASHED_AT_ONCE = 200, 32
_INPUTS_BYTES, _KEYS_BYTES = 64 * 2**20, 16 * 2**20

# Building a query takes longer than running it.
_last = parts.alias()
_BODIES = select(responses.c.id, responses.c.body).where(
    responses.c.id.in_(bindparam("wanted")),
    responses.c.tenant == bindparam("tenant"),
    responses.c.expires_s > bindparam("now_s"),
)
_WITH_PARTS = (
    _BODIES.add_columns(parts.c.content, _last.c.key, _last.c.parent, _last.c.content)
    .join_from(responses, parts, parts.c.key == responses.c.head)
    .join(_last, _last.c.key == responses.c.input)
)
_EXPIRIES = select(parts.c.key, parts.c.expires_s).where(parts.c.key.in_(bindparam("wanted")))
_links, _depth = (parts.c.key, parts.c.parent, parts.c.expires_s), sqlalchemy.literal(1).label("depth")
_line = select(*_links, _depth).where(parts.c.key == bindparam("last")).cte(recursive=True)
_line = _line.union_all(
    select(*_links, _line.c.depth + 1).where(parts.c.key == _line.c.parent, _line.c.depth < bindparam("most"))
)
# A part and those before it, without and with their items.
_LINE = select(_line)
_LINE_PARTS = select(parts.c.key, parts.c.parent, parts.c.content).where(parts.c.key.in_(select(_line.c.key)))
_ALL = 2**31 - 1
# Its parent's key, and its content.
_Part = tuple[bytes | None, bytes]


class StoredResponse(NamedTuple):
    id: str
    body: bytes
    # Stored once for a conversation's responses that have the same.
    head: bytes
    items: Sequence[Raw] = ()
    # When its call began, if it is yet to be saved.
    began_s: float = 0.0


class ResponseStore:
    """It remembers only what a hash determines. Whether a response exists is always read from the store."""

    def __init__(self, database: Engine) -> None:
        self._database = database
        # By its last part, an input's items and their size. Keys derive from the tenant, so none is shared.
        self._inputs: LRUCache[bytes, tuple[list[Raw], int]] = LRUCache(_INPUTS_BYTES, lambda known: known[1])
        self._inputs_lock = Lock()
        self._keys: Memo[list[bytes]] = Memo(_KEYS_BYTES, lambda keys: 80 * len(keys))

    def save(self, tenant: str, batch: Sequence[StoredResponse], expires_s: float) -> list[bool]:
        """False for each whose call began before the tenant was forgotten."""
        all_keys = [self._keys_of(tenant, new.items) for new in batch]
        heads = [_link(keys[0], b"head " + new.head) for new, keys in zip(batch, all_keys, strict=True)]
        until_s = math.ceil(expires_s / _RENEWAL_S) * _RENEWAL_S
        # In one order, so that two gateways never wait for each other.
        first, *others = sorted({_lock_name(keys[0]) for keys in all_keys})
        with exclusive(self._database, first) as connection:
            for name in others:
                lock_out_others(connection, name)
            forgotten_s = forgotten_until(connection, [tenant]).get(tenant, -1)
            recent = _expiries(connection, heads + [key for keys in all_keys for key in keys[-_RECENT:]])
            # A part with today's expiry had its line checked today, and only `forget` could break it since.
            trusts_today = forgotten_s < time.time() - _RENEWAL_S

            def renew(key: bytes) -> bool:
                return (trusts_today and recent.get(key) == until_s) or _renew(connection, key, until_s)

            new_parts: dict[bytes, _Part] = {}
            rows = []
            for new, keys, head in zip(batch, all_keys, heads, strict=True):
                if new.began_s <= forgotten_s:
                    continue
                count = _stored_count(connection, keys, recent)
                if not (count and renew(keys[count - 1])):
                    new_parts[keys[-1]] = None, msgspec.json.encode(new.items)
                elif count < len(keys):
                    new_parts[keys[-1]] = keys[count - 1], msgspec.json.encode(new.items[count:])
                if not (head in recent and renew(head)):
                    new_parts[head] = None, new.head
                rows.append((new.id, tenant, keys[0], head, keys[-1], new.body, expires_s))
            put(connection, parts, [(key, tenant, *part, until_s) for key, part in new_parts.items()])
            put(connection, responses, rows)
        return [new.began_s > forgotten_s for new in batch]

    def load(self, tenant: str, ids: Collection[str], with_items: bool = True) -> list[StoredResponse | None]:
        found: dict[str, StoredResponse] = {}
        with self._database.connect() as connection:
            for response_id, body, head, key, parent, content in _live(connection, _WITH_PARTS, tenant, ids):
                # A part is missing if the response is being deleted. A damaged one is as good as missing.
                with suppress(KeyError, msgspec.DecodeError):
                    items = self._input(connection, key, {key: (parent, content)}) if with_items else ()
                    found[response_id] = StoredResponse(response_id, body, head, items)
        return list(map(found.get, ids))

    def bodies(self, tenant: str, ids: Collection[str]) -> list[tuple[str, bytes]]:
        with self._database.connect() as connection:
            return list(_live(connection, _BODIES, tenant, ids))

    def delete(self, tenant: str, response_id: str) -> bool:
        """With it goes each part that no other response needs."""
        if not _ID.fullmatch(response_id):
            return False
        wanted = (responses.c.id == response_id, responses.c.tenant == tenant)
        with self._database.connect() as connection:
            row = connection.execute(select(responses).where(*wanted)).first()
        if row is None:
            return False
        with exclusive(self._database, _lock_name(row.root)) as connection:
            deleted = connection.execute(responses.delete().where(*wanted)).rowcount
            _free(connection, row.head)
            _free(connection, row.input)
        return bool(deleted and row.expires_s > time.time())

    def _keys_of(self, tenant: str, items: Sequence[Raw]) -> list[bytes]:
        keys, (*whole, rest) = [sha256(tenant.encode()).digest()], chunks(items, _HASHED_AT_ONCE)
        for some in whole:
            name = keys[-1] + xxh3_128_digest(b",".join(some))
            keys += self._keys.get(name, partial(_linked, keys[-1], some), 0)
        return keys[1:] + _linked(keys[-1], rest)

    def _input(self, connection: Connection, last: bytes, rows: dict[bytes, _Part]) -> list[Raw]:
        """It reads back from the last part, as far as an input that is in memory."""
        key: bytes | None = last
        contents, known = [], None
        while key and not (known := self._remembered(key)):
            if key not in rows:
                wanted = {"last": key, "most": _ALL if len(rows) > 1 else _RECENT}
                rows |= {
                    row.key: (row.parent, row.content) for row in connection.execute(_LINE_PARTS, wanted)
                }
            key, content = rows[key]
            contents.append(content)
        earlier, size_bytes = known or ([], 0)
        later = [item for content in reversed(contents) for item in decoder_of(list[Raw])(content)]
        items, size_bytes = earlier + later, size_bytes + sum(200 + len(item) for item in later)
        # The cache refuses what is larger than it.
        with self._inputs_lock, suppress(ValueError):
            self._inputs[last] = items, size_bytes
        return items

    def _remembered(self, key: bytes) -> tuple[list[Raw], int] | None:
        with self._inputs_lock:
            return self._inputs.get(key)


def _link(before: bytes, item: Raw | bytes) -> bytes:
    return sha256(before + item).digest()


def _linked(before: bytes, items: Sequence[Raw]) -> list[bytes]:
    return list(accumulate(items, _link, initial=before))[1:]


def _lock_name(root: bytes) -> str:
    return f"responses {root.hex()}"


def _live(
    connection: Connection, query: sqlalchemy.Executable, tenant: str, ids: Collection[str]
) -> Iterator[Any]:
    for some in chunks(list(filter(_ID.fullmatch, ids))):
        yield from connection.execute(query, {"wanted": some, "tenant": tenant, "now_s": time.time()}).all()


def _expiries(connection: Connection, keys: Sequence[bytes]) -> dict[bytes, float]:
    found = (connection.execute(_EXPIRIES, {"wanted": some}).all() for some in chunks(keys))
    return {key: expires_s for rows in found for key, expires_s in rows}


def _stored_count(connection: Connection, keys: Sequence[bytes], recent: Collection[bytes]) -> int:
    """How many of the first items are stored. `recent` has those of the last keys that are."""
    for count in range(len(keys), max(0, len(keys) - _RECENT), -1):
        if keys[count - 1] in recent:
            return count
    for end in range(len(keys) - _RECENT, 0, -_KEYS_PER_SEARCH):
        if found := _expiries(connection, keys[max(0, end - _KEYS_PER_SEARCH) : end]):
            return next(count for count in range(end, 0, -1) if keys[count - 1] in found)
    return 0


def _renew(connection: Connection, key: bytes, until_s: float) -> bool:
    """Keep a part and those before it for so long. False if any is gone, or about to go."""
    line = connection.execute(_LINE, {"last": key, "most": _ALL}).all()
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

"""A call's text as a list of hashes, and the change from one such list to the next. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct, field
from xxhash import xxh3_128_digest

from gateway.ledger.clean import clean_text
from gateway.store.entry import Entry
from gateway.store.ledger_tables import HOUR_S

DIGEST_BYTES = 16
_MAX_REMEMBERED = 200_000


class Exchange(Struct):
    """One call on its way to the store."""

    tenant: str = field(name="tenant")
    conversation: str = field(name="conversation")
    at_s: float = field(name="at_s")
    # The request's other fields by name, and then its messages and the replies, as digests.
    fields: list[str] = field(name="fields")
    digests: list[bytes] = field(name="digests")
    replies: int = field(name="replies")
    # The texts that no recent exchange carried.
    texts: dict[bytes, bytes] = field(name="texts")

    @property
    def size_bytes(self) -> int:
        # A digest takes this much as a Python object in a list.
        return 64 * len(self.digests) + sum(map(len, self.fields)) + sum(map(len, self.texts.values()))


class TranscriptStep(Struct, array_like=True):
    """One call as it is stored. A part is a new digest, or the start and length of a run in the last call."""

    at_s: float
    fields: list[str]
    replies: int
    parts: list[bytes | tuple[int, int]]
    # Last, where a reader that knows of no version skips it.
    version: Literal[1] = 1

    @property
    def new_digests(self) -> list[bytes]:
        return [part for part in self.parts if isinstance(part, bytes)]

    def after(self, previous: Sequence[bytes]) -> list[bytes]:
        digests: list[bytes] = []
        for part in self.parts:
            digests += [part] if isinstance(part, bytes) else previous[part[0] : part[0] + part[1]]
        return digests


decode_step = msgspec.msgpack.Decoder(TranscriptStep).decode


def step_between(previous: Sequence[bytes], exchange: Exchange) -> TranscriptStep:
    """Its size follows what changed, so a new head, a trimmed start or an edit costs little."""
    first_at = {digest: index for index, digest in reversed(list(enumerate(previous)))}
    parts: list[bytes | tuple[int, int]] = []
    for digest in exchange.digests:
        run = parts[-1] if parts else None
        if isinstance(run, tuple) and sum(run) < len(previous) and previous[sum(run)] == digest:
            parts[-1] = (run[0], run[1] + 1)
        else:
            parts.append((first_at[digest], 1) if digest in first_at else digest)
    return TranscriptStep(exchange.at_s, exchange.fields, exchange.replies, parts)


class ExchangeBuilder:
    """Makes exchanges. It remembers which texts it has sent, so that a call carries only its new ones."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._sent: set[bytes] = set()
        self._since_s = 0.0

    def forget(self) -> None:
        """Call this when a text may not have reached the store, or may have left it. Any thread may."""
        self._sent = set()

    def exchange(
        self, entry: Entry, fields: Mapping[str, Raw], messages: Sequence[Raw], replies: Sequence[bytes]
    ) -> Exchange:
        # Nothing expires within an hour of its use.
        if abs(entry.at_s - self._since_s) > HOUR_S or len(self._sent) > _MAX_REMEMBERED:
            self._sent, self._since_s = set(), entry.at_s
        tenant, sent = clean_text(entry.tenant or ""), self._sent
        seed = int.from_bytes(hashlib.sha256(self._secret + tenant.encode()).digest()[:8])
        bodies: list[Raw | bytes] = [*fields.values(), *messages, *replies]
        digests = [xxh3_128_digest(body, seed) for body in bodies]
        texts = {
            digest: bytes(body) for digest, body in zip(digests, bodies, strict=True) if digest not in sent
        }
        conversation = clean_text(entry.conversation or "")
        exchange = Exchange(tenant, conversation, entry.at_s, list(fields), digests, len(replies), texts)
        sent.update(texts)
        return exchange

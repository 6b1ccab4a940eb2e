"""The keys under which a call is looked up in the conversation tree, and later found."""

import hmac
from collections.abc import Callable, Sequence

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from xxhash import xxh3_128_digest

from gateway.protocol.message import Message


def seed_for(secret: bytes, tenant: str) -> bytes:
    """The start of every hash chain, so that no key is shared between tenants.

    The model counts as part of the head, so that a conversation is still recognised when it changes.
    """
    return hmac.digest(secret, msgspec.json.encode(("chain", tenant)), "sha256")[:16]


def link(key: bytes, more: bytes) -> bytes:
    return xxh3_128_digest(key + more)


def hash_chain(seed: bytes, history: Sequence[Message]) -> list[bytes]:
    """For each message, a key for the history up to and including it."""
    key = seed
    # `link`, without a call for each message.
    return [key := xxh3_128_digest(key + message.digest) for message in history]


class PrefixKeys(Struct, frozen=True):
    seed: bytes
    # The whole history, and a hash of the head that it was sent with.
    request: bytes
    head: bytes = b""
    # The same for heads that differ only in what the gateway repairs.
    family: bytes = b""
    # The history through its latest reply.
    answered: bytes | None = None
    # Where the previous call may be if that reply is not one that the gateway saw, likeliest first.
    predecessors: Sequence[bytes] = ()
    # Prefixes that go past the opening, shortest first. An opening alone identifies nothing.
    ancestors: Sequence[bytes] = ()
    # The latest exchange in the history, and the message that this call answers.
    exchange: bytes | None = None
    question: bytes = b""
    # For a second call, the first reply alone. It finds a first call whose question has since been edited.
    first_reply: bytes | None = None

    def session_key(self, session: str | None) -> bytes | None:
        # Side requests and sub-agents share the id, but have heads of their own.
        return link(self.seed, b"session" + self.family + session.encode()) if session else None

    def reply_keys(self, reply: bytes) -> list[bytes]:
        keys = [link(self.request, reply), _generated(self.seed, self.question + reply)]
        return keys if self.answered else [*keys, _generated(self.seed, reply)]


def _generated(seed: bytes, exchange: bytes) -> bytes:
    return link(seed, b"generated" + exchange)


def _resent(seed: bytes, exchange: bytes) -> bytes:
    # Kept apart from generated ones: an example exchange in a prompt is resent by every conversation.
    return link(seed, b"resent" + exchange)


def chat_prefix_keys(
    seed: bytes, head: bytes, family: bytes, history: Sequence[Message], chain: Sequence[bytes]
) -> PrefixKeys:
    if not history:
        return PrefixKeys(seed, seed, head, family)
    replies = [index for index, message in enumerate(history) if index and message.role == "assistant"]
    if not replies:
        return PrefixKeys(seed, chain[-1], head, family, question=history[-1].digest)
    *earlier, latest = (history[index - 1].digest + history[index].digest for index in replies[-2:])
    return PrefixKeys(
        seed,
        chain[-1],
        head,
        family,
        answered=chain[replies[-1]],
        # The exchanges find a conversation whose start was edited or trimmed.
        predecessors=[chain[replies[-1] - 1], _generated(seed, latest), *(_resent(seed, e) for e in earlier)],
        ancestors=chain[replies[0] :],
        exchange=_resent(seed, latest),
        question=history[-1].digest,
        first_reply=None if earlier else _generated(seed, history[replies[0]].digest),
    )


class TextEnd(Struct, array_like=True):
    """A raw prompt ended so far past its last whole block."""

    block: bytes
    end: int


class TextPrefixes:
    """Keys for raw prompts, which have no messages: one continues another when it starts with all of it."""

    _BLOCK_BYTES = 1024
    _ENDS_PER_BLOCK = 64

    def __init__(self, max_bytes: int, tell: Callable[[TextEnd], None] = lambda _: None) -> None:
        self._tell = tell
        # By a prompt's last whole block, how far past it recent prompts ended.
        self._ends: LRUCache[bytes, tuple[int, ...]] = LRUCache(max_bytes, lambda ends: 300 + 40 * len(ends))

    def prefix_keys(self, seed: bytes, model: str, prompt: bytes) -> PrefixKeys:
        key, predecessors = link(seed, model.encode()), []
        for start in range(0, len(prompt) + 1, self._BLOCK_BYTES):
            block = prompt[start : start + self._BLOCK_BYTES]
            ends = self._ends.get(key, ())
            predecessors += [link(key, block[:end]) for end in sorted(ends) if end < len(block)]
            if len(block) < self._BLOCK_BYTES:
                self.note(ended := TextEnd(key, len(block)))
                self._tell(ended)
            key = link(key, block)
        return PrefixKeys(seed, key, predecessors=predecessors[::-1])

    def note(self, ended: TextEnd) -> None:
        others = (end for end in self._ends.get(ended.block, ()) if end != ended.end)
        self._ends[ended.block] = (*others, ended.end)[-self._ENDS_PER_BLOCK :]

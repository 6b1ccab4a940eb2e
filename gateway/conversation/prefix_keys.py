"""The keys under which a call is looked up in the conversation tree, and later found."""

import hmac
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from xxhash import xxh3_128_digest

from gateway.protocol.message import Message

_BLOCK_BYTES = 1024
_ENDS_PER_BLOCK = 64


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
    # Keys that outlast a change to the question or to results: this call's, and the previous one's.
    loose: Sequence[bytes] = ()
    loose_predecessors: Sequence[bytes] = ()

    @property
    def own(self) -> list[bytes]:
        """Those that the call is filed under before it has a reply."""
        return [self.request, *([self.exchange] if self.exchange else []), *self.loose]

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


def _by_reply(seed: bytes, history: Sequence[Message], reply: int, stop: int) -> list[bytes]:
    """A key for the call that ended at `stop`, without the message before its latest reply.

    Strangers can have the same reply, so it holds one more message, of a kind that the client leaves alone.
    """
    message, follows_result = history[reply], history[reply - 1].role == "tool"
    if not (message.call_ids or follows_result):
        return []
    other = history[0 if message.call_ids and follows_result else stop - 1]
    return [link(seed, b"reply" + message.digest + other.digest + msgspec.json.encode(message.call_ids))]


def chat_prefix_keys(
    seed: bytes,
    head: bytes,
    family: bytes,
    history: Sequence[Message],
    chain: Sequence[bytes],
    gists: Callable[[int], Sequence[bytes]],
) -> PrefixKeys:
    """`gists` gives those of the message at a position."""

    def opening(stop: int) -> list[bytes]:
        return [link(family, gist) for gist in gists(stop - 1)] if history[stop - 1].role == "user" else []

    if not history:
        return PrefixKeys(seed, seed, head, family)
    replies = [index for index, message in enumerate(history) if index and message.role == "assistant"]
    if not replies:
        return PrefixKeys(
            seed, chain[-1], head, family, question=history[-1].digest, loose=opening(len(history))
        )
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
        loose=_by_reply(seed, history, replies[-1], len(history)),
        loose_predecessors=_by_reply(seed, history, *replies[-2:]) if earlier else opening(replies[0]),
    )


class TextBlocks:
    """Keys for a raw prompt, which has no messages: it continues another when it starts with all of it."""

    def __init__(self, seed: bytes, model: str, prompt: bytes) -> None:
        self._seed = seed
        self._blocks = [prompt[at : at + _BLOCK_BYTES] for at in range(0, len(prompt) + 1, _BLOCK_BYTES)]
        # For all that comes before each block, and for the whole.
        *self.keys, self._whole = accumulate(self._blocks, link, initial=link(seed, model.encode()))
        self.end = len(self._blocks[-1])

    def prefix_keys(self, ends: Mapping[bytes, Sequence[int]]) -> PrefixKeys:
        predecessors = [
            link(key, block[:end])
            for key, block in zip(self.keys, self._blocks, strict=True)
            for end in sorted(ends.get(key, ()))
            if end < len(block)
        ]
        return PrefixKeys(self._seed, self._whole, predecessors=predecessors[::-1])


class TextEnds:
    """By a raw prompt's last whole block, how far past it recent prompts ended."""

    def __init__(self, max_bytes: int) -> None:
        self._ends: LRUCache[bytes, tuple[int, ...]] = LRUCache(max_bytes, lambda ends: 300 + 40 * len(ends))

    def exchange(self, keys: Sequence[bytes], end: int) -> dict[bytes, tuple[int, ...]]:
        """Give the ends along a prompt, and note its own."""
        found = {key: self._ends[key] for key in keys if key in self._ends}
        others = (other for other in found.get(keys[-1], ()) if other != end)
        self._ends[keys[-1]] = (*others, end)[-_ENDS_PER_BLOCK:]
        return found

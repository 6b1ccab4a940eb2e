"""Keep what a client has dropped from the start of its history, or blanked, until the prompt catches up."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Raw
from xxhash import xxh32_intdigest

from gateway.conversation.outline import latest_reply
from gateway.prompt.effort import spend
from gateway.prompt.repair.lessons import PROOF, Vote
from gateway.prompt.repair.splice import shared_chars
from gateway.protocol.message import Message, parse_message

# The prompt catches up when it would be more than this many times the client's.
MAX_GROWTH = 2
_MAX_PLACEHOLDER_CHARS, _MIN_KEPT_CHARS, _MAX_PLACEHOLDERS = 300, 16, 64
_WORDS = re.compile(r"\b[^\W\d]+\b")


class History(NamedTuple):
    raw: Sequence[Raw]
    messages: Sequence[Message]


class Retention(NamedTuple):
    """It holds text, so it is kept in memory only."""

    # A call's history as the client had it, and as it was sent.
    client: History
    sent: History
    # Hashes of what this client has written over a result.
    placeholders: frozenset[int] = frozenset()

    @property
    def retained_messages(self) -> int:
        """Those that the client no longer has, or no longer has whole."""
        spellings = Counter(message.spelling for message in self.sent.messages)
        return (spellings - Counter(message.spelling for message in self.client.messages)).total()

    @property
    def retained_tokens(self) -> int:
        sent, client = (
            sum([message.tokens for message in each.messages]) for each in (self.sent, self.client)
        )
        return sent - client

    @property
    def size_bytes(self) -> int:
        return 0 if self.sent is self.client else sum(100 + len(raw) for raw in self.sent.raw)


def retain(
    previous: Retention | None, client: History, head_tokens: int, max_tokens: float, known: Collection[int]
) -> tuple[Retention, list[Vote]]:
    """`known` are the placeholders that the tenant's other conversations have shown."""
    whole = Retention(client, client, previous.placeholders if previous else frozenset())
    if previous is None or (aligned := _align(previous.client.messages, client.messages)) is None:
        return whole, []
    new, rewritten = aligned
    found = [_placeholder(previous.client.raw[before], client.raw[after]) for before, after in rewritten]
    # One result that is rewritten may be a correction. The same words over a second one are not.
    counts = Counter(key for key, removes_most in filter(None, found) if removes_most)
    proven = {key for key, count in counts.items() if count + (key in whole.placeholders) > 1}
    votes = [Vote("placeholder", key, PROOF) for key in proven if key not in known]
    if len(whole.placeholders) < _MAX_PLACEHOLDERS:
        whole = whole._replace(placeholders=whole.placeholders.union(counts))
    placeholders = {_BLANK, *known, *previous.placeholders, *proven}
    if any(each is None or each[0] not in placeholders for each in found):
        return whole, votes
    if not rewritten and len(previous.sent.messages) == new and previous.sent is previous.client:
        return whole, votes
    messages = [*previous.sent.messages, *client.messages[new:]]
    tokens, client_tokens = (
        head_tokens + sum([m.tokens for m in each]) for each in (messages, client.messages)
    )
    if tokens > min(max_tokens, MAX_GROWTH * client_tokens):
        return whole, votes
    # A Raw is a view that would keep its whole request alive.
    raw = [each.copy() for each in (*previous.sent.raw, *client.raw[new:])]
    return whole._replace(sent=History(raw, messages)), votes


def _align(before: Sequence[Message], after: Sequence[Message]) -> tuple[int, list[tuple[int, int]]] | None:
    """Where the new messages start, and the results that differ. None unless the rest is the oldest gone."""
    spellings, earlier = [m.spelling for m in after], [m.spelling for m in before]
    if spellings == earlier:
        return len(after), []
    new = latest_reply(after)
    # A branch holds no new reply.
    if new < 0 or spellings[: new + 1] == earlier[: new + 1]:
        return None
    rewritten, kept = [], 0
    for old_index, index in zip(reversed(range(len(before))), reversed(range(new)), strict=False):
        old, message = before[old_index], after[index]
        if old.spelling != message.spelling:
            if not (old.role == message.role == "tool" and old.answers == message.answers):
                break
            rewritten.append((old_index, index))
        kept += 1
    pinned, gone = after[: new - kept], iter(earlier[: len(before) - kept])
    # A client may keep the task, or the running turn's question, ahead of its window.
    if not kept or any(m.role in ("assistant", "tool") or m.spelling not in gone for m in pinned):
        return None
    # What goes from beside a first question was attached to it.
    return (new, rewritten) if new == len(before) or latest_reply(before) >= 0 else None


def _placeholder(before: Raw, after: Raw) -> tuple[int, bool] | None:
    """A hash of the words that stand for what a result has lost, and whether that is most of it."""
    spend(len(before))
    old, new = parse_message(before).text, parse_message(after).text
    start = _kept(old, new)
    end = _kept(old[start:][::-1], new[start:][::-1])
    added = new[start : len(new) - end]
    words = _WORDS.findall(added)
    if len(added) > _MAX_PLACEHOLDER_CHARS:
        return None
    # With no words, it is an edit unless it is blank or was cut short.
    if not words and (end or len(new) >= len(old) or added.strip(" \n.…[]")):
        return None
    return _hash(words), 2 * len(new) <= len(old)


def _kept(old: str, new: str) -> int:
    chars = shared_chars(old, new)
    return chars if chars >= _MIN_KEPT_CHARS else 0


def _hash(words: Sequence[str]) -> int:
    return xxh32_intdigest(" ".join(words).encode())


_BLANK = _hash([])

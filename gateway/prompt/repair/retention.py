"""Keep what a client has dropped from the start of its history, or blanked, until the prompt catches up."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Raw
from xxhash import xxh32_intdigest

from gateway.conversation.outline import latest_reply
from gateway.prompt.effort import spend
from gateway.prompt.repair.lessons import HINT, PROOF, Vote
from gateway.prompt.repair.splice import shared_chars
from gateway.protocol.message import Message, parse_message

# The prompt catches up when it would be more than this many times the client's.
_MAX_GROWTH = 2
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
    # Hashes of what this client has written over a result, or in place of its oldest messages.
    placeholders: frozenset[int] = frozenset()
    has_dropped: bool = False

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


class _Alignment(NamedTuple):
    """How a history follows the one before it, if that has lost only its oldest messages."""

    # Where the new messages start.
    new: int
    # The results that differ, by their positions before and now.
    rewritten: Sequence[tuple[int, int]] = ()
    # Messages that have appeared ahead of the window, such as a notice of what is gone.
    inserted: Sequence[int] = ()
    has_dropped: bool = False


def retain(
    previous: Retention | None, client: History, head_tokens: int, max_tokens: float, known: Collection[int]
) -> tuple[Retention, list[Vote]]:
    """`known` are the placeholders that the tenant's other conversations have shown."""
    if previous is None:
        return Retention(client, client), []
    whole = previous._replace(client=client, sent=client)
    if (aligned := _align(previous.client.messages, client.messages)) is None:
        return whole, []
    found = [_placeholder(previous.client.raw[old], client.raw[new]) for old, new in aligned.rewritten]
    notices = [_notice(client.raw[index]) for index in aligned.inserted]
    # One result that is rewritten may be a correction. The same words over a second one are not.
    counts = Counter(key for key, removes_most in filter(None, found) if removes_most)
    proven = {key for key, count in counts.items() if count + (key in previous.placeholders) > 1}
    # A notice comes with the first drop, and unlike a summary it is the same in other conversations.
    hinted = [] if previous.has_dropped else [key for key in notices if key]
    votes = [
        *(Vote("placeholder", key, PROOF) for key in proven),
        *(Vote("placeholder", k, HINT) for k in hinted),
    ]
    votes = [vote for vote in votes if vote.anchor not in known]
    whole = whole._replace(has_dropped=previous.has_dropped or aligned.has_dropped)
    if len(whole.placeholders) < _MAX_PLACEHOLDERS:
        whole = whole._replace(placeholders=whole.placeholders.union(counts, hinted))
    keys = {*notices, *(each and each[0] for each in found)}
    if not keys <= {_BLANK, *known, *previous.placeholders, *proven}:
        return whole, votes
    if not (keys or aligned.has_dropped) and previous.sent is previous.client:
        return whole, votes
    messages = [*previous.sent.messages, *client.messages[aligned.new :]]
    tokens, client_tokens = (
        head_tokens + sum([m.tokens for m in each]) for each in (messages, client.messages)
    )
    if tokens > min(max_tokens, _MAX_GROWTH * client_tokens):
        return whole, votes
    # A Raw is a view that would keep its whole request alive.
    raw = [each.copy() for each in (*previous.sent.raw, *client.raw[aligned.new :])]
    return whole._replace(sent=History(raw, messages)), votes


def _align(before: Sequence[Message], after: Sequence[Message]) -> _Alignment | None:
    spellings, earlier = [m.spelling for m in after], [m.spelling for m in before]
    if spellings == earlier:
        return _Alignment(len(after))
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
    # A client may keep the task, or the running turn's question, ahead of its window.
    pinned, gone = after[: new - kept], set(earlier[: len(before) - kept])
    if not kept or any(message.role in ("assistant", "tool") for message in pinned):
        return None
    inserted = [index for index, message in enumerate(pinned) if message.spelling not in gone]
    has_dropped = len(pinned) - len(inserted) < len(before) - kept
    # What goes from beside a first question was attached to it, and a question that is replaced was edited.
    if (has_dropped and latest_reply(before) < 0) or (
        inserted and latest_reply(before[: len(before) - kept]) < 0
    ):
        return None
    return _Alignment(new, rewritten, inserted, has_dropped)


def _notice(message: Raw) -> int | None:
    text = parse_message(message).text
    words = _WORDS.findall(text) if len(text) <= _MAX_PLACEHOLDER_CHARS else []
    return _hash(words) if words else None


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

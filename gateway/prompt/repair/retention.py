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
from gateway.prompt.repair.signature import Signature, signatures_of
from gateway.prompt.repair.splice import shared_chars
from gateway.protocol.message import Message, parse_message

# The prompt catches up when it would be more than this many times the client's.
_MAX_GROWTH = 2
_MAX_PLACEHOLDER_CHARS, _MIN_KEPT_CHARS, _MAX_PLACEHOLDERS = 300, 16, 64
_WORDS = re.compile(r"\b[^\W\d]+\b")


class HistoryText(NamedTuple):
    raw: Sequence[Raw]
    messages: Sequence[Message]


class Retention(NamedTuple):
    """It holds text, so it is kept in memory only."""

    # A call's history as the client had it, and as it was sent.
    client: HistoryText
    sent: HistoryText
    # Hashes of what this client has written over a result.
    placeholders: frozenset[int] = frozenset()
    has_dropped: bool = False
    session: str | None = None
    # The next call must repeat one of these.
    signatures: Sequence[Signature] = ()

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

    # Where the new messages start, and how many before them are the earlier history's last.
    new: int
    kept: int
    # The results that differ, by their positions before and now, latest first.
    rewritten: Sequence[tuple[int, int]] = ()
    # Messages that have appeared ahead of the window, such as a notice of what is gone.
    inserted: Sequence[int] = ()
    has_dropped: bool = False


def retain(
    previous: Retention | None,
    client: HistoryText,
    session: str | None,
    head_tokens: int,
    max_tokens: float,
    known: Collection[int],
) -> tuple[Retention, list[Vote]]:
    """`known` are the placeholders that the tenant's other conversations have shown."""
    retention, votes = Retention(client, client, session=session), list[Vote]()
    if previous and previous.session == session:
        retention, votes = _continued(previous, client, head_tokens, max_tokens, known)
    return retention._replace(
        signatures=signatures_of(session, client.messages, retention.sent.messages)
    ), votes


def _continued(
    previous: Retention, client: HistoryText, head_tokens: int, max_tokens: float, known: Collection[int]
) -> tuple[Retention, list[Vote]]:
    whole = previous._replace(client=client, sent=client)
    if (aligned := _align(previous.client.messages, client.messages)) is None:
        return whole, []
    unchanged = aligned.new - 1 - aligned.rewritten[0][1] if aligned.rewritten else aligned.kept
    if not any(
        each.messages <= (unchanged if each.has_results else aligned.kept) for each in previous.signatures
    ):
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
        whole = whole._replace(placeholders=whole.placeholders.union(counts))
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
    return whole._replace(sent=HistoryText(raw, messages)), votes


def _align(before: Sequence[Message], after: Sequence[Message]) -> _Alignment | None:
    spellings, earlier = ([(m.spelling, m.call_ids) for m in each] for each in (after, before))
    if spellings == earlier:
        return _Alignment(len(after), len(after))
    new = latest_reply(after)
    # A branch holds no new reply.
    if new < 0 or spellings[: new + 1] == earlier[: new + 1]:
        return None
    rewritten, kept = [], 0
    for old_index, index in zip(reversed(range(len(before))), reversed(range(new)), strict=False):
        old, message = before[old_index], after[index]
        if old.spelling != message.spelling or old.call_ids != message.call_ids:
            if not (old.role == message.role == "tool" and old.answers == message.answers):
                break
            rewritten.append((old_index, index))
        kept += 1
    # A client may keep the task, or the running turn's question, ahead of its window.
    pinned, front = after[: new - kept], before[: len(before) - kept]
    if not kept or any(message.role in ("assistant", "tool") for message in pinned):
        return None
    had, has = ({message.spelling for message in each} for each in (front, pinned))
    inserted = [index for index, message in enumerate(pinned) if message.spelling not in had]
    dropped = {message.role for message in front if message.spelling not in has}
    # Unless a round or the very first question has gone, the client has taken out or replaced one message.
    is_first_question = dropped == {"user"} and not pinned and latest_reply(before) >= 0
    if (dropped or inserted) and dropped.isdisjoint({"assistant", "tool"}) and not is_first_question:
        return None
    return _Alignment(new, kept, rewritten, inserted, bool(dropped))


def _notice(message: Raw) -> int | None:
    """Its numbers count, since the model will not read it."""
    text = parse_message(message).text
    return _hash(["notice", text]) if len(text) <= _MAX_PLACEHOLDER_CHARS else None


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

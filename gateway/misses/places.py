"""Name the place of a change as the client would: which message or tool, and which character."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.conversation.order import decode_verbatim
from gateway.misses.changes import Change
from gateway.protocol.message import parse_message


class Texts(NamedTuple):
    """A request's own bytes. They are kept in memory only, and only until its conversation's next call."""

    # The leading system messages as the client wrote them, and as they were sent.
    written_head: Sequence[Raw]
    head: Sequence[Raw]
    tools: Raw | None
    history: Sequence[Raw]


class Place(NamedTuple):
    name: str | None = None
    # Counted from 0: in a message's text, or in the compact JSON of a tool or a message's calls.
    character: int | None = None


def place_of(change: Change, before: Texts | None, after: Texts) -> Place:
    index = change.item
    if index is None:
        return Place(change.part)
    if change.part == "tools":
        return Place(f"tools[{index}]", before and _difference(_tool(before, index), _tool(after, index)))
    if change.part == "head":
        return _in_head(index, before, after)
    name = f"messages[{len(after.written_head) + index}]"
    if before is None or change.cause != "history_edited" or index >= len(before.history):
        return Place(name)
    old, new = parse_message(before.history[index]), parse_message(after.history[index])
    for suffix, old_text, new_text in (
        ("", old.text, new.text),
        (".reasoning", old.thought, new.thought),
        (".tool_calls", *(_compact([call.function for call in wire.calls]) for wire in (old, new))),
    ):
        if old_text != new_text:
            return Place(name + suffix, _difference(old_text, new_text))
    return Place(name)


def _in_head(index: int, before: Texts | None, after: Texts) -> Place:
    # A message that held only a billing header was not sent.
    written_index = index + len(after.written_head) - len(after.head)
    name = f"messages[{written_index}]"
    if before is None or index >= min(len(before.head), len(after.head)):
        return Place(name)
    sent, written = (
        parse_message(after.head[index]).text,
        parse_message(after.written_head[written_index]).text,
    )
    character = _difference(parse_message(before.head[index]).text, sent)
    return Place(name, None if character is None else _in_written(character, sent, written))


def _in_written(character: int, sent: str, written: str) -> int | None:
    """A position in the text that was sent, as one in the client's, which has values for its pointers."""
    if sent[:character] == written[:character]:
        return character
    if written.endswith(sent[character:]):
        return len(written) - len(sent) + character
    # Between two pointers it is found by the text on either side, where that stands only once.
    for length in (64, 16, 4):
        for start, end in ((max(0, character - length), character), (character, character + length)):
            if written.count(sent[start:end]) == 1:
                return written.index(sent[start:end]) + character - start
    return None


def _tool(texts: Texts, index: int) -> str:
    tools = decode_verbatim(texts.tools) if texts.tools else []
    return _compact(tools[index]) if index < len(tools) else ""


def _compact(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _difference(old: str, new: str) -> int | None:
    if old == new:
        return None
    ends = range(1, min(len(old), len(new)) + 1)
    return bisect_left(ends, True, key=lambda end: old[:end] != new[:end])

"""Name the place of a change in the chat request: which message or tool, and which character."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw

from gateway.misses.changes import Change
from gateway.prompt.repair.retention import Retention
from gateway.prompt.repair.splice import shared_chars, shared_end_chars
from gateway.protocol.jsontext import decode_verbatim
from gateway.protocol.message import parse_message
from gateway.protocol.places import Place, compact


class Texts(NamedTuple):
    """A request's own bytes. They are kept in memory only, and only until its conversation's next call."""

    # The leading system messages as the client wrote them, and as they were sent.
    written_head: Sequence[Raw]
    head: Sequence[Raw]
    tools: Raw | None
    history: Sequence[Raw]
    # Before their order was repaired.
    written_tools: Raw | None = None
    # What the next call may retain, and the history as it was sent if this one did.
    retention: Retention | None = None
    retained_history: Sequence[Raw] | None = None


def place_of(change: Change, before: Texts | None, after: Texts) -> Place:
    index = change.item
    if index is None:
        return Place(change.part)
    if change.part == "tools":
        return _in_tools(index, before, after)
    if change.part == "head":
        return _in_head(index, before, after)
    # A prompt with retained messages has other positions than the request.
    if (index := index + len(after.history) - len(after.retained_history or after.history)) < 0:
        return Place()
    name = f"messages[{len(after.written_head) + index}]"
    if change.cause == "reasoning_dropped":
        return Place(f"{name}.reasoning")
    earlier = before.history if before and not before.retained_history else ()
    if change.cause != "history_edited" or index >= min(len(earlier), len(after.history)):
        return Place(name)
    old, new = parse_message(earlier[index]), parse_message(after.history[index])
    for suffix, old_text, new_text in (
        ("", old.text, new.text),
        (".reasoning", old.thought, new.thought),
        (".tool_calls", *(compact([call.function for call in wire.calls]) for wire in (old, new))),
    ):
        if old_text != new_text:
            return Place(name + suffix, _difference(old_text, new_text))
    return Place(name)


def _written_index(index: int, texts: Texts) -> int:
    """A message that held only a billing header or a block was not sent."""
    unsent = len(texts.written_head) - len(texts.head)
    if not unsent or index >= len(texts.head):
        return index + unsent
    sent = _text(texts.head[index])

    def likeness(position: int) -> int:
        written = _text(texts.written_head[position])
        return shared_chars(sent, written) + shared_end_chars(sent, written)

    return max(reversed(range(index, index + unsent + 1)), key=likeness)


def _in_head(index: int, before: Texts | None, after: Texts) -> Place:
    if before:
        # A fixed value's change shows at the head's end, and not in the message that holds it.
        pairs = zip(before.head[:index], after.head, strict=False)
        index = next((n for n, (old, new) in enumerate(pairs) if _text(old) != _text(new)), index)
    written_index = _written_index(index, after)
    name = f"messages[{written_index}]"
    if before is None or index >= min(len(before.head), len(after.head)):
        return Place(name)
    sent, written = _text(after.head[index]), _text(after.written_head[written_index])
    character = _difference(_text(before.head[index]), sent)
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


def _in_tools(index: int, before: Texts | None, after: Texts) -> Place:
    sent = decode_verbatim(after.tools) if after.tools else []
    character = before and _difference(_tool(before.tools, index), _tool(after.tools, index))
    if index >= len(sent) or after.written_tools in (None, after.tools):
        return Place(f"tools[{index}]", character)
    # They were sent in another conversation's order, and perhaps their keys too.
    written = decode_verbatim(after.written_tools)
    names = [tool["function"]["name"] for tool in written]
    position = names.index(sent[index]["function"]["name"])
    is_same = character is not None and compact(written[position]).startswith(
        compact(sent[index])[:character]
    )
    return Place(f"tools[{position}]", character if is_same else None)


def _tool(tools: Raw | None, index: int) -> str:
    decoded = decode_verbatim(tools) if tools else []
    return compact(decoded[index]) if index < len(decoded) else ""


def _text(message: Raw) -> str:
    return parse_message(message).text


def _difference(old: str, new: str) -> int | None:
    return None if old == new else shared_chars(old, new)

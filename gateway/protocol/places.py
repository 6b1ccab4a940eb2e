"""Where each piece of a translated request stood in the client's, to tell a place in its terms."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from gateway.protocol.jsontext import decode_verbatim
from gateway.protocol.message import Part
from gateway.protocol.unreadable import Medium

_IN_CHAT = re.compile(r"(messages|tools)\[(\d+)\](?:\.(reasoning|tool_calls))?")
_ESCAPE = re.compile(r"\\u.{4}|\\[^u]|(\\.*)")
_STRING_OR_SPACE = re.compile(r'("(?:\\.|[^"\\])*"?)|\s+')
_NEEDLESS_ESCAPE = re.compile(r"(\\\\)|\\/|(?:\\u[dD][89abAB]..)?\\u(?!00[01])....")


class Place(NamedTuple):
    name: str | None = None
    # Counted from 0: in a message's text, or in the compact JSON of a tool or a message's calls.
    character: int | None = None

    def in_chat(self) -> tuple[str, int, str] | None:
        """Of `messages[3].reasoning` or `tools[1]`: the list, the index and the field. Else None."""
        match = _IN_CHAT.fullmatch(self.name or "")
        return (match[1], int(match[2]), match[3] or "content") if match else None


class Piece(NamedTuple):
    """A content part, and the place in the client's request that it stands for."""

    part: Part
    place: str
    # False for words of the gateway's, such as a label.
    is_verbatim: bool = True
    # What it is a notice of, since the model cannot read that.
    unreadable: Medium | Literal["item"] | None = None


class CallPiece(NamedTuple):
    function: dict[str, str]
    place: str
    # From a start of the arguments to the length of the client's text for it.
    measure: Callable[[str], int | None]


class Origin(NamedTuple):
    """What one chat message was made of."""

    place: str
    content: Sequence[Piece]
    reasoning: Sequence[Piece] = ()
    calls: Sequence[CallPiece] = ()
    # What stands between two pieces' texts.
    gap: str = "\n"

    def locate(self, field: str, character: int | None) -> Place:
        if field == "tool_calls":
            return _in_calls(self.calls, character) if self.calls else Place(self.place)
        pieces = self.reasoning if field == "reasoning" else self.content
        texts = [piece for piece in pieces if piece.part.get("text") is not None]
        if character is None or not texts:
            return Place(texts[0].place if texts and field == "reasoning" else self.place)
        for piece in texts:
            # A piece that was shortened differs at its end, where the gap now stands.
            length = len(piece.part["text"])
            if character < length + len(self.gap) or piece is texts[-1]:
                break
            character -= length + len(self.gap)
        return Place(piece.place, character if piece.is_verbatim and character <= length else None)


def in_tool(character: int, definition: dict[str, Any], written: Raw) -> int | None:
    """A position in a chat tool's compact JSON, as one in that of the tool as the client wrote it."""
    function, fields = decode_verbatim(compact(definition["function"])), decode_verbatim(written)
    character -= _value_start(definition, "function")
    for name, value in function.items():
        offset, sent = character - _value_start(function, name), compact(value)
        own_name = "input_schema" if name == "parameters" and "input_schema" in fields else name
        if 0 <= offset < len(sent) and own_name in fields:
            # The gateway may have written more before a description or after it.
            own = compact(fields[own_name])
            inner = own[1:-1] if isinstance(value, str) else own
            offset += own.find(inner) - sent.find(inner)
            if inner in sent and 0 <= offset < len(own):
                return _value_start(fields, own_name) + offset
    return None


def compact(value: object) -> str:
    return msgspec.json.encode(value).decode()


def compact_length(json_start: str) -> int:
    """Of the start of some JSON, without its spaces and the escapes that it can do without."""
    unspaced = _STRING_OR_SPACE.sub(r"\1", json_start)
    return len(_NEEDLESS_ESCAPE.sub(lambda escape: escape[1] or "x", unspaced))


def unescaped_length(string_start: str) -> int:
    """Of the start of a JSON string, after its quote. An escape that is cut short does not count."""
    return len(_ESCAPE.sub(lambda escape: "" if escape[1] else "x", string_start))


def _value_start(fields: dict[str, Any], name: str) -> int:
    """In the object's compact JSON."""
    earlier = dict(takewhile(lambda field: field[0] != name, fields.items()))
    return len(compact(earlier | {name: 0})) - len("0}")


def _in_calls(calls: Sequence[CallPiece], character: int | None) -> Place:
    """`character` is in the compact JSON of the list of their functions."""
    if character is None:
        return Place(calls[0].place)
    for call in calls:
        character -= 1
        if character < len(text := compact(call.function)):
            start = _value_start(call.function, "arguments") + 1
            if character < start:
                return Place(call.place)
            arguments = call.function["arguments"][: unescaped_length(text[start:character])]
            return Place(call.place, call.measure(arguments))
        character -= len(text)
    return Place(calls[-1].place)

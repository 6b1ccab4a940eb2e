"""A Responses request's items, as chat messages."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.chat import SIGNED, HistoryWriter, image_part, label, text_part, text_piece
from gateway.protocol.errors import invalid
from gateway.protocol.message import Part
from gateway.protocol.places import Piece, unescaped_length
from gateway.protocol.reading import read, unknown_kind, unsupported
from gateway.protocol.responses.tools import INPUT, flat_name

_Content = str | list[Raw]
# The place of every item that the client did not send in this request.
EARLIER = "previous_response_id"


class Heading(Struct):
    """What tells one kind of item from another."""

    type: str | None = None
    role: str | None = None
    id: str | None = None

    @property
    def kind(self) -> str | None:
        return self.type or ("message" if self.role else "item_reference" if self.id else None)


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Part(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None
    detail: str | None = None


class _Text(Struct):
    text: str


class _Reasoning(Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(Struct):
    call_id: str
    output: _Content


class UnresolvedReference(Exception):
    """An item stands for a stored one, which must take its place first."""


def write_items(history: HistoryWriter, items: Sequence[Raw], start: int) -> None:
    """`start` is the first one's place in `input`. Those before 0 come from `previous_response_id`."""
    previous = None
    for index, raw in enumerate(items, start):
        param = f"input[{index}]" if index >= 0 else EARLIER
        history.entry, history.place, kind = index - start, param, read(raw, Heading, param).kind
        if kind == "message":
            # A reply's reasoning, text and calls are one message, but two texts in a row are two.
            if previous == kind:
                history.end_reply()
            _add_message(history, read(raw, _Message, param), param)
        elif kind == "reasoning":
            _add_reasoning(history, read(raw, _Reasoning, param), param)
        elif kind == "function_call":
            call = read(raw, _Call, param)
            history.call(call.call_id, flat_name(call.name, call.namespace), call.arguments, param)
        elif kind == "custom_tool_call":
            custom = read(raw, _CustomCall, param)
            arguments = msgspec.json.encode({INPUT: custom.input}).decode()
            history.call(
                custom.call_id, flat_name(custom.name, custom.namespace), arguments, param, _input_length
            )
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = read(raw, _Output, param)
            history.result(result.call_id, _pieces(result.output, param, "output"), param)
        elif kind == "item_reference":
            raise UnresolvedReference
        else:
            raise unknown_kind(param, "items", kind)
        previous = kind


def _add_message(history: HistoryWriter, message: _Message, param: str) -> None:
    pieces = _pieces(message.content, param, "content")
    if message.role != "assistant":
        return history.say(message.role, pieces)
    if any(piece.part["type"] != "text" for piece in pieces):
        raise unsupported(f"{param}.content", "images from the assistant")
    return history.reply(pieces)


def _add_reasoning(history: HistoryWriter, reasoning: _Reasoning, param: str) -> None:
    signature, pieces = reasoning.encrypted_content or "", []
    for index, part in enumerate(reasoning.content or reasoning.summary or ()):
        place = f"{param}.{'content' if reasoning.content else 'summary'}[{index}]"
        pieces += [text_piece(part.text, place), label("\n\n", place)]
    history.think(pieces[:-1], signature)
    if signature and not signature.startswith(SIGNED):
        history.ignored.add("input.encrypted_content")


def _input_length(arguments_start: str) -> int:
    return unescaped_length(arguments_start.removeprefix(f'{{"{INPUT}":"'))


def _pieces(content: _Content, param: str, field: str) -> list[Piece]:
    if isinstance(content, str):
        return [text_piece(content, param)]
    places = (f"{param}.{field}[{index}]" for index in range(len(content)))
    return [Piece(_part(raw, place), place) for raw, place in zip(content, places, strict=True)]


def _part(raw: Raw, param: str) -> Part:
    part = read(raw, _Part, param)
    if part.type in ("input_text", "output_text", "text", "refusal"):
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise invalid(param, f"`{param}` has no text.")
        return text_part(text)
    if part.type != "input_image":
        advice = "Send the file's text." if part.type == "input_file" else ""
        raise unknown_kind(param, "content", part.type, advice)
    if part.image_url:
        return image_part(part.image_url, part.detail)
    if part.file_id:
        raise unsupported(f"{param}.file_id", "uploaded files", "Send the image itself, as a data URL.")
    raise invalid(param, f"`{param}` needs an `image_url`.")

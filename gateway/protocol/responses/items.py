"""A Responses request's items, as chat messages."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.chat import SIGNED, HistoryWriter, image_part, text_part
from gateway.protocol.errors import invalid
from gateway.protocol.message import Part
from gateway.protocol.reading import read, unknown_kind, unsupported
from gateway.protocol.responses.tools import INPUT, flat_name

_Content = str | list[Raw]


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
        param = f"input[{index}]" if index >= 0 else "previous_response_id"
        history.entry, kind = index - start, read(raw, Heading, param).kind
        if kind == "message":
            # A reply's reasoning, text and calls are one message, but two texts in a row are two.
            if previous == kind:
                history.end_reply()
            _add_message(history, read(raw, _Message, param), f"{param}.content")
        elif kind == "reasoning":
            _add_reasoning(history, read(raw, _Reasoning, param))
        elif kind == "function_call":
            call = read(raw, _Call, param)
            history.call(call.call_id, flat_name(call.name, call.namespace), call.arguments)
        elif kind == "custom_tool_call":
            custom = read(raw, _CustomCall, param)
            arguments = msgspec.json.encode({INPUT: custom.input}).decode()
            history.call(custom.call_id, flat_name(custom.name, custom.namespace), arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = read(raw, _Output, param)
            history.result(result.call_id, _parts(result.output, f"{param}.output"))
        elif kind == "item_reference":
            raise UnresolvedReference
        else:
            raise unknown_kind(param, "items", kind)
        previous = kind


def _add_message(history: HistoryWriter, message: _Message, param: str) -> None:
    parts = _parts(message.content, param)
    if message.role != "assistant":
        return history.say(message.role, parts)
    if any(part["type"] != "text" for part in parts):
        raise unsupported(param, "images from the assistant")
    return history.reply("".join(part["text"] for part in parts))


def _add_reasoning(history: HistoryWriter, reasoning: _Reasoning) -> None:
    signature = reasoning.encrypted_content or ""
    history.think("\n\n".join(part.text for part in reasoning.content or reasoning.summary or ()), signature)
    if signature and not signature.startswith(SIGNED):
        history.ignored.add("input.encrypted_content")


def _parts(content: _Content, param: str) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(raw, f"{param}[{index}]") for index, raw in enumerate(content)]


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

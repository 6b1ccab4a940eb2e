"""A Responses request's items, as chat messages."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.chat import (
    SIGNED,
    HistoryWriter,
    Setting,
    hosted_item_piece,
    image_part,
    label,
    notice_piece,
    pdf_part,
    text_piece,
)
from gateway.protocol.errors import invalid
from gateway.protocol.places import Piece, compact_length, unescaped_length
from gateway.protocol.reading import read, unknown_kind, unsupported
from gateway.protocol.responses.tools import INPUT, SEARCH, ToolUpdate, flat_name, read_tools, read_update
from gateway.protocol.tools import Tool, ToolChange
from gateway.protocol.unreadable import PDF_URL

_Content = str | list[Raw]
# The place of every item that the client did not send in this request.
EARLIER = "previous_response_id"
# What OpenAI's own servers write into an answer.
_HOSTED_ITEM = re.compile(
    r"(?:web_search|file_search|code_interpreter|image_generation|clock|multi_agent|video_read|video_metadata)"
    r"_call(?:_output)?|mcp_(?:call|list_tools|approval_request|approval_response)|program(?:_output)?"
)
# Its ciphertext. Codex puts a sub-agent's task in the same field as the model wrote it, which here is plain.
_CIPHERTEXT = re.compile(r"gAAAA[\w=-]+", re.ASCII)
_NO_TOOLS_FOUND = "No tools were found."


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
    file_data: str | None = None
    filename: str | None = None
    encrypted_content: str | None = None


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
    output: _Content
    call_id: str | None = None
    name: str | None = None


class _SearchCall(Struct):
    arguments: Raw
    call_id: str | None = None


class _Tools(Struct):
    tools: list[Raw]
    call_id: str | None = None


class _Update(Struct):
    tools: ToolUpdate | None = None
    reasoning: dict[str, Raw] | None = None
    text: dict[str, Raw] | None = None


class _AgentMessage(Struct):
    author: str
    recipient: str
    content: _Content


class _Time(Struct):
    current_time: str


class UnresolvedReference(Exception):
    """An item stands for a stored one, which must take its place first."""


def write_items(history: HistoryWriter, items: Sequence[Raw], start: int) -> None:
    """`start` is the first one's place in `input`. Those before 0 come from `previous_response_id`."""
    previous = None
    for index, raw in enumerate(items, start):
        param = f"input[{index}]" if index >= 0 else EARLIER
        history.entry, history.place, kind = index - start, param, read(raw, Heading, param).kind
        history.attached_at = None
        if kind == "item_reference":
            raise UnresolvedReference
        # A reply's reasoning, text and calls are one message, but two texts in a row are two.
        if previous == kind == "message":
            history.end_reply()
        if write := _WRITERS.get(kind or ""):
            write(history, raw, param)
        elif kind and _HOSTED_ITEM.fullmatch(kind):
            history.reply([hosted_item_piece(kind, param)])
        else:
            raise unknown_kind(param, "items", kind)
        previous = kind


def _add_message(history: HistoryWriter, raw: Raw, param: str) -> None:
    message = read(raw, _Message, param)
    pieces = _pieces(message.content, param, "content")
    if message.role == "user" and param != EARLIER:
        history.attached_at = param
    if message.role != "assistant":
        return history.say(message.role, pieces)
    if any(piece.part["type"] != "text" for piece in pieces):
        raise unsupported(f"{param}.content", "images from the assistant")
    return history.reply(pieces)


def _add_reasoning(history: HistoryWriter, raw: Raw, param: str) -> None:
    reasoning = read(raw, _Reasoning, param)
    signature, pieces = reasoning.encrypted_content or "", []
    for index, part in enumerate(reasoning.content or reasoning.summary or ()):
        place = f"{param}.{'content' if reasoning.content else 'summary'}[{index}]"
        pieces += [text_piece(part.text, place), label("\n\n", place)]
    history.think(pieces[:-1], signature)
    if signature and not signature.startswith(SIGNED):
        history.ignored.add("input.encrypted_content")


def _add_call(history: HistoryWriter, raw: Raw, param: str) -> None:
    call = read(raw, _Call, param)
    history.call(call.call_id, flat_name(call.name, call.namespace), call.arguments, param)


def _add_custom_call(history: HistoryWriter, raw: Raw, param: str) -> None:
    call = read(raw, _CustomCall, param)
    arguments = msgspec.json.encode({INPUT: call.input}).decode()
    history.call(call.call_id, flat_name(call.name, call.namespace), arguments, param, _input_length)


def _add_output(history: HistoryWriter, raw: Raw, param: str) -> None:
    output = read(raw, _Output, param)
    pieces = _pieces(output.output, param, "output")
    if output.call_id is not None:
        history.result(output.call_id, pieces, param)
    elif output.name:
        # No call asked for it, and templates take no tool message without one.
        history.say("user", [label(f"Output of the tool `{output.name}`:", param), *pieces])
    else:
        raise invalid(param, f"`{param}` needs a `call_id`.")


def _add_search(history: HistoryWriter, raw: Raw, param: str) -> None:
    call = read(raw, _SearchCall, param)
    # One that OpenAI ran itself has no id.
    history.call(call.call_id or SEARCH, SEARCH, bytes(call.arguments).decode(), param, compact_length)


def _add_found_tools(history: HistoryWriter, raw: Raw, param: str) -> None:
    found = read(raw, _Tools, param)
    pieces = history.change_tools(
        ToolChange(read_tools(found.tools, f"{param}.tools")), param, is_result=True
    )
    history.result(found.call_id or SEARCH, pieces or [label(_NO_TOOLS_FOUND, param)], param)


def _add_tools(history: HistoryWriter, raw: Raw, param: str) -> None:
    tools = read_tools(read(raw, _Tools, param).tools, f"{param}.tools")
    if any(isinstance(tool, Tool) and tool.is_deferred for tool in tools):
        history.ignored.add("input.defer_loading")
    _change_tools(history, ToolChange(tools), param)


def _add_update(history: HistoryWriter, raw: Raw, param: str) -> None:
    update = read(raw, _Update, param)
    if update.tools:
        _change_tools(history, read_update(update.tools, f"{param}.tools"), param)
    for name, fields in (("reasoning", update.reasoning), ("text", update.text)):
        history.changes += [Setting(f"{name}.{field}", value) for field, value in (fields or {}).items()]


def _change_tools(history: HistoryWriter, change: ToolChange, param: str) -> None:
    if pieces := history.change_tools(change, param):
        history.say("system", pieces)


def _add_agent_message(history: HistoryWriter, raw: Raw, param: str) -> None:
    message = read(raw, _AgentMessage, param)
    heading = label(f"Message from the agent `{message.author}` to `{message.recipient}`:", param)
    history.say("user", [heading, *_pieces(message.content, param, "content")])


def _add_time(history: HistoryWriter, raw: Raw, param: str) -> None:
    history.say("system", [label(f"The current time is {read(raw, _Time, param).current_time}.", param)])


def _add_compaction(history: HistoryWriter, _: Raw, param: str) -> None:
    history.say("user", [hosted_item_piece("compaction", param)])


def _input_length(arguments_start: str) -> int:
    return unescaped_length(arguments_start.removeprefix(f'{{"{INPUT}":"'))


def _pieces(content: _Content, param: str, field: str) -> list[Piece]:
    if isinstance(content, str):
        return [text_piece(content, param)]
    return [_piece(raw, f"{param}.{field}[{index}]") for index, raw in enumerate(content)]


def _piece(raw: Raw, place: str) -> Piece:
    part = read(raw, _Part, place)
    if part.type in ("input_text", "output_text", "text", "refusal", "encrypted_content"):
        own = {"refusal": part.refusal, "encrypted_content": part.encrypted_content}
        if (text := own.get(part.type, part.text)) is None:
            raise invalid(place, f"`{place}` has no text.")
        is_encrypted = part.type == "encrypted_content" and _CIPHERTEXT.fullmatch(text)
        return hosted_item_piece(part.type, place) if is_encrypted else text_piece(text, place)
    if part.type == "input_image":
        if not (part.image_url or part.file_id):
            raise invalid(place, f"`{place}` needs an `image_url`.")
        if part.image_url:
            return Piece(image_part(part.image_url, part.detail), place)
        return notice_piece("upload", place)
    if part.type == "input_file":
        if part.file_data and part.file_data.startswith(PDF_URL):
            return Piece(pdf_part(part.file_data, part.filename), place)
        return notice_piece("file" if part.file_data else "upload", place, part.filename)
    if part.type in ("input_audio", "input_video"):
        return notice_piece("audio" if part.type == "input_audio" else "video", place)
    raise unknown_kind(place, "content", part.type)


_WRITERS = {
    "message": _add_message,
    "reasoning": _add_reasoning,
    "function_call": _add_call,
    "custom_tool_call": _add_custom_call,
    "function_call_output": _add_output,
    "custom_tool_call_output": _add_output,
    "tool_search_call": _add_search,
    "tool_search_output": _add_found_tools,
    "additional_tools": _add_tools,
    "configuration_update": _add_update,
    "agent_message": _add_agent_message,
    "current_time_reminder": _add_time,
    "compaction": _add_compaction,
}

"""Write a chat request. Every dialect writes it here, so that one conversation gives one prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from gateway.protocol.errors import ApiError
from gateway.protocol.message import Content, Part
from gateway.protocol.places import CallPiece, Origin, Piece
from gateway.protocol.request import SplitBody
from gateway.protocol.tools import Tool, ToolChange
from gateway.protocol.unreadable import (
    FILES,
    UNNAMED_PDF,
    Medium,
    hosted_item_notice,
    medium_of,
    name_of,
    notice,
    refusal,
)

Json = dict[str, Any]
# How a signature starts that the gateway made for a hosted model's reasoning. No other is of use.
SIGNED = "wl1."
_ONLY_IMAGES = "The result is in the images that follow."
_ONLY_FILES = "The result is in the attachments that follow."


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def text_piece(text: str, place: str) -> Piece:
    return Piece(text_part(text), place)


def label(text: str, place: str) -> Piece:
    """Words of the gateway's about what stood at this place."""
    return Piece(text_part(text), place, is_verbatim=False)


def notice_piece(medium: Medium, place: str, name: str | None = None) -> Piece:
    return Piece(text_part(notice(medium, name)), place, False, medium)


def hosted_item_piece(kind: str, place: str) -> Piece:
    """For what a provider wrote into a history that began there, such as a web search."""
    return Piece(text_part(hosted_item_notice(kind)), place, False, "item")


def pdf_part(url: str, name: str | None) -> Part:
    return {"type": "file", "file": {"filename": name or UNNAMED_PDF, "file_data": url}}


def image_part(url: str, detail: str | None = None) -> Part:
    # Chat has no other level of detail.
    image = {"url": url, "detail": detail} if detail in ("low", "high") else {"url": url}
    return {"type": "image_url", "image_url": image}


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": present(function)}


def for_template(tool: Json) -> Json:
    """A chat tool as vLLM hands it to a template."""
    function = tool["function"]
    always = {name: function.get(name) for name in ("name", "description", "parameters")}
    return {"type": "function", "function": always | present({"strict": function.get("strict")})}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(name: str, schema: Raw, strict: bool | None, description: str | None = None) -> Json:
    inner = {"name": name, "description": description, "schema": schema, "strict": strict}
    return {"type": "json_schema", "json_schema": present(inner)}


def present(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def chat_body(fields: Mapping[str, Any], messages: Sequence[Raw], stream: bool) -> SplitBody:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    whole = present(fields) | {"messages": messages} | streaming
    return SplitBody({name: Raw(msgspec.json.encode(value)) for name, value in whole.items()}, messages)


class ModelSupport(NamedTuple):
    """What of a model decides how a history is written for it."""

    unreadable: frozenset[Medium] = FILES
    takes_later_tools: bool = False


class Setting(NamedTuple):
    """A field of the request, as an entry of its history sets it anew."""

    name: str
    value: Raw


@dataclass(slots=True)
class _Reply:
    """The pieces of an assistant message that is still being added to."""

    place: str
    content: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    signature: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)

    def message(self) -> Json:
        pairs = zip(self.call_ids, self.calls, strict=True)
        calls = [{"id": call_id, "type": "function", "function": call.function} for call_id, call in pairs]
        more = {
            "reasoning": _text(self.reasoning, ""),
            "reasoning_signature": self.signature,
            "tool_calls": calls,
        }
        given = {name: value for name, value in more.items() if value}
        return {"role": "assistant", "content": _text(self.content, ""), **given}


class HistoryWriter:
    """Chat messages, from the pieces into which a dialect splits them."""

    def __init__(self, support: ModelSupport, deferred: Mapping[str, Tool]) -> None:
        self._support, self._deferred = support, deferred
        self.changes: list[ToolChange | Setting] = []
        # The place of the last entry, if that is a user's own message.
        self.attached_at: str | None = None
        # The names of hints that were given and have no effect.
        self.ignored: set[str] = set()
        # The position of the entry that is being added, or 0 if later ones could change those before it.
        self.entry = 0
        # Its place in the request.
        self.place = ""
        # So many entries gave so many messages and changes, whatever follows them.
        self.settled_entries = self.settled_messages = self.settled_changes = 0
        self._messages: list[Json] = []
        self._origins: list[Origin] = []
        self._reply: _Reply | None = None
        self._has_spoken = False
        # Many templates render no image in a tool message, so these wait for the round's last result.
        self._images: list[Piece] = []

    def say(self, role: str, pieces: Sequence[Piece]) -> None:
        self.end_reply()
        pieces = self._readable(pieces)
        if role == "user":
            pieces, self._images = [*self._images, *pieces], []
        self._show_images()
        self._add({"role": role, "content": _content(pieces)}, Origin(self.place, pieces))

    def reply(self, pieces: Sequence[Piece]) -> None:
        self._open_reply().content += pieces

    def think(self, pieces: Sequence[Piece], signature: str) -> None:
        if any(piece.part["text"] for piece in pieces):
            self._open_reply().reasoning += pieces
        if signature.startswith(SIGNED):
            self._open_reply().signature += signature

    def call(
        self, call_id: str, name: str, arguments: str, place: str, measure: Callable[[str], int | None] = len
    ) -> None:
        reply = self._open_reply()
        reply.call_ids.append(call_id)
        reply.calls.append(CallPiece({"name": name, "arguments": arguments}, place, measure))

    def result(self, call_id: str, pieces: Sequence[Piece], place: str) -> None:
        self.end_reply()
        pieces = self._readable(pieces)
        images = [piece for piece in pieces if piece.part["type"] != "text"]
        texts = [piece for piece in pieces if piece.part["type"] == "text"]
        self._images += images
        if images and not _text(texts, "\n"):
            has_files = any(piece.part["type"] == "file" for piece in images)
            texts = [label(_ONLY_FILES if has_files else _ONLY_IMAGES, place)]
        message = {"role": "tool", "tool_call_id": call_id, "content": _text(texts, "\n")}
        self._add(message, Origin(place, texts))

    def change_tools(self, change: ToolChange, place: str, is_result: bool = False) -> list[Piece]:
        """Gives what the model is to read of it. A result always says something."""
        is_leading = not (self._has_spoken or self._reply or is_result)
        self.changes.append(change._replace(is_leading=is_leading))
        text = "" if is_leading else change.told(self._deferred, self._support.takes_later_tools)
        return [label(text, place)] if text else []

    def end_reply(self) -> None:
        if reply := self._reply:
            self._add(reply.message(), Origin(reply.place, reply.content, reply.reasoning, reply.calls, ""))
            self._reply = None

    def messages(self) -> list[Raw]:
        self._end()
        return [Raw(msgspec.json.encode(message)) for message in self._messages]

    def origins(self) -> list[Origin]:
        self._end()
        return self._origins

    def unreadable_parts(self, messages: int) -> int:
        """In so many of the first messages."""
        return sum(bool(piece.unreadable) for origin in self.origins()[:messages] for piece in origin.content)

    def refusal(self) -> ApiError | None:
        """Of what the user attached to the last entry, and the model cannot read."""
        for piece in self.origins()[-1].content if self.attached_at else ():
            if (
                piece.unreadable
                and piece.unreadable != "item"
                and piece.place.startswith(f"{self.attached_at}.")
            ):
                return refusal(piece.unreadable, piece.place)
        return None

    def _readable(self, pieces: Sequence[Piece]) -> list[Piece]:
        return [
            notice_piece(medium, piece.place, name_of(piece.part))
            if (medium := medium_of(piece.part)) and medium in self._support.unreadable
            else piece
            for piece in pieces
        ]

    def _end(self) -> None:
        self.end_reply()
        self._show_images()

    def _add(self, message: Json, origin: Origin) -> None:
        self._messages.append(message)
        self._origins.append(origin)
        self._has_spoken |= message["role"] not in ("system", "developer")

    def _open_reply(self) -> _Reply:
        if not self._reply:
            self._show_images()
            if self.entry:
                self.settled_entries, self.settled_messages = self.entry, len(self._messages)
                self.settled_changes = len(self.changes)
            self._reply = _Reply(self.place)
        return self._reply

    def _show_images(self) -> None:
        if images := self._images:
            self._add({"role": "user", "content": _content(images)}, Origin(images[0].place, images))
            self._images = []


def _text(pieces: Sequence[Piece], gap: str) -> str:
    return gap.join([piece.part["text"] for piece in pieces])


def _content(pieces: Sequence[Piece]) -> Content:
    if len(pieces) == 1 and pieces[0].part["type"] == "text":
        return _text(pieces, "")
    return [piece.part for piece in pieces] or ""

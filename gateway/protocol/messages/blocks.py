"""A Messages request's system prompt and turns, as chat messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.chat import (
    HistoryWriter,
    hosted_item_piece,
    image_part,
    label,
    notice_piece,
    pdf_part,
    present,
    text_piece,
)
from gateway.protocol.errors import invalid
from gateway.protocol.messages.tools import read_change
from gateway.protocol.places import Piece, compact_length
from gateway.protocol.reading import read, type_of, unknown_kind, unsupported
from gateway.protocol.tools import Reference, ToolChange
from gateway.protocol.unreadable import PDF_URL

Blocks = str | list[Raw]
_ERROR = "Error"
# What Anthropic's own servers write into an answer, such as `server_tool_use` and `web_search_tool_result`.
_HOSTED_BLOCK = re.compile(r"\w{1,40}_tool_(?:use|result|listing)|compaction|fallback", re.ASCII)


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: dict[str, Raw] | None = None


class _Text(Struct):
    text: str


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Blocks = ""


class _Citations(Struct):
    enabled: bool = False


class _Attachment(Struct):
    source: _Source
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: list[_Text]
    citations: _Citations | None = None


class _Thinking(Struct):
    thinking: str
    signature: str | None = None


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Raw]


class _ToolResult(Struct):
    tool_use_id: str
    content: Blocks | None = None
    is_error: bool | None = None
    status: str | None = None


class _ToolReference(Struct):
    tool_name: str


def write_system(head: HistoryWriter, system: Blocks) -> None:
    if system:
        head.place = "system"
        head.say("system", _pieces(head, system, "system", ""))


def write_turns(history: HistoryWriter, raw_turns: Sequence[Raw], start: int) -> None:
    """`start` is the first one's place in the request."""
    turns = [read(raw, _Turn, f"messages[{n}]") for n, raw in enumerate(raw_turns, start)]
    if any(turn.output_config for turn in turns):
        history.ignored.add("messages.output_config")
    last_user = max((n for n, turn in enumerate(turns) if turn.role == "user"), default=0)
    in_force = (n for n, turn in enumerate(turns) if turn.clear_at != "next_user_message" or n >= last_user)
    # In this API, turns of one role in a row are one turn.
    for role, group in groupby(in_force, lambda n: turns[n].role):
        said: list[Piece] = []
        for n in group:
            content, place = turns[n].content, f"messages[{start + n}]"
            if not said:
                history.place = place
            if role == "assistant":
                # A later user turn can still clear those that follow the last.
                history.entry = n if n < last_user else 0
                _add_reply(history, content, place)
            elif role == "user":
                said += _add_results(history, content, place)
            elif content and (pieces := _pieces(history, content, place)):
                history.say(role, pieces)
        if said:
            history.say(role, said)
    # Beside a tool's result, an attachment is the tool's: that is how Claude Code sends a PDF that it read.
    if turns[-1].role == "user":
        place = f"messages[{start + len(turns) - 1}]"
        if all(kind != "tool_result" for kind, _, _ in _each(turns[-1].content, f"{place}.content")):
            history.attached_at = place


def _each(blocks: Blocks, param: str) -> Iterator[tuple[str | None, Raw, str]]:
    for index, raw in enumerate(() if isinstance(blocks, str) else blocks):
        place = f"{param}[{index}]"
        yield type_of(raw, place), raw, place


def _add_reply(history: HistoryWriter, blocks: Blocks, turn: str) -> None:
    history.reply([text_piece(blocks, turn)] if isinstance(blocks, str) else [])
    for kind, raw, place in _each(blocks, f"{turn}.content"):
        if kind == "text":
            history.reply([text_piece(read(raw, _Text, place).text, place)])
        elif kind == "thinking":
            thought = read(raw, _Thinking, place)
            history.think([text_piece(thought.thinking, place)], thought.signature or "")
        elif kind == "tool_use":
            use = read(raw, _ToolUse, place)
            history.call(use.id, use.name, msgspec.json.encode(use.input).decode(), place, compact_length)
        elif kind == "redacted_thinking":
            history.ignored.add(kind)
        elif kind and _HOSTED_BLOCK.fullmatch(kind):
            history.reply([hosted_item_piece(kind, place)])
        else:
            raise unknown_kind(place, "an assistant's blocks", kind)


def _add_results(history: HistoryWriter, blocks: Blocks, turn: str) -> list[Piece]:
    """Gives what the user said beside them."""
    if isinstance(blocks, str):
        return [text_piece(blocks, turn)]
    if not blocks:
        raise invalid(f"{turn}.content", f"`{turn}.content` must not be empty.")
    said: list[Piece] = []
    for kind, raw, place in _each(blocks, f"{turn}.content"):
        if kind == "tool_result":
            result = read(raw, _ToolResult, place)
            pieces = _pieces(history, result.content or "", place)
            has_failed = result.is_error or result.status == "failed"
            history.result(result.tool_use_id, _as_error(pieces, place) if has_failed else pieces, place)
        else:
            said += _block_pieces(history, kind, raw, place)
    return said


def _as_error(pieces: list[Piece], place: str) -> list[Piece]:
    """Chat has no flag for a tool that failed, so the text must say it."""
    says_so = pieces and pieces[0].part.get("text", "").startswith(_ERROR)
    return pieces if says_so else [label(f"{_ERROR}:", place), *pieces]


def _pieces(history: HistoryWriter, blocks: Blocks, place: str, field: str = ".content") -> list[Piece]:
    if isinstance(blocks, str):
        return [text_piece(blocks, place)]
    return [piece for block in _each(blocks, place + field) for piece in _block_pieces(history, *block)]


def _block_pieces(history: HistoryWriter, kind: str | None, raw: Raw, place: str) -> list[Piece]:
    if kind == "text":
        return [text_piece(read(raw, _Text, place).text, place)]
    if kind == "image":
        return [_image(read(raw, _Attachment, place).source, place)]
    if kind == "document":
        return _document(history, read(raw, _Attachment, place), place)
    if kind == "search_result":
        found = read(raw, _SearchResult, place)
        labels = _labels({"Title": found.title, "Source": found.source}, found.citations, place)
        return labels + [
            text_piece(each.text, f"{place}.content[{n}]") for n, each in enumerate(found.content)
        ]
    if kind == "tool_reference":
        loaded = Reference(read(raw, _ToolReference, place).tool_name)
        return history.change_tools(ToolChange([loaded]), place, is_result=True)
    if kind in ("tool_addition", "tool_removal"):
        return history.change_tools(read_change(kind == "tool_addition", raw, place), place)
    if kind == "container_upload":
        return [notice_piece("upload", place)]
    raise unknown_kind(place, "blocks", kind)


def _image(source: _Source, place: str) -> Piece:
    param = f"{place}.source"
    if source.type == "file":
        return notice_piece("upload", place)
    if source.type not in ("base64", "url"):
        raise unknown_kind(param, "images", source.type, "Send the image itself, as base64.")
    if not (source.url if source.type == "url" else source.media_type and source.data):
        raise invalid(param, f"`{param}` needs a `url`, or a `media_type` and `data`.")
    inline = source.type == "base64"
    return Piece(
        image_part(f"data:{source.media_type};base64,{source.data}" if inline else source.url), place
    )


def _document(history: HistoryWriter, document: _Attachment, place: str) -> list[Piece]:
    source = document.source
    if source.type == "base64":
        context = _labels({"Context": document.context}, None, place)
        return [*context, Piece(pdf_part(PDF_URL + source.data, document.title), place)]
    if source.type in ("url", "file"):
        return [notice_piece("upload", place, document.title)]
    if source.type not in ("text", "content"):
        raise unknown_kind(f"{place}.source", "documents", source.type, "Send the document's text.")
    labels = _labels({"Title": document.title, "Context": document.context}, document.citations, place)
    blocks = source.data if source.type == "text" else source.content
    # A document within a document would be read once for each level.
    for kind, _, inner in _each(blocks, f"{place}.source.content"):
        if kind not in ("text", "image"):
            raise unknown_kind(inner, "a document's blocks", kind)
    return [*labels, *_pieces(history, blocks, place, ".source.content")]


def _labels(values: dict[str, Any], citations: _Citations | None, place: str) -> list[Piece]:
    if citations and citations.enabled:
        raise unsupported(f"{place}.citations", "citations")
    return [label(f"{name}: {value}", place) for name, value in present(values).items()]

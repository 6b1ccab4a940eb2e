"""A Messages request's system prompt and turns, as chat messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.chat import HistoryWriter, image_part, present, system_messages, text_part
from gateway.protocol.errors import invalid
from gateway.protocol.message import Part
from gateway.protocol.reading import read, type_of, unknown_kind, unsupported

Blocks = str | list[Raw]
_ERROR = "Error"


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


class _ToolReference(Struct):
    tool_name: str


def system_prompt(system: Blocks) -> list[Raw]:
    return system_messages(_parts(system, "system")) if system else []


def write_turns(history: HistoryWriter, raw_turns: Sequence[Raw], start: int) -> None:
    """`start` is the first one's place in the request."""
    turns = [read(raw, _Turn, f"messages[{n}]") for n, raw in enumerate(raw_turns, start)]
    if any(turn.output_config for turn in turns):
        history.ignored.add("messages.output_config")
    last_user = max((n for n, turn in enumerate(turns) if turn.role == "user"), default=0)
    in_force = (n for n, turn in enumerate(turns) if turn.clear_at != "next_user_message" or n >= last_user)
    # In this API, turns of one role in a row are one turn.
    for role, group in groupby(in_force, lambda n: turns[n].role):
        parts: list[Part] = []
        for n in group:
            content, param = turns[n].content, f"messages[{start + n}].content"
            if role == "assistant":
                # A later user turn can still clear those that follow the last.
                history.entry = n if n < last_user else 0
                _add_reply(history, content, param)
            elif role == "user":
                parts += _add_results(history, content, param)
            elif content:
                history.say(role, _parts(content, param))
        if parts:
            history.say(role, parts)


def _each(blocks: Blocks, param: str) -> Iterator[tuple[str | None, Raw, str]]:
    for index, raw in enumerate(() if isinstance(blocks, str) else blocks):
        place = f"{param}[{index}]"
        yield type_of(raw, place), raw, place


def _add_reply(history: HistoryWriter, blocks: Blocks, param: str) -> None:
    history.reply(blocks if isinstance(blocks, str) else "")
    for kind, raw, place in _each(blocks, param):
        if kind == "text":
            history.reply(read(raw, _Text, place).text)
        elif kind == "thinking":
            thought = read(raw, _Thinking, place)
            history.think(thought.thinking, thought.signature or "")
        elif kind == "tool_use":
            use = read(raw, _ToolUse, place)
            history.call(use.id, use.name, msgspec.json.encode(use.input).decode())
        elif kind == "redacted_thinking":
            history.ignored.add(kind)
        else:
            raise unknown_kind(place, "an assistant's blocks", kind)


def _add_results(history: HistoryWriter, blocks: Blocks, param: str) -> list[Part]:
    """Gives what the user said beside them."""
    if isinstance(blocks, str):
        return [text_part(blocks)]
    if not blocks:
        raise invalid(param, f"`{param}` must not be empty.")
    said: list[Part] = []
    for kind, raw, place in _each(blocks, param):
        if kind == "tool_result":
            result = read(raw, _ToolResult, place)
            parts = _parts(result.content or "", f"{place}.content")
            history.result(result.tool_use_id, _as_error(parts) if result.is_error else parts)
        else:
            said += _block_parts(kind, raw, place)
    return said


def _as_error(parts: list[Part]) -> list[Part]:
    """Chat has no flag for a tool that failed, so the text must say it."""
    says_so = parts and parts[0].get("text", "").startswith(_ERROR)
    return parts if says_so else [text_part(f"{_ERROR}:"), *parts]


def _parts(blocks: Blocks, param: str) -> list[Part]:
    if isinstance(blocks, str):
        return [text_part(blocks)]
    return [part for block in _each(blocks, param) for part in _block_parts(*block)]


def _block_parts(kind: str | None, raw: Raw, place: str) -> list[Part]:
    if kind == "text":
        return [text_part(read(raw, _Text, place).text)]
    if kind == "image":
        return [_image(read(raw, _Attachment, place).source, f"{place}.source")]
    if kind == "document":
        return _document(read(raw, _Attachment, place), place)
    if kind == "search_result":
        found = read(raw, _SearchResult, place)
        labels = _labels({"Title": found.title, "Source": found.source}, found.citations, place)
        return [*labels, *(text_part(block.text) for block in found.content)]
    if kind == "tool_reference":
        return [text_part(f"The tool `{read(raw, _ToolReference, place).tool_name}` is available.")]
    raise unknown_kind(place, "blocks", kind)


def _image(source: _Source, place: str) -> Part:
    if source.type not in ("base64", "url"):
        raise unknown_kind(place, "images", source.type, "Send the image itself, as base64.")
    if not (source.url if source.type == "url" else source.media_type and source.data):
        raise invalid(place, f"`{place}` needs a `url`, or a `media_type` and `data`.")
    inline = source.type == "base64"
    return image_part(f"data:{source.media_type};base64,{source.data}" if inline else source.url)


def _document(document: _Attachment, place: str) -> list[Part]:
    source = document.source
    if source.type not in ("text", "content"):
        raise unknown_kind(f"{place}.source", "documents", source.type, "Send the document's text.")
    labels = _labels({"Title": document.title, "Context": document.context}, document.citations, place)
    blocks = source.data if source.type == "text" else source.content
    # A document within a document would be read once for each level.
    for kind, _, inner in _each(blocks, f"{place}.source.content"):
        if kind not in ("text", "image"):
            raise unknown_kind(inner, "a document's blocks", kind)
    return [*labels, *_parts(blocks, f"{place}.source.content")]


def _labels(values: dict[str, Any], citations: _Citations | None, place: str) -> list[Part]:
    if citations and citations.enabled:
        raise unsupported(f"{place}.citations", "citations")
    return [text_part(f"{label}: {value}") for label, value in present(values).items()]

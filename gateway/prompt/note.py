"""The closing note: what the model must read on this call only, at the very end of the prompt."""

from collections.abc import Sequence

import regex
from msgspec import Raw

from gateway.protocol.message import TEXT_FIELDS, parse_message, with_content

TAG = "live_note"

_BLANK = r"[\s/\\_\-\u00ad\u200b-\u200f\u2060\ufeff]*+"
_FENCE = regex.compile(f"[<＜](?={_BLANK}{_BLANK.join(TAG.replace('_', ''))})", regex.IGNORECASE)
# A search of more than this lets go of the interpreter's lock, so that it stalls no stream.
_LONG_CHARS = 2**16


def closing_note(lines: Sequence[str]) -> str:
    body = _escape("\n".join(lines))
    return f"<{TAG}>\n{body}\n</{TAG}>"


def with_note(message: Raw, note: str) -> Raw:
    """The message with the note after all that it holds."""
    content = parse_message(message).content
    if not content:
        return with_content(message, note)
    if isinstance(content, str):
        return with_content(message, f"{content}\n\n{note}")
    last = content[-1]
    if TEXT_FIELDS.get(last["type"]) == "text":
        return with_content(message, [*content[:-1], {**last, "text": f"{last['text']}\n\n{note}"}])
    return with_content(message, [*content, {"type": "text", "text": note}])


def looks_like_fence(text: str) -> bool:
    has_bracket = "<" in text or "＜" in text
    return has_bracket and _FENCE.search(text, concurrent=len(text) > _LONG_CHARS) is not None


def escape_fence(message: Raw) -> Raw:
    """The message with nothing in its text that could pass for a note."""
    wire = parse_message(message)
    # The parts are read as one text, as the model reads them: a tag may be split between two.
    text = wire.text
    escaped = _escape(text)
    if escaped == text:
        return message
    if isinstance(wire.content, str):
        return with_content(message, escaped)
    start = 0
    for part in wire.parts:
        if name := TEXT_FIELDS.get(part["type"]):
            end = start + len(part[name])
            part[name], start = escaped[start:end], end + 1
    return with_content(message, wire.parts)


def _escape(text: str) -> str:
    # One character for one, so that every offset holds.
    return _FENCE.sub("‹", text)

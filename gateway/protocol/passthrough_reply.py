"""Read and change a passthrough's reply at its two ends, so that the vectors between are never parsed.

A quote inside a JSON string is escaped, so no text that the reply repeats can pass for one of these keys.
"""

import re

import msgspec
from msgspec import Struct

from gateway.protocol.chunk import MAX_COUNT
from gateway.protocol.jsontext import UNREADABLE

# Every field but the results lies within this distance of an end.
END_BYTES = 4096

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_MODEL = re.compile(rb'"model"\s*:\s*' + _STRING)
# The second is Cohere's. Either may hold objects of details.
_USAGE = re.compile(rb'"(?:usage|billed_units)"\s*:\s*(\{(?:[^{}]++|\{[^{}]*+\})*+\})')
_ANSWER = re.compile(rb'\s*+(?:\[|\{(?!\s*"error"\s*:\s*[^n\s]))')


class _Usage(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens: int | None = None
    image_tokens: int | None = None


_decode_usage = msgspec.json.Decoder(_Usage).decode


def is_answer(start: bytes) -> bool:
    """Whether a reply that begins so is JSON, and no error."""
    return bool(_ANSWER.match(start, 0, END_BYTES))


def used_tokens(end: bytes) -> int | None:
    """What this end of a reply says that the model read, if that can be true."""
    if not (found := _USAGE.search(end)):
        return None
    try:
        usage = _decode_usage(found[1])
    except UNREADABLE:
        return None
    tokens = (
        usage.prompt_tokens or usage.total_tokens or (usage.input_tokens or 0) + (usage.image_tokens or 0)
    )
    return tokens if 0 < tokens <= MAX_COUNT else None


def renamed(end: bytes, model: str) -> bytes:
    return _MODEL.sub(lambda _: b'"model":' + msgspec.json.encode(model), end, count=1)

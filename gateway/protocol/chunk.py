"""A chunk of an engine's stream, or its whole reply. It is parsed once, and each API encodes from that."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gateway.protocol.errors import EngineError, ReplicaFailed
from gateway.protocol.jsontext import UNREADABLE, decode_fields, decoder_of

MAX_COUNT = 2**31
_Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class _PromptDetails(Struct):
    cached_tokens: _Count | None = None
    # vLLM's name for what it has newly cached, and OpenAI's.
    created_cache_tokens: _Count | None = None
    cache_write_tokens: _Count | None = None

    @property
    def written_tokens(self) -> int | None:
        return self.created_cache_tokens if self.cache_write_tokens is None else self.cache_write_tokens


class _CompletionDetails(Struct):
    reasoning_tokens: _Count | None = None


class Usage(Struct):
    prompt_tokens: _Count = 0
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None


# Stands in a chunk for figures that cannot be true.
BAD_USAGE = Usage()


class FunctionDelta(Struct):
    name: str | None = None
    arguments: str | None = None


class CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: FunctionDelta | None = None


class Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # A hosted model's.
    reasoning_signature: str | None = None
    tool_calls: list[CallDelta] | None = None


class Choice(Struct):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class Chunk(Struct):
    id: str | None = None
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: EngineError | str | None = None


# A chunk, and its bytes for an API that passes it on as it came.
Parsed = tuple[Chunk, bytes]

_decode = msgspec.json.Decoder(Chunk).decode


def parse_chunk(data: bytes) -> Chunk:
    try:
        return _decode(data)
    except UNREADABLE:
        # An answer is worth having without its usage.
        with suppress(*UNREADABLE):
            chunk = _decode(msgspec.json.encode({**decode_fields(data), "usage": None}))
            chunk.usage = BAD_USAGE
            return chunk
        raise ReplicaFailed("sent a malformed reply") from None


def with_calls_of(chunk: Chunk, data: bytes) -> bytes:
    """The chunk's bytes with its tool calls as they now stand in it. Unknown fields stay as they came."""
    fields = decode_fields(data)
    try:
        choices = decoder_of(list[dict[str, Any]])(fields["choices"])
    except UNREADABLE:
        raise ReplicaFailed("sent a malformed reply") from None
    for choice, written in zip(chunk.choices or (), choices, strict=True):
        said, name = (choice.delta, "delta") if choice.delta else (choice.message, "message")
        if said and said.tool_calls:
            pairs = zip(said.tool_calls, written[name]["tool_calls"], strict=True)
            written[name]["tool_calls"] = [_spelled(*pair, is_whole=not choice.delta) for pair in pairs]
    return msgspec.json.encode({**fields, "choices": choices})


def _spelled(call: CallDelta, written: dict[str, Any], is_whole: bool) -> dict[str, Any]:
    spelled = msgspec.to_builtins(call) | {"index": None if is_whole else call.index}
    spelled["function"] = _laid_over(written.get("function") or {}, spelled["function"] or {})
    return _laid_over(written, spelled)


def _laid_over(written: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change to None leaves the field out."""
    return {name: value for name, value in (written | changes).items() if value is not None}


def error_in(body: bytes) -> EngineError | str | None:
    try:
        return _decode(body).error
    except UNREADABLE:
        return None

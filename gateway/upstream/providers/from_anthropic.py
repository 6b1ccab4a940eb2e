"""Anthropic's replies as chat's, whole or event by event."""

import time

import msgspec
from msgspec import Raw, Struct, structs

from gateway.protocol.chat import Json, present
from gateway.protocol.sse import DONE
from gateway.upstream.providers.failures import Problem, ProviderFailed, error_of
from gateway.upstream.providers.job import non_empty
from gateway.upstream.providers.thinking import FIELD, Redacted, Thinking, Thought, seal

_FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


class _OutputDetails(Struct):
    thinking_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None

    def after(self, earlier: "_Usage") -> "_Usage":
        """Counts are cumulative, and one that is left out still stands."""
        return structs.replace(earlier, **present(structs.asdict(self)))

    def as_chat(self) -> Json:
        """Here `input_tokens` leaves out what was read from the cache and what was written to it."""
        read, written = self.cache_read_input_tokens, self.cache_creation_input_tokens
        total, output = (self.input_tokens or 0) + (read or 0) + (written or 0), self.output_tokens or 0
        usage: Json = {"prompt_tokens": total, "completion_tokens": output, "total_tokens": total + output}
        if read is not None or written is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": read or 0, "cache_write_tokens": written}
        if details := self.output_tokens_details:
            usage["completion_tokens_details"] = {"reasoning_tokens": details.thinking_tokens}
        return usage


class _Piece(Struct):
    """A block, a delta of one, or the delta that ends a message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Raw = Raw(b"{}")
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _AnthropicReply(Struct):
    id: str
    usage: _Usage
    content: list[_Piece] = []
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Event(Struct):
    type: str
    message: _AnthropicReply | None = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    usage: _Usage | None = None
    error: Problem | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class FromAnthropic:
    """`prefix` is a hash of the prompt, which is sealed with the thinking that follows it."""

    def __init__(self, name: str, prefix: str) -> None:
        self._frame: Json = {"id": "", "created": int(time.time()), "model": name}
        self._prefix, self._usage = prefix, _Usage()
        # The block that is open, what has come of its thinking, and whether it has had arguments.
        self._block, self._thinking, self._has_arguments = _Piece(), list[str](), False
        self._calls = 0
        self._has_finished = False

    def whole(self, body: bytes) -> bytes:
        message = msgspec.json.decode(body, type=_AnthropicReply)
        blocks = message.content
        more = {
            "reasoning": "".join(block.thinking or "" for block in blocks),
            FIELD: "".join(map(self._sealed, blocks)),
            "tool_calls": [
                _call(block, bytes(block.input).decode()) for block in blocks if block.type == "tool_use"
            ],
        }
        said = {"role": "assistant", "content": "".join(block.text or "" for block in blocks) or None}
        choice = {"index": 0, "message": said | non_empty(more)}
        choice |= _finish(message.stop_reason, message.stop_sequence)
        fields = {"id": message.id, "object": "chat.completion", "usage": message.usage.as_chat()}
        return msgspec.json.encode(self._frame | fields | {"choices": [choice]})

    def chunks(self, data: bytes) -> list[bytes]:
        if data == DONE:
            return []
        event = _decode_event(data)
        if event.type == "error":
            raise error_of(event.error or Problem())
        if event.type == "message_start" and event.message:
            self._frame |= {"id": event.message.id, "object": "chat.completion.chunk"}
            self._usage = event.message.usage
            return [self._chunk({"role": "assistant", "content": ""}, usage=self._usage.as_chat())]
        if event.type == "message_delta" and event.delta:
            self._usage, self._has_finished = (event.usage or _Usage()).after(self._usage), True
            return [self._chunk({}, _finish(event.delta.stop_reason, event.delta.stop_sequence))]
        if event.type == "message_stop" and self._has_finished:
            return [msgspec.json.encode(self._frame | {"choices": [], "usage": self._usage.as_chat()}), DONE]
        return [self._chunk(delta)] if (delta := non_empty(self._delta(event))) else []

    def _delta(self, event: _Event) -> Json:
        if block := event.content_block:
            self._block, self._thinking, self._has_arguments = block, [block.thinking or ""], False
            if block.type == "tool_use":
                self._calls += 1
                return {"tool_calls": [{"index": self._calls - 1} | _call(block, "")]}
            return {"content": block.text, "reasoning": block.thinking}
        if piece := event.delta:
            self._thinking += [piece.thinking] if piece.thinking else []
            self._block.signature = piece.signature or self._block.signature
            return {"content": piece.text, "reasoning": piece.thinking} | self._arguments(piece.partial_json)
        if event.type != "content_block_stop":
            return {}
        # A call without arguments streams none.
        if self._block.type == "tool_use" and not self._has_arguments:
            return self._arguments(bytes(self._block.input).decode())
        return {FIELD: self._sealed(structs.replace(self._block, thinking="".join(self._thinking)))}

    def _arguments(self, text: str | None) -> Json:
        if not text or self._block.type != "tool_use":
            return {}
        self._has_arguments = True
        return {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": text}}]}

    def _sealed(self, block: _Piece) -> str:
        if block.type == "thinking" and block.signature:
            return seal(Thought(Thinking(block.thinking or "", block.signature), self._prefix))
        return seal(Thought(Redacted(block.data), self._prefix)) if block.data else ""

    def _chunk(self, delta: Json, ending: Json | None = None, **more: Json) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": None} | (ending or {})
        return msgspec.json.encode(self._frame | {"choices": [choice]} | more)


def _call(block: _Piece, arguments: str) -> Json:
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _finish(reason: str | None, sequence: str | None) -> Json:
    if reason == "schema_enforcement_failed":
        raise ProviderFailed("gave an answer that does not match its schema", may_retry=False)
    if reason is None:
        raise ProviderFailed("ended an answer before it was finished")
    # vLLM's name for the stop sequence that was met.
    return {"finish_reason": _FINISHES.get(reason, "stop")} | ({"stop_reason": sequence} if sequence else {})

"""Follow an engine's reply, whole or streamed: what it said, what it used, and whether it failed."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from gateway.protocol.errors import EngineError, ReplicaFailed, from_engine
from gateway.protocol.jsontext import UNREADABLE


class _PromptDetails(Struct):
    cached_tokens: int | None = None
    # vLLM's name for what it has newly cached, and OpenAI's.
    created_cache_tokens: int | None = None
    cache_write_tokens: int | None = None


class _CompletionDetails(Struct):
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None


class _FunctionDelta(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct):
    index: int = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class Event(Struct):
    id: str | None = None
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: EngineError | str | None = None


_decode_event = msgspec.json.Decoder(Event).decode


def error_in(body: bytes) -> EngineError | str | None:
    try:
        return _decode_event(body).error
    except UNREADABLE:
        return None


@dataclass(slots=True)
class _Call:
    id: str | None = None
    name: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)

    def joined(self) -> dict[str, Any]:
        function = {"name": "".join(self.name), "arguments": "".join(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True)
class _Said:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: defaultdict[int, _Call] = field(default_factory=lambda: defaultdict(_Call))

    def message(self) -> dict[str, Any]:
        more = {"reasoning": "".join(self.reasoning), "tool_calls": [c.joined() for c in self.calls.values()]}
        return {"role": "assistant", "content": "".join(self.text)} | {k: v for k, v in more.items() if v}


class Reply:
    def __init__(self, prompt_field: str) -> None:
        self.prompt_field = prompt_field
        self._choices: defaultdict[int, _Said] = defaultdict(_Said)
        # True from the first text, reasoning, tool call or finish: what a retry could not take back.
        self.has_output = False
        self.id: str | None = None
        self.finish_reason: str | None = None
        self.input_tokens: int | None = None
        self.cache_write_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens: int | None = None
        self.counts_reasoning: bool | None = None

    def add(self, data: bytes) -> Event:
        """Take a chunk or a whole response. Raises if it is a failure, though it came with status 200."""
        try:
            event = _decode_event(data)
        except UNREADABLE:
            raise ReplicaFailed("sent a malformed reply") from None
        if event.error is not None:
            code = event.error.code if isinstance(event.error, EngineError) else None
            error = from_engine(code if isinstance(code, int) else 500, event.error, self.prompt_field)
            # Its text stays out of the log, since it may quote the prompt.
            raise ReplicaFailed("sent an error inside a 200") if isinstance(error, ReplicaFailed) else error
        self.id = self.id or event.id
        if event.usage:
            self.input_tokens, self.output_tokens = event.usage.prompt_tokens, event.usage.completion_tokens
            self.counts_reasoning = event.usage.completion_tokens_details is not None
            # Only some chunks carry the details.
            if details := event.usage.prompt_tokens_details:
                written = details.cache_write_tokens
                self.cached_tokens = details.cached_tokens
                self.cache_write_tokens = details.created_cache_tokens if written is None else written
        for choice in event.choices or ():
            self._add_choice(choice)
        return event

    @property
    def has_calls(self) -> bool:
        return any(said.calls for said in self._choices.values())

    def messages(self) -> list[bytes]:
        """Each choice, as a client would send it back."""
        return [msgspec.json.encode(said.message()) for _, said in sorted(self._choices.items())]

    def _add_choice(self, choice: _Choice) -> None:
        if choice.finish_reason in ("abort", "error"):
            raise ReplicaFailed(f"ended the call with {choice.finish_reason!r}")
        delta, said = choice.delta or choice.message or _Delta(choice.text), self._choices[choice.index]
        reasoning = delta.reasoning or delta.reasoning_content
        self.has_output |= bool(choice.finish_reason or delta.content or reasoning or delta.tool_calls)
        self.finish_reason = choice.finish_reason or self.finish_reason
        if delta.content:
            said.text.append(delta.content)
        if reasoning:
            said.reasoning.append(reasoning)
        for position, piece in enumerate(delta.tool_calls or ()):
            call = said.calls[position if piece.index is None else piece.index]
            call.id = call.id or piece.id
            if piece.function:
                call.name.append(piece.function.name or "")
                call.arguments.append(piece.function.arguments or "")

"""Follow an engine's reply, whole or streamed: what it said, what it used, and whether it failed."""

from collections import defaultdict
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from gateway.api.errors import EngineError, ReplicaFailed, from_engine
from gateway.conversation.message import Function, ToolCall, WireMessage


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _FunctionDelta(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct):
    index: int | None = None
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
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: EngineError | str | None = None


_decode_event = msgspec.json.Decoder(Event).decode


def error_in(body: bytes) -> EngineError | str | None:
    try:
        return _decode_event(body).error
    except msgspec.DecodeError:
        return None


@dataclass(slots=True)
class _Said:
    text: list[str] = field(default_factory=list)
    # By call: the pieces of its name, and of its arguments.
    calls: dict[int, tuple[list[str], list[str]]] = field(default_factory=dict)

    def digest(self) -> bytes:
        calls = [
            ToolCall(Function("".join(name), "".join(arguments))) for name, arguments in self.calls.values()
        ]
        return WireMessage("assistant", "".join(self.text), tool_calls=calls).digest()


class Reply:
    def __init__(self, prompt_field: str) -> None:
        self._prompt_field = prompt_field
        self._choices: defaultdict[int, _Said] = defaultdict(_Said)
        # True from the first text, reasoning, tool call or finish: what a retry could not take back.
        self.has_output = False
        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens: int | None = None

    def add(self, data: bytes) -> Event:
        """Take a chunk or a whole response. Raises if it is a failure, though it came with status 200."""
        try:
            event = _decode_event(data)
        except msgspec.DecodeError:
            raise ReplicaFailed("sent a malformed reply") from None
        if event.error is not None:
            code = event.error.code if isinstance(event.error, EngineError) else None
            raise from_engine(code if isinstance(code, int) else 500, event.error, self._prompt_field)
        if event.usage:
            self.input_tokens, self.output_tokens = event.usage.prompt_tokens, event.usage.completion_tokens
            # Only some chunks carry the details.
            if event.usage.prompt_tokens_details:
                self.cached_tokens = event.usage.prompt_tokens_details.cached_tokens
        for choice in event.choices or ():
            self._add_choice(choice)
        return event

    def digests(self) -> set[bytes]:
        """Of each choice, as it will be when a client sends it back."""
        return {said.digest() for said in self._choices.values()}

    def _add_choice(self, choice: _Choice) -> None:
        if choice.finish_reason in ("abort", "error"):
            raise ReplicaFailed(f"ended the call with {choice.finish_reason!r}")
        self.has_output |= bool(choice.text or choice.finish_reason)
        if delta := choice.delta or choice.message:
            self.has_output |= bool(
                delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls
            )
            said = self._choices[choice.index]
            said.text.append(delta.content or "")
            for position, call in enumerate(delta.tool_calls or ()):
                name, arguments = said.calls.setdefault(
                    position if call.index is None else call.index, ([], [])
                )
                if call.function:
                    name.append(call.function.name or "")
                    arguments.append(call.function.arguments or "")

"""Follow an engine's reply, whole or streamed: what it said, what it used, and whether it failed."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.protocol.chunk import (
    BAD_USAGE,
    MAX_COUNT,
    Choice,
    Delta,
    Parsed,
    Usage,
    parse_chunk,
    with_calls_of,
)
from gateway.protocol.errors import EngineError, ReplicaFailed, ReplicaStopped, from_engine
from gateway.protocol.tool_calls import ToolCalls


@dataclass(slots=True)
class _Said:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: ToolCalls | None = None

    def message(self) -> dict[str, Any]:
        more = {"reasoning": "".join(self.reasoning), "tool_calls": self.calls and self.calls.joined()}
        return {"role": "assistant", "content": "".join(self.text)} | {k: v for k, v in more.items() if v}


class Reply:
    def __init__(self, prompt_field: str, tool_names: Collection[str] = ()) -> None:
        self.prompt_field, self._tool_names = prompt_field, tool_names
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
        # The most input or output that one choice can have. Usage that cannot be true is left out.
        self.max_count, self.has_bad_usage = MAX_COUNT, False
        # Whether a stream's closing usage has come, and whether the reply ended in a failure.
        self.has_totals = self.has_broken = False
        # Of the input, the start of this same answer, which another engine wrote.
        self.begun_tokens = 0

    def add(self, data: bytes) -> Parsed:
        """Take a chunk or a whole response, and give it back with its tool calls in OpenAI's form.

        Raises if it is a failure, though it came with status 200.
        """
        chunk = parse_chunk(data)
        if chunk.error is not None:
            code = chunk.error.code if isinstance(chunk.error, EngineError) else None
            error = from_engine(code if isinstance(code, int) else 500, chunk.error, self.prompt_field)
            # Its text stays out of the log, since it may quote the prompt.
            raise ReplicaFailed("sent an error inside a 200") if isinstance(error, ReplicaFailed) else error
        self.id = self.id or chunk.id
        is_changed = False
        for choice in chunk.choices or ():
            is_changed |= self._add_choice(choice)
        if is_changed:
            data = with_calls_of(chunk, data)
        if chunk.usage:
            self.has_totals = not chunk.choices
            if not self._add_usage(chunk.usage):
                chunk.usage, self.has_bad_usage, self.output_tokens = BAD_USAGE, True, None
        return chunk, data

    def add_whole(self, data: bytes) -> Parsed:
        chunk, data = self.add(data)
        if not chunk.choices:
            raise ReplicaFailed("sent a reply with no choices")
        if not all(map(self._is_answer, chunk.choices)):
            raise ReplicaFailed("sent a choice with no answer")
        return chunk, data

    @property
    def has_calls(self) -> bool:
        return any(said.calls for said in self._choices.values())

    def messages(self) -> list[bytes]:
        """Each choice, as a client would send it back."""
        return [msgspec.json.encode(said.message()) for _, said in sorted(self._choices.items())]

    def _is_answer(self, choice: Choice) -> bool:
        """An empty one will do, if the engine says that it ended so."""
        if self.prompt_field == "prompt":
            return choice.text is not None and bool(choice.text or choice.finish_reason)
        if not (said := choice.message):
            return False
        calls = said.tool_calls or ()
        has_text = said.content or said.refusal or said.reasoning or said.reasoning_content
        is_named = all(call.function and call.function.name for call in calls)
        return is_named and bool(choice.finish_reason or has_text or calls)

    def _add_usage(self, usage: Usage) -> bool:
        """False, with nothing taken, if it cannot be true."""
        input_tokens, output_tokens = usage.prompt_tokens, usage.completion_tokens
        cached, written = self.cached_tokens, self.cache_write_tokens
        # Only some chunks carry the details.
        if details := usage.prompt_tokens_details:
            cached, written = details.cached_tokens, details.written_tokens
        most = self.max_count * (len(self._choices) or 1)
        if not 0 < input_tokens <= most or (output_tokens or 0) > most:
            return False
        if (cached or 0) > input_tokens or (written or 0) > input_tokens:
            return False
        self.input_tokens, self.output_tokens = input_tokens, output_tokens
        self.cached_tokens, self.cache_write_tokens = cached, written
        self.counts_reasoning = usage.completion_tokens_details is not None
        return True

    def _add_choice(self, choice: Choice) -> bool:
        """True if its tool calls were changed."""
        if choice.finish_reason in ("abort", "error"):
            kind = ReplicaStopped if choice.finish_reason == "abort" else ReplicaFailed
            raise kind(f"ended the call with {choice.finish_reason!r}")
        delta, said = choice.delta or choice.message or Delta(choice.text), self._choices[choice.index]
        reasoning = delta.reasoning or delta.reasoning_content
        self.has_output |= bool(choice.finish_reason or delta.content or reasoning or delta.tool_calls)
        self.finish_reason = choice.finish_reason or self.finish_reason
        if delta.content:
            said.text.append(delta.content)
        if reasoning:
            said.reasoning.append(reasoning)
        if not delta.tool_calls:
            return False
        said.calls = said.calls or ToolCalls(self._tool_names)
        add = said.calls.add_piece if choice.delta else said.calls.add_whole
        return sum(map(add, delta.tool_calls)) > 0

"""Follow an engine's reply, whole or streamed: what it said, what it used, and whether it failed."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.protocol.chunk import Choice, Chunk, Delta, parse_chunk
from gateway.protocol.errors import EngineError, ReplicaFailed, from_engine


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

    def add(self, data: bytes) -> Chunk:
        """Take a chunk or a whole response. Raises if it is a failure, though it came with status 200."""
        chunk = parse_chunk(data)
        if chunk.error is not None:
            code = chunk.error.code if isinstance(chunk.error, EngineError) else None
            error = from_engine(code if isinstance(code, int) else 500, chunk.error, self.prompt_field)
            # Its text stays out of the log, since it may quote the prompt.
            raise ReplicaFailed("sent an error inside a 200") if isinstance(error, ReplicaFailed) else error
        self.id = self.id or chunk.id
        if chunk.usage:
            self.input_tokens, self.output_tokens = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
            self.counts_reasoning = chunk.usage.completion_tokens_details is not None
            # Only some chunks carry the details.
            if details := chunk.usage.prompt_tokens_details:
                self.cached_tokens, self.cache_write_tokens = details.cached_tokens, details.written_tokens
        for choice in chunk.choices or ():
            self._add_choice(choice)
        return chunk

    @property
    def has_calls(self) -> bool:
        return any(said.calls for said in self._choices.values())

    def messages(self) -> list[bytes]:
        """Each choice, as a client would send it back."""
        return [msgspec.json.encode(said.message()) for _, said in sorted(self._choices.items())]

    def _add_choice(self, choice: Choice) -> None:
        if choice.finish_reason in ("abort", "error"):
            raise ReplicaFailed(f"ended the call with {choice.finish_reason!r}")
        delta, said = choice.delta or choice.message or Delta(choice.text), self._choices[choice.index]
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

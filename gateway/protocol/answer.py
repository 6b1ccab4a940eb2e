"""A chat reply, whole or streamed, as blocks that open, grow and close one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gateway.protocol.chunk import CallDelta, Chunk, Usage
from gateway.protocol.jsontext import is_whole_object

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Tokens:
    # With those read from the cache and written to it.
    input: int = 0
    output: int = 0
    # None until the engine says.
    cached: int | None = None
    written: int = 0
    reasoning: int = 0


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    # A hosted model's, which wants its reasoning back as it signed it.
    signature: str = ""
    # Whether the answer was cut off in it.
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_object(self) -> bool:
        return is_whole_object(self.pieces)


class BlockEvent(NamedTuple):
    what: Literal["open", "grow", "close"]
    block: Block
    text: str = ""


class Answer:
    """It takes chunks from `Reply`, which has told their calls apart and given each an id."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._calls: dict[int | None, Block] = {}
        # The first block that is not closed, and how many of its pieces are told: None before it opens.
        self._live = 0
        self._told: int | None = None
        self.tokens = Tokens()
        self.finish_reason: str | None = None
        self.stop_sequence: str | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def is_cut(self) -> bool:
        return self.finish_reason in ("length", "content_filter")

    def add(self, chunk: Chunk) -> None:
        if chunk.usage:
            self._count(chunk.usage)
        for choice in chunk.choices or ():
            self.finish_reason = choice.finish_reason or self.finish_reason
            if isinstance(choice.stop_reason, str):
                self.stop_sequence = choice.stop_reason
            if delta := choice.delta or choice.message:
                self._write("reasoning", delta.reasoning or delta.reasoning_content)
                if delta.reasoning_signature:
                    self._last("reasoning").signature += delta.reasoning_signature
                self._write("text", delta.content or delta.refusal)
                for piece in delta.tool_calls or ():
                    self._write_call(piece)

    def steps(self, ended: bool = False) -> Iterator[BlockEvent]:
        """What is new. An engine may interleave its calls, so later blocks wait for a call to be whole."""
        while self._live < len(self.blocks):
            block, is_last = self.blocks[self._live], self._live + 1 == len(self.blocks)
            # A call's name is whole only once its arguments begin.
            if block.kind == "call" and not block.pieces and not ended:
                return
            if self._told is None:
                self._told = 0
                yield BlockEvent("open", block)
            if news := "".join(block.pieces[self._told :]):
                self._told = len(block.pieces)
                yield BlockEvent("grow", block, news)
            if not ended and (is_last or (block.kind == "call" and not block.is_object)):
                return
            block.is_cut = self.is_cut and (is_last or (block.kind == "call" and not block.is_object))
            self._live, self._told = self._live + 1, None
            yield BlockEvent("close", block)

    def _write(self, kind: Kind, text: str | None) -> None:
        if text:
            self._last(kind).pieces.append(text)

    def _last(self, kind: Kind) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks)))
        return self.blocks[-1]

    def _write_call(self, piece: CallDelta) -> None:
        if not (block := self._calls.get(piece.index)):
            block = self._calls[piece.index] = Block("call", len(self.blocks), call_id=piece.id or "")
            self.blocks.append(block)
        # Only white space can follow the arguments of a call that is closed.
        if piece.function and block.index >= self._live:
            block.name += piece.function.name or ""
            if piece.function.arguments:
                block.pieces.append(piece.function.arguments)

    def _count(self, usage: Usage) -> None:
        tokens = self.tokens
        tokens.input, tokens.output = usage.prompt_tokens, usage.completion_tokens or 0
        # Only some chunks carry the details.
        if details := usage.prompt_tokens_details:
            tokens.cached = details.cached_tokens
            tokens.written = details.written_tokens or 0
        if usage.completion_tokens_details:
            tokens.reasoning = usage.completion_tokens_details.reasoning_tokens or 0

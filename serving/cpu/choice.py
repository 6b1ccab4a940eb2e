"""One answer in the making: turns its tokens into text and decides when it ends."""

import time
import uuid
from dataclasses import dataclass, field

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from serving.cpu.sampling import Sampler
from serving.cpu.text import TextUntil

# Some tokenizers drop the leading space of a text, so the decoder must know that it is continuing one.
_DECODER_CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class Step:
    index: int
    text: str
    output_tokens: int
    cached_tokens: int
    finish_reason: str | None = None
    stop_reason: str | None = None


@dataclass
class Choice:
    index: int
    prompt_ids: list[int]
    max_tokens: int
    sampler: Sampler
    codec: Tokenizer
    salt: str | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    skip_special_tokens: bool = True

    id: str = field(init=False, default_factory=lambda: uuid.uuid4().hex)
    arrived_at_s: float = field(init=False, default_factory=time.perf_counter)
    output_tokens: int = field(init=False, default=0)
    cached_tokens: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self._text = TextUntil(self.stop)
        context = self.prompt_ids[-_DECODER_CONTEXT_TOKENS:]
        # Given a context that ends inside a character, the decoder would repeat it in the answer.
        is_whole = not self.codec.decode(context).endswith("\ufffd")
        self._decoder = DecodeStream(context if is_whole else [], self.skip_special_tokens)

    def advance(self, token_id: int) -> Step:
        self.output_tokens += 1
        if token_id in self.stop_token_ids:
            return self.end("stop")
        text = self._text.feed(self._decode(token_id))
        if self._text.found is not None:
            return self._step(text, "stop")
        if self.output_tokens == self.max_tokens:
            return self._step(text + self._text.held, "length")
        return self._step(text, None)

    def end(self, reason: str) -> Step:
        return self._step(self._text.held, reason)

    def _decode(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        try:
            return self._decoder.step(self.codec, token_id) or ""
        except Exception:
            # Stray bytes can change how earlier ones decode, and the library then raises a bare Exception.
            self._decoder = DecodeStream(skip_special_tokens=self.skip_special_tokens)
            return self._decoder.step(self.codec, token_id) or ""

    def _step(self, text: str, reason: str | None) -> Step:
        return Step(self.index, text, self.output_tokens, self.cached_tokens, reason, self._text.found)

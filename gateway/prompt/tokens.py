"""Token counts: of text, and of what the chat template puts around it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import msgspec
from xxhash import xxh3_64_digest, xxh3_128_digest

from gateway.conversation.arguments import argument_order
from gateway.prompt.note import looks_like_fence
from gateway.protocol.message import Message, WireMessage
from gateway.protocol.unreadable import media_in

# For an image or a clip that no engine has counted. If this is too low, the overflow retry cuts.
MEDIA_TOKENS = 1000
_PIECE_CHARS = 16_384


def estimate_tokens(text: str) -> int:
    # Bytes rather than characters, since text outside ASCII takes more tokens.
    return ceil(len(text.encode()) / 3)


@dataclass(frozen=True, slots=True)
class Tokenizer:
    name: str
    count: Callable[[str], int]


ESTIMATE = Tokenizer("estimate", estimate_tokens)


@dataclass(frozen=True, slots=True)
class Overhead:
    """What a chat template adds. The defaults, for one that cannot be measured, err on the high side."""

    prompt_tokens: int = 40
    message_tokens: int = 6
    call_tokens: int = 30
    tools_tokens: int = 120
    # Tokens in the prompt for each token of the tools' JSON.
    tools_scale: float = 1.1


@dataclass(frozen=True, slots=True)
class TokenCounter:
    tokenizer: Tokenizer
    overhead: Overhead
    context_tokens: int

    def text(self, text: str) -> int:
        """Count up to the context length. Past it no decision changes, so the rest is extrapolated."""
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARS):
            if tokens > self.context_tokens:
                return tokens * len(text) // start
            tokens += self.tokenizer.count(text[start : start + _PIECE_CHARS])
        return tokens

    def tools(self, spelled: str) -> int:
        return self.overhead.tools_tokens + ceil(self.overhead.tools_scale * self.text(spelled))

    def message(self, wire: WireMessage) -> Message:
        text, calls = wire.text, wire.calls
        spelled_calls = [call.function.spelled() for call in calls]
        others = [*spelled_calls, wire.thought]
        text_tokens = self.text(text)
        other_tokens = sum(map(self.text, others)) + MEDIA_TOKENS * len(wire.media)
        frame_tokens = self.overhead.message_tokens + self.overhead.call_tokens * len(calls)
        return Message(
            role=wire.kind,
            digest=wire.digest(),
            chars=len(text) + sum(map(len, others)),
            tokens=text_tokens + other_tokens + frame_tokens,
            text_tokens=text_tokens,
            call_ids=tuple(call.id for call in calls),
            call_names=tuple(call.function.name for call in calls),
            answers=wire.tool_call_id,
            spelling=wire.spelling(),
            argument_order=argument_order(calls),
            calls_digest=xxh3_64_digest("\n".join(sorted(spelled_calls)).encode()) if calls else b"",
            has_thought=bool(wire.thought),
            needs_mending=wire.needs_mending,
            media=media_in(wire.media),
            has_fence=looks_like_fence(text),
            inline_media=tuple(xxh3_128_digest(msgspec.json.encode(part)) for part in wire.inline_media),
        )

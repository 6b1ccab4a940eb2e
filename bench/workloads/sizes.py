"""How large the made-up workloads are."""

import random
from dataclasses import dataclass, replace
from typing import Self

from bench.errors import BenchError

# Generous guesses at what a chat template adds, for deciding what fits.
_HEAD_OVERHEAD_TOKENS, _ROUND_OVERHEAD_TOKENS, _TURN_OVERHEAD_TOKENS = 350, 45, 15
# The gateway keeps an eighth of the context for output.
_USABLE_CONTEXT = 0.85
_LEAST_TOKENS = 4


@dataclass(frozen=True)
class Sizes:
    fixed_tokens: int
    result_tokens: int
    rounds: int
    big_result_tokens: int
    chat_turns: tuple[int, ...]
    chat_turn_tokens: int
    output_tokens: int
    # Of a trace's token counts.
    trace_scale: float
    file_conversations: int
    fleet_concurrency: int
    repeats: int
    chat_window: int = 20
    tool_time_s: float = 0.5
    think_time_s: float = 5.0

    def usable_tokens(self, context_tokens: int) -> float:
        return context_tokens * _USABLE_CONTEXT - self.output_tokens

    def for_agent(self, context_tokens: int, results: int, big: bool = False) -> Self:
        """With the texts shrunk as far as the context demands. `big` makes one of the results the big one."""
        room = self.usable_tokens(context_tokens) - _HEAD_OVERHEAD_TOKENS - results * _ROUND_OVERHEAD_TOKENS
        wanted = self.fixed_tokens + (results - big) * self.result_tokens + big * self.big_result_tokens
        if (scale := room / wanted) >= 1:
            return self
        _require_room(min(self.fixed_tokens, self.result_tokens) * scale, context_tokens)
        return replace(
            self,
            fixed_tokens=int(self.fixed_tokens * scale),
            result_tokens=int(self.result_tokens * scale),
            big_result_tokens=int(self.big_result_tokens * scale),
        )

    def for_chat(self, context_tokens: int, turns: int) -> Self:
        room = self.usable_tokens(context_tokens) / turns - _TURN_OVERHEAD_TOKENS
        _require_room(room, context_tokens)
        return replace(self, chat_turn_tokens=min(self.chat_turn_tokens, int(room)))

    def pause_s(self, after_tool_call: bool, rng: random.Random) -> float:
        return (self.tool_time_s if after_tool_call else self.think_time_s) * rng.uniform(0.4, 1.6)


def _require_room(tokens: float, context_tokens: int) -> None:
    if tokens < _LEAST_TOKENS:
        raise BenchError(
            f"a context of {context_tokens:,} tokens is too short; raise --max-model-len, or ask for fewer "
            "--rounds or --turns"
        )


GPU_SIZES = Sizes(
    fixed_tokens=20_000,
    result_tokens=5_000,
    rounds=10,
    big_result_tokens=50_000,
    chat_turns=(20, 60, 200),
    chat_turn_tokens=200,
    output_tokens=64,
    trace_scale=1.0,
    file_conversations=32,
    fleet_concurrency=16,
    repeats=3,
)
# A twenty-fifth of the tokens. Chats have an eighth, and the longest is left out.
CPU_SIZES = Sizes(
    fixed_tokens=800,
    result_tokens=200,
    rounds=10,
    big_result_tokens=2_000,
    chat_turns=(20, 60),
    chat_turn_tokens=25,
    output_tokens=4,
    trace_scale=0.04,
    file_conversations=4,
    fleet_concurrency=4,
    repeats=1,
)

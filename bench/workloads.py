"""The requests that the bench replays. Replies are scripted, so every arm sends the same bytes."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from bench.errors import BenchError
from bench.text import Filler

Message = dict[str, Any]
Request = dict[str, Any]

# A generous guess at what a chat template adds, for deciding what fits.
_HEAD_OVERHEAD_TOKENS = 250
_ROUND_OVERHEAD_TOKENS = 45
_TURN_OVERHEAD_TOKENS = 15
# The gateway keeps an eighth of the context for output.
_USABLE_CONTEXT = 0.85

_LOOKUP_TOOL = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Read one page of the records.",
        "parameters": {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]},
    },
}


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    step: str  # What one request is: a "round" or a "turn".
    turns: int
    requests: list[Request]


@dataclass(frozen=True)
class Sizes:
    fixed_tokens: int
    result_tokens: int
    rounds: int
    chat_turns: int
    chat_turn_tokens: int
    output_tokens: int

    def fitted(self, context_tokens: int) -> Self:
        """These sizes, with the texts shrunk as far as the context demands."""
        usable = context_tokens * _USABLE_CONTEXT - self.output_tokens
        agent_room = usable - _HEAD_OVERHEAD_TOKENS - self.rounds * _ROUND_OVERHEAD_TOKENS
        agent_scale = min(1, agent_room / (self.fixed_tokens + (self.rounds - 1) * self.result_tokens))
        chat_room = usable / self.chat_turns - _TURN_OVERHEAD_TOKENS
        fitted = replace(
            self,
            fixed_tokens=int(self.fixed_tokens * agent_scale),
            result_tokens=int(self.result_tokens * agent_scale),
            chat_turn_tokens=min(self.chat_turn_tokens, int(chat_room)),
        )
        if min(fitted.result_tokens, fitted.chat_turn_tokens) < 4:
            raise BenchError(f"a context of {context_tokens:,} tokens is too short; raise --max-model-len")
        return fitted


GPU_SIZES = Sizes(20_000, 5_000, rounds=10, chat_turns=60, chat_turn_tokens=200, output_tokens=64)
# The same agent turn at a twenty-fifth of the size.
CPU_SIZES = Sizes(800, 200, rounds=10, chat_turns=20, chat_turn_tokens=40, output_tokens=4)


def agent_turn(sizes: Sizes, filler: Filler) -> Workload:
    question_tokens = sizes.fixed_tokens // 50
    messages: list[Message] = [
        {"role": "system", "content": filler.text(sizes.fixed_tokens - question_tokens)},
        {"role": "user", "content": filler.text(question_tokens)},
    ]
    requests = []
    for page in range(1, sizes.rounds + 1):
        # The tools stay in the prompt; "none" only keeps a parser from steering the output.
        requests.append(_request(messages, sizes) | {"tools": [_LOOKUP_TOOL], "tool_choice": "none"})
        call_id = f"call{page:05}"  # Mistral's templates demand nine letters and digits.
        function = {"name": "lookup", "arguments": json.dumps({"page": page})}
        call = {"id": call_id, "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": filler.text(sizes.result_tokens)},
        ]
    description = (
        f"{sizes.fixed_tokens:,} fixed tokens, results of {sizes.result_tokens:,}, {sizes.rounds} rounds"
    )
    return Workload("Agent turn", description, "round", 1, requests)


def long_chat(sizes: Sizes, filler: Filler) -> Workload:
    question_tokens = sizes.chat_turn_tokens // 2
    messages: list[Message] = [{"role": "system", "content": "Answer each question in turn."}]
    requests = []
    for _ in range(sizes.chat_turns):
        messages.append({"role": "user", "content": filler.text(question_tokens)})
        requests.append(_request(messages, sizes))
        messages.append(
            {"role": "assistant", "content": filler.text(sizes.chat_turn_tokens - question_tokens)}
        )
    description = f"{sizes.chat_turns} turns of {sizes.chat_turn_tokens:,} tokens"
    return Workload("Long chat", description, "turn", sizes.chat_turns, requests)


def warm_up(sizes: Sizes, filler: Filler) -> Workload:
    """Takes the engine through a cold prefill and a cache hit, with text that no workload shares."""
    return replace(agent_turn(replace(sizes, rounds=2), filler), name="Warm-up")


def _request(messages: list[Message], sizes: Sizes) -> Request:
    return {
        "messages": list(messages),
        "max_tokens": sizes.output_tokens,
        "ignore_eos": True,
        "temperature": 0,
    }

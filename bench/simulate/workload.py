"""From a file to the conversations of one run, each with its time to start."""

import random
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from bench.floor import EndlessCache
from bench.records import CONVERSATIONS, MOONCAKE, open_records
from bench.simulate import traces
from bench.simulate.script import Call, Script, Workload
from bench.workloads.sizes import Sizes

# Above any block's number, so that the copies of a conversation share only their head.
_COPY_STRIDE = 1 << 40
# They differ in their pauses.
_AGENTS = 16


class Arrival(NamedTuple):
    session: str
    start_s: float
    script: Script
    copy: int

    def blocks(self, call: Call, block_tokens: int) -> Sequence[int]:
        if not self.copy:
            return call.blocks
        head_blocks, offset = call.head_tokens // block_tokens, self.copy * _COPY_STRIDE
        return [*call.blocks[:head_blocks], *[block + offset for block in call.blocks[head_blocks:]]]


def read_workload(path: Path, context_tokens: int, block_tokens: int) -> Workload:
    kind, records = open_records(path)
    if kind == CONVERSATIONS:
        # Only this format needs the gateway's prompt code, which is slow to import.
        from bench.simulate.conversations import read_conversations

        return Workload(kind, block_tokens, read_conversations(records, context_tokens, block_tokens))
    read = traces.read_mooncake if kind == MOONCAKE else traces.read_weka
    return Workload(kind, traces.BLOCK_TOKENS, read(records))


def agent_scripts(sizes: Sizes, block_tokens: int) -> list[Script]:
    """Agent turns with one system prompt. A draw makes copies of them, which share only that."""
    head_tokens, rng, scripts = sizes.fixed_tokens - sizes.fixed_tokens // 50, random.Random(0), []
    head_blocks = head_tokens // block_tokens
    for agent in range(_AGENTS):
        script = Script()
        for index in range(sizes.rounds):
            tokens = sizes.fixed_tokens + index * (sizes.result_tokens + sizes.output_tokens)
            blocks = [n if n < head_blocks else (agent + 1) << 32 | n for n in range(tokens // block_tokens)]
            call = Call(
                blocks, tokens, sizes.output_tokens, sizes.pause_s(True, rng), index < sizes.rounds - 1
            )
            call = call._replace(head="agent", head_tokens=head_tokens)
            script.append(
                call._replace(parent=index - 1, warm_tokens=script[-1].prompt_tokens) if script else call
            )
        scripts.append(script)
    return scripts


def within(scripts: Sequence[Script], context_tokens: int) -> list[Script]:
    """Each up to its first call that is too long."""
    kept = (
        list(takewhile(lambda call: call.prompt_tokens + call.output_tokens <= context_tokens, script))
        for script in scripts
    )
    return [script for script in kept if script]


def hurried(scripts: Sequence[Script], longest_pause_s: float) -> list[Script]:
    return [[call._replace(pause_s=min(call.pause_s, longest_pause_s)) for call in each] for each in scripts]


def draw(scripts: Sequence[Script], conversations: int, window_s: float, seed: int) -> list[Arrival]:
    """In a random order, at random times. A larger draw with the same seed holds the smaller one."""
    rng = random.Random(seed)
    order = rng.sample(scripts, len(scripts))
    return [
        Arrival(
            f"{seed}.{number}", rng.uniform(0, window_s), order[number % len(order)], number // len(order)
        )
        for number in range(conversations)
    ]


def floor_tokens(arrivals: Sequence[Arrival], block_tokens: int) -> int:
    cache = EndlessCache(block_tokens)
    return sum(
        cache.prefill_blocks(arrival.blocks(call, block_tokens), call.prompt_tokens)
        for arrival in arrivals
        for call in arrival.script
    )

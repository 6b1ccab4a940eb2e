"""From a file to the conversations of one run, each with its time to start."""

import random
from collections.abc import Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw

from bench.errors import BenchError
from bench.simulate import traces
from bench.simulate.records import records
from bench.simulate.script import Call, Script, Workload

# Above any block's number, so that the copies of a conversation share only their head.
_COPY_STRIDE = 1 << 40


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
    """The format is told from the first record's fields."""
    rest = records(path)
    if (first := next(rest, None)) is None:
        raise BenchError(f"{path} is empty")
    fields, every = first.read(dict[str, Raw]), chain([first], rest)
    if "input_length" in fields:
        return Workload("Mooncake trace", traces.BLOCK_TOKENS, traces.read_mooncake(every))
    if "requests" in fields:
        return Workload("WEKA trace", traces.BLOCK_TOKENS, traces.read_weka(every))
    if "messages" in fields:
        # Only this format needs the gateway's prompt code, which is slow to import.
        from bench.simulate.conversations import read_conversations

        return Workload(
            "conversations", block_tokens, read_conversations(every, context_tokens, block_tokens)
        )
    raise BenchError(f"{first.place}: expected `input_length` (Mooncake), `requests` (WEKA) or `messages`")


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
    """What one endless cache would prefill."""
    seen, tokens = set[int](), 0
    for arrival in arrivals:
        for call in arrival.script:
            blocks = arrival.blocks(call, block_tokens)
            hits = sum(map(seen.__contains__, blocks[: (call.prompt_tokens - 1) // block_tokens]))
            tokens += call.prompt_tokens - hits * block_tokens
            seen.update(blocks[hits:])
    return tokens

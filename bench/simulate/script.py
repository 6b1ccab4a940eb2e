"""A conversation as the simulator plays it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Call(NamedTuple):
    # A number for each full block, which stands for that block and all before it.
    blocks: Sequence[int]
    prompt_tokens: int
    output_tokens: int
    # From the previous answer to this call: a tool's time, or the user's.
    pause_s: float
    calls_tool: bool
    # The index of the call that this one continues, and how much of that prompt it starts with.
    parent: int | None = None
    warm_tokens: int = 0
    head: Hashable = b""
    head_tokens: int = 0
    # What the gateway's default policy took from the request, so that it fits the context.
    removed_tokens: int = 0


# One client's calls, side requests and sub-agents included. Each follows the answer to the one before.
Script = list[Call]


class Workload(NamedTuple):
    kind: str
    block_tokens: int
    scripts: list[Script]


def removed_share(scripts: Sequence[Script]) -> float:
    """Of the tokens of their requests."""
    removed = sum(call.removed_tokens for script in scripts for call in script)
    return removed / (removed + sum(call.prompt_tokens for script in scripts for call in script))


def shared_blocks(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(map(int.__eq__, one, other))

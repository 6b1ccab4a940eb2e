"""A trace's calls as chat requests: each block stands for some text, so prefixes are shared as they were."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.simulate import script as traced
from bench.simulate.traces import BLOCK_TOKENS
from bench.workloads.model import Call, Message, lookup_round, text_message
from bench.workloads.source import Source

# A generous guess at what a reply, a tool call and their markup add.
_EXCHANGE_OVERHEAD_TOKENS = 45


class _Part(NamedTuple):
    """Messages that hold the blocks up to `end`."""

    end: int
    messages: list[Message]


def traced_calls(script: traced.Script, source: Source) -> Iterator[Call]:
    """Up to the first that outgrows the context. A trace gives no hash for a prompt's last, partial block."""
    sizes, prompts = source.sizes, list[list[_Part]]()
    block_tokens = max(1, round(BLOCK_TOKENS * sizes.trace_scale))

    def text(blocks: Sequence[int], index: int) -> str:
        pieces = [source.filler("block", block).text(block_tokens) for block in blocks]
        return " ".join(pieces) or source.filler("short", script[0].prompt_tokens, index).text(block_tokens)

    def parts_of(index: int, call: traced.Call) -> list[_Part]:
        parts, after_tool_call = list[_Part](), False
        if call.parent is not None:
            shared = call.warm_tokens // BLOCK_TOKENS
            parts = [part for part in prompts[call.parent] if part.end <= shared]
            after_tool_call = script[call.parent].calls_tool
        if not parts:
            head = call.blocks[: call.head_tokens // BLOCK_TOKENS]
            parts = [_Part(len(head), [text_message("system", text(head, index) if head else "Answer.")])]
        new = text(call.blocks[parts[-1].end :], index)
        if len(parts) == 1:
            messages = [text_message("user", new)]
        elif after_tool_call:
            messages = lookup_round([new], len(parts))
        else:
            messages = [text_message("assistant", "Done."), text_message("user", new)]
        return [*parts, _Part(len(call.blocks), messages)]

    for index, call in enumerate(script):
        prompts.append(parts := parts_of(index, call))
        output_tokens = max(1, round(call.output_tokens * sizes.trace_scale))
        tokens = len(call.blocks) * block_tokens + len(parts) * _EXCHANGE_OVERHEAD_TOKENS + output_tokens
        if tokens > sizes.usable_tokens(source.context_tokens):
            return
        messages = [message for part in parts for message in part.messages]
        # A trace's pauses run to hours.
        pause_s = min(call.pause_s, 2 * sizes.think_time_s) if index else 0.0
        yield Call(messages, (), output_tokens, pause_s, not call.calls_tool)

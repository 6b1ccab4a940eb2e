"""A chat template, and an endless prefix cache of what it renders."""

import json
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import lru_cache

from bench.workloads.model import INSTRUCTIONS, Message, Tool, text_of

BLOCK_TOKENS = 32
_OPENING = "<|im_start|>assistant\n"


def rendered(messages: Sequence[Message], tools: Sequence[Tool] | None) -> list[str]:
    """ChatML as Qwen has it, a piece for each message. Each opens with a special token, so counts add up."""
    pieces = [(message["role"], _body(message)) for message in messages]
    if tools:
        system = [pieces.pop(0)[1]] if pieces and pieces[0][0] in INSTRUCTIONS else []
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        pieces.insert(0, ("system", "\n\n".join([*system, f"<tools>\n{listing}\n</tools>"])))
    spoken = (
        f"<|im_start|>{'user' if role == 'tool' else role}\n{body}<|im_end|>\n" for role, body in pieces
    )
    return [*spoken, _OPENING]


def _body(message: Message) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{text_of(message)}\n</tool_response>"
    calls = (call["function"] for call in message.get("tool_calls") or ())
    return text_of(message) + "".join(
        f'\n<tool_call>\n{{"name": "{call["name"]}", "arguments": {call["arguments"]}}}\n</tool_call>'
        for call in calls
    )


class _Node:
    def __init__(self) -> None:
        self.children: dict[str, _Node] = {}
        # The children's texts in order, so that the one most like a new text is its neighbour.
        self.ordered: list[str] = []


class EndlessCache:
    """A tree of the pieces of every prompt so far. As in vLLM, only whole blocks are cached."""

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count, self._root = count, _Node()

    def prefill(self, pieces: Sequence[str]) -> int:
        """Store a prompt, and give how many of its tokens were cached. The last one never is."""
        node, shared_tokens, tokens = self._root, 0, sum(map(self._count, pieces))
        for piece in pieces:
            if piece in node.children:
                shared_tokens += self._count(piece)
            else:
                at = bisect(node.ordered, piece)
                alike = (_shared_start(piece, other) for other in node.ordered[max(0, at - 1) : at + 1])
                shared_tokens += self._count(max(alike, key=len, default=""))
                node.ordered.insert(at, piece)
                node.children[piece] = _Node()
            node = node.children[piece]
        return min(shared_tokens, tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS


def _shared_start(one: str, other: str) -> str:
    return one[: bisect(range(len(one)), False, key=lambda end: one[: end + 1] != other[: end + 1])]


def remembering(count: Callable[[str], int]) -> Callable[[str], int]:
    """Each call of a conversation repeats nearly all of the one before."""
    return lru_cache(maxsize=2**14)(count)

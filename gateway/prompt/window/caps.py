"""How many tokens each tool result may keep."""

from collections.abc import Mapping, Sequence
from math import inf

from gateway.prompt.window.limits import Limits
from gateway.protocol.message import Message

# Enough for the notice and a glimpse, however many results share a round.
MIN_RESULT_TOKENS = 100


def fair_level(sizes: Sequence[float], total: float) -> float:
    """The highest limit at which the sizes, each held to it, fit in `total`."""
    for settled, size in enumerate(sorted(sizes)):
        share = total / (len(sizes) - settled)
        if size > share:
            return share
        total -= size
    return inf


def result_allowances(history: Sequence[Message], limits: Limits) -> dict[int, int]:
    """By position, the tokens allowed to each result that is over a cap of its policy.

    That depends on its own round alone, so it never changes.
    """
    if (least_cap := min(limits.result_tokens, limits.round_tokens)) == inf:
        return {}
    rounds: list[dict[int, int]] = []
    for index, message in enumerate(history):
        if message.role == "tool":
            if not rounds or index - 1 not in rounds[-1]:
                rounds.append({})
            rounds[-1][index] = message.text_tokens
    allowances = {}
    for sizes in rounds:
        if sum(sizes.values()) > least_cap:
            allowances.update(shared_allowances(sizes, limits.result_tokens, limits.round_tokens))
    return allowances


def shared_allowances(sizes: Mapping[int, int], result_tokens: float, round_tokens: float) -> dict[int, int]:
    """Of one round's results, small ones stay whole, and large ones share the rest."""
    level = fair_level([min(size, result_tokens) for size in sizes.values()], round_tokens)
    cap = max(MIN_RESULT_TOKENS, min(level, result_tokens))
    return {index: int(cap) for index, size in sizes.items() if size > cap}

"""How many tokens each tool result may keep. It depends on its own round alone, so it never changes."""

from collections.abc import Sequence
from itertools import groupby
from math import inf

from gateway.conversation.message import Message
from gateway.prompt.limits import Limits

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
    """By position, the tokens allowed to each result that is over a cap."""
    allowances = {}
    for is_result, run in groupby(enumerate(history), key=lambda entry: entry[1].role == "tool"):
        if is_result:
            sizes = {index: message.text_tokens for index, message in run}
            level = fair_level(
                [min(size, limits.result_tokens) for size in sizes.values()], limits.round_tokens
            )
            cap = max(MIN_RESULT_TOKENS, min(level, limits.result_tokens))
            allowances.update({index: int(cap) for index, size in sizes.items() if size > cap})
    return allowances

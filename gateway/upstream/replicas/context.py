"""The context that a model's caps and cuts derive from. When it moves, every cut moves. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

# An engine that fits its context to its memory finds a little more or less at each start.
_TOLERANCE = 1 / 16
# How long a replica with a shorter context than the others is expected back.
HOLD_S = 3600.0


class Context(NamedTuple):
    tokens: int
    # The fleet when a replica last had about that context: the longest in it, its size, and the time.
    longest_tokens: int
    replicas: int
    seen_s: float


def settled(before: Context | None, lengths: Sequence[int], now_s: float) -> Context:
    """`lengths` has the context of each replica that is known now."""
    now = Context(min(lengths), max(lengths), len(lengths), now_s)
    if before is None or now.tokens < before.tokens * (1 - _TOLERANCE):
        return now
    if now.tokens <= before.tokens * (1 + _TOLERANCE):
        return now._replace(tokens=before.tokens)
    # Those that are left are the ones that it served beside, and none has taken its place.
    is_away = now.tokens <= before.longest_tokens * (1 + _TOLERANCE) and now.replicas < before.replicas
    return before if is_away and now_s - before.seen_s < HOLD_S else now

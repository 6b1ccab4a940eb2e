"""A policy's shares as numbers, for one model and one head."""

from dataclasses import dataclass
from functools import lru_cache
from math import inf
from operator import gt, sub
from typing import NamedTuple

from gateway.prompt.policy import Policy

MIN_CAP_TOKENS = 1000


class Size(NamedTuple):
    tokens: float = inf
    messages: float = inf
    chars: float = inf
    turns: float = inf

    def exceeds(self, bound: "Size") -> bool:
        return any(map(gt, self, bound))

    def less(self, other: "Size") -> "Size":
        return Size(*map(sub, self, other))


@dataclass(frozen=True, slots=True)
class Limits:
    # Crossing the ceiling causes a cut, which goes down to the mark.
    ceiling: Size
    mark: Size
    # The ceiling after the first cut.
    later_ceiling: Size
    # The most history that fits beside a summary, and the least that a cut leaves it to grow by.
    full_tokens: int
    growth_tokens: int
    result_tokens: float
    round_tokens: float
    # Whether a round that does not fit is capped.
    may_cap: bool
    # A longer user message is a document.
    document_tokens: int
    # What a cut spares for the task, and for each of old system messages and old steering.
    task_tokens: int
    standing_tokens: int
    # For the summary, which the room allows for, and for its list of calls, which counts as history.
    summary_tokens: int
    calls_tokens: int
    # For the names in one placeholder.
    max_names_tokens: int
    # Their results are never cleared.
    kept_tools: frozenset[str] = frozenset()

    def names_tokens(self, result_tokens: int) -> int:
        return min(self.max_names_tokens, result_tokens // 3)


def fit_tokens(context_tokens: int) -> int:
    """The longest prompt that fits: it leaves a little for the answer."""
    return context_tokens - context_tokens // 32


@lru_cache(1024)
def limits_for(policy: Policy, context_tokens: int, output_reserve: float, head_tokens: int) -> Limits:
    summary_tokens = min(512, max(96, context_tokens // 16))
    note_tokens = min(128, context_tokens // 32)
    input_limit = int(context_tokens * (1 - output_reserve))
    # A head that fills the input limit still leaves some context; history and output then share it.
    room = max(
        input_limit - head_tokens - summary_tokens - note_tokens, (context_tokens - head_tokens) // 2, 1
    )
    mark_tokens, full_tokens = int(room * policy.cut_to), fit_tokens(context_tokens) - head_tokens

    def cap(share: float | None) -> float:
        return max(MIN_CAP_TOKENS, int(room * share)) if share else inf

    ceiling = Size(
        full_tokens if policy.cut_at is None else room * policy.cut_at or inf,
        policy.max_messages or inf,
        policy.max_chars or inf,
        policy.max_turns or inf,
    )
    kept_turns = (policy.keep_turns or int(policy.max_turns * policy.keep)) if policy.max_turns else inf
    return Limits(
        ceiling=ceiling,
        mark=Size(
            inf if policy.cut_at == 0 else mark_tokens,
            ceiling.messages * policy.keep,
            ceiling.chars * policy.keep,
            # And the turn that is opening.
            kept_turns + 1,
        ),
        later_ceiling=ceiling._replace(
            tokens=room if policy.cut_at is None else ceiling.tokens,
            turns=kept_turns + policy.every_turns if policy.every_turns else ceiling.turns,
        ),
        full_tokens=full_tokens - summary_tokens,
        growth_tokens=context_tokens // 32,
        result_tokens=cap(policy.result_cap),
        round_tokens=cap(policy.round_cap),
        may_cap=policy.may_cap,
        document_tokens=context_tokens // 4,
        task_tokens=max(128, mark_tokens * 2 // 3),
        standing_tokens=mark_tokens // 8,
        summary_tokens=summary_tokens,
        calls_tokens=mark_tokens // 6,
        max_names_tokens=mark_tokens // 32,
    )

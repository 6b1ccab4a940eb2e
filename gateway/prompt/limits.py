"""A policy's shares as numbers, for one model and one head."""

from dataclasses import dataclass
from math import inf
from operator import gt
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


@dataclass(frozen=True, slots=True)
class Limits:
    # Crossing the ceiling causes a cut, which goes down to the mark.
    ceiling: Size
    mark: Size
    # The ceiling once turns have been dropped.
    later_ceiling: Size
    result_tokens: float
    round_tokens: float
    # What a cut spares for the task, and for each of old system messages and old steering.
    task_tokens: int
    standing_tokens: int
    summary_tokens: int


def limits_for(policy: Policy, context_tokens: int, output_reserve: float, head_tokens: int) -> Limits:
    summary_tokens = min(512, max(96, context_tokens // 16))
    note_tokens = min(128, context_tokens // 32)
    input_limit = int(context_tokens * (1 - output_reserve))
    # A head that fills the input limit still leaves some context; history and output then share it.
    room = max(
        input_limit - head_tokens - summary_tokens - note_tokens, (context_tokens - head_tokens) // 2, 1
    )
    mark_tokens = int(room * policy.cut_to)

    def cap(share: float) -> float:
        return max(MIN_CAP_TOKENS, int(room * share)) if share else inf

    ceiling = Size(
        room * policy.cut_at or inf,
        policy.max_messages or inf,
        policy.max_chars or inf,
        policy.max_turns or inf,
    )
    kept_turns = (policy.keep_turns or int(policy.max_turns * policy.keep)) if policy.max_turns else inf
    return Limits(
        ceiling=ceiling,
        mark=Size(
            mark_tokens if policy.cut_at else inf,
            ceiling.messages * policy.keep,
            ceiling.chars * policy.keep,
            # And the turn that is opening.
            kept_turns + 1,
        ),
        later_ceiling=ceiling._replace(turns=kept_turns + policy.every_turns)
        if policy.every_turns
        else ceiling,
        result_tokens=cap(policy.result_cap),
        round_tokens=cap(policy.round_cap),
        task_tokens=max(128, mark_tokens * 2 // 3),
        standing_tokens=mark_tokens // 8,
        summary_tokens=summary_tokens,
    )

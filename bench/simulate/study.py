"""Runs of several policies on the same conversations, and the figures that compare them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from bench.capacity import last_passing
from bench.errors import BenchError
from bench.simulate.profile import Profile
from bench.simulate.run import Run, Timings, TooSlow
from bench.simulate.script import Script
from bench.simulate.workload import Arrival, draw, floor_tokens

# The search for a capacity stops this near to it, or at this multiple of where it began.
_CAPACITY_PRECISION, _CAPACITY_REACH = 0.05, 64


class Figures(Struct, frozen=True):
    policy: str
    conversations: int
    calls: int
    kv_tokens: int
    cached_share: float
    # Tokens not prefilled, over those that one endless cache would not prefill.
    reuse_share: float
    excess_prefill: float
    mean_turn_s: float
    p95_turn_s: float
    # From a call to its first token, wherever it waited.
    longest_wait_s: float
    held_calls: int
    longest_hold_s: float
    refusals: int
    preemptions: int
    done_s: float


@dataclass(frozen=True)
class Study:
    scripts: Sequence[Script]
    profile: Profile
    replicas: int
    window_s: float
    seed: int
    # If set, KV memory is sized so that the conversations' final sizes sum to this many times the fleet's.
    pressure: float | None = None
    # If set, when the replicas begin to be replaced, one after another.
    rollout_s: float | None = None

    def within(self, turn_limit_s: float, policy: str, conversations: int) -> Figures | None:
        """The run, if its 95th-percentile turn is within the limit."""
        try:
            figures = self.run(policy, conversations, turn_limit_s)
        except TooSlow:
            return None
        return figures if figures.p95_turn_s <= turn_limit_s else None

    def run(self, policy: str, conversations: int, turn_limit_s: float | None = None) -> Figures:
        profile, arrivals = self.profile, draw(self.scripts, conversations, self.window_s, self.seed)
        if self.pressure:
            profile = replace(profile, kv_tokens=self._kv_tokens_for(arrivals, self.pressure))
        timings = Run(policy, self.replicas, profile, self.rollout_s).play(arrivals, turn_limit_s)
        return _figures(policy, conversations, profile, timings, floor_tokens(arrivals, profile.block_tokens))

    def _kv_tokens_for(self, arrivals: Sequence[Arrival], pressure: float) -> int:
        sizes = [max(call.prompt_tokens + call.output_tokens for call in each.script) for each in arrivals]
        heads = Counter((each.script[-1].head, each.script[-1].head_tokens) for each in arrivals)
        # A replica holds one copy of a head.
        shared = sum(tokens * max(0, count - self.replicas) for (_, tokens), count in heads.items())
        kv_tokens = round((sum(sizes) - shared) / pressure / self.replicas)
        if kv_tokens < max(sizes) + self.profile.block_tokens:
            raise BenchError(
                f"that pressure leaves a replica {kv_tokens:,} tokens, and one call needs {max(sizes):,}: "
                "lower --pressure or raise --conversations"
            )
        return kv_tokens


def capacity(run: Callable[[int], Figures], turn_limit_s: float, start: int) -> Figures | None:
    """The run with the most conversations whose 95th-percentile turn is within the limit."""
    run, most = cache(run), start * _CAPACITY_REACH
    found = last_passing(
        lambda count: run(count).p95_turn_s <= turn_limit_s, start, most, _CAPACITY_PRECISION
    )
    if found == most:
        raise BenchError(f"{most:,} conversations still meet {turn_limit_s:g} s; raise --conversations")
    return run(found) if found else None


def _figures(policy: str, conversations: int, profile: Profile, timings: Timings, floor: int) -> Figures:
    turns_s, sent, prefilled = sorted(timings.turns_s), timings.sent_tokens, timings.prefilled_tokens
    return Figures(
        policy=policy,
        conversations=conversations,
        calls=len(timings.first_tokens_s),
        kv_tokens=profile.kv_tokens,
        cached_share=timings.cached_tokens / sent,
        reuse_share=max(0, sent - prefilled) / (sent - floor) if sent > floor else 1.0,
        excess_prefill=prefilled / floor,
        mean_turn_s=fmean(turns_s),
        p95_turn_s=turns_s[math.ceil(0.95 * len(turns_s)) - 1],
        longest_wait_s=max(timings.first_tokens_s),
        held_calls=len(timings.holds_s),
        longest_hold_s=max(timings.holds_s, default=0.0),
        refusals=timings.refusals,
        preemptions=timings.preemptions,
        done_s=timings.done_s,
    )

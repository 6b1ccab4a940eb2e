"""What an acceptance run launches and plays, and at what size. No I/O."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.measure.arms import CACHE_OFF, STICKY, WARMLINE
from bench.workloads.sizes import CPU_SIZES, GPU_SIZES, Sizes

DEFAULT, TIER, NO_TIER = LAUNCHES = ("default", "tier", "no-tier")
CACHE_FLAG = "--kv-cache-memory-bytes"
METER = "Meter"
TURN, CLOCK = "Agent turn", "Agent turn, clock"
WITH_TIER, WITHOUT_TIER = "Agents with a RAM tier", "Agents without a RAM tier"

# For each replica. Their last prompts come to that multiple of its cache.
AGENTS, CACHE_MULTIPLE = 12, 2.3
# The tier must hold them all, with what the chat template adds.
LEAST_TIER_MULTIPLE = 3.5
# That an engine with a bounded cache runs at once.
MOST_CALLS = 32

_MIB = 2**20
# Its default tier is 32 GiB, which most hosts can spare and pin within a minute.
_MOST_CACHE_BYTES = 8 * 2**30


class Play(NamedTuple):
    """One arm on one workload."""

    launch: str
    workload: str
    arm: str

    def __str__(self) -> str:
        return f"{self.workload}: {self.arm}"


CACHE_IS_OFF, CACHE_IS_ON = Play(DEFAULT, TURN, CACHE_OFF), Play(DEFAULT, TURN, WARMLINE)
CLOCK_DIRECT, CLOCK_GATEWAY = Play(DEFAULT, CLOCK, STICKY), Play(DEFAULT, CLOCK, WARMLINE)
TIER_DIRECT, TIER_GATEWAY = Play(TIER, WITH_TIER, STICKY), Play(TIER, WITH_TIER, WARMLINE)
PLAIN_DIRECT, PLAIN_GATEWAY = Play(NO_TIER, WITHOUT_TIER, STICKY), Play(NO_TIER, WITHOUT_TIER, WARMLINE)
PLAYS = (
    *(CACHE_IS_OFF, CACHE_IS_ON, CLOCK_DIRECT, CLOCK_GATEWAY),
    *(TIER_DIRECT, TIER_GATEWAY, PLAIN_DIRECT, PLAIN_GATEWAY),
)


@dataclass(frozen=True)
class Scale:
    sizes: Sizes
    # Of the cache that the agents outgrow. The time that they take grows with it.
    most_cache_tokens: int
    # The known load: so many uncached prompts at once keep an engine's queue from running empty.
    load_calls: int
    load_tokens: int
    # Its bursts and rests last a few of these.
    load_unit_s: float


FULL = Scale(replace(GPU_SIZES, repeats=1), 100_000, load_calls=8, load_tokens=4_000, load_unit_s=1.0)
SMALL = Scale(CPU_SIZES, 6_000, load_calls=4, load_tokens=200, load_unit_s=0.6)


def cache_bounds(scale: Scale, default_bytes: int | None, default_tokens: int | None) -> list[int]:
    """The bytes of the cache to outgrow, then smaller ones for a host with little RAM.

    `default_bytes` is the launcher's estimate of the default cache, which is on the high side.
    """
    limits = [_MOST_CACHE_BYTES]
    if default_bytes:
        limits.append(default_bytes // 2)
    if default_bytes and default_tokens:
        limits.append(default_bytes * scale.most_cache_tokens // default_tokens)
    return [max(1, min(limits) // share // _MIB) * _MIB for share in (1, 2, 4)]

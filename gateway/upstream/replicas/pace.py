"""Find the replicas that decode far more slowly than their peers. No I/O; the clock is an argument."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf
from statistics import median_low

# A shorter answer is mostly fixed work.
TIMED_TOKENS = 8
_KEPT_SAMPLES, _LEAST_SAMPLES = 4, 3
# A full batch or a long context alone can slow a sound replica by less than this.
_SLOW_FACTOR = 4.0
# From here on, a conversation gains more by moving than its cache is worth.
_UNFIT_FACTOR = 10.0
# Differences below this are noise, and no reader would notice them.
_LEAST_SLOW_TOKEN_S = 0.005


@dataclass(slots=True)
class Pace:
    # How many times as long as its peers it takes for a token, if that is too long, and else 1.
    slowness: float = 1.0
    # When it was last sent a trial call to time.
    timed_s: float = -inf
    # Seconds a token, by call. A leader hears of its own calls twice.
    samples: dict[str, float] = field(default_factory=dict)

    @property
    def fault(self) -> str | None:
        return "it decodes far more slowly than its peers" if self.slowness > 1 else None

    @property
    def is_unfit(self) -> bool:
        return self.slowness >= _UNFIT_FACTOR

    @property
    def worst_token_s(self) -> float | None:
        return max(self.samples.values(), default=None)

    def observe(self, call: str, token_s: float) -> None:
        self.samples[call] = token_s
        if len(self.samples) > _KEPT_SAMPLES:
            del self.samples[next(iter(self.samples))]


def compare(peers: Collection[Pace]) -> None:
    """Each is judged by its best recent call, since a slow client or a queue only ever adds time."""
    usual = [median_low(pace.samples.values()) for pace in peers if pace.samples]
    usual_s = median_low(usual) if usual else inf
    for pace in peers:
        token_s = min(pace.samples.values()) if len(pace.samples) >= _LEAST_SAMPLES else 0
        is_slow = token_s > max(_SLOW_FACTOR * usual_s, _LEAST_SLOW_TOKEN_S)
        pace.slowness = token_s / usual_s if is_slow else 1.0

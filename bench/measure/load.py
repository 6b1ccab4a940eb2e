"""How many conversations run, and when each starts."""

import math
import random
from itertools import accumulate

from msgspec import Struct

_RATE_WINDOW_S, _LEAST_ARRIVALS = 60, 8


class Load(Struct, frozen=True, omit_defaults=True):
    """Either a closed loop of `concurrency` clients, or arrivals at `rate` conversations a second."""

    concurrency: int | None = None
    rate: float | None = None
    # With a concurrency of 1: the conversations that take turns to make the one call in flight.
    open: int | None = None
    # With a concurrency of 1: whether its pauses are waited for, so that a gateway can work in them.
    pauses: bool = False

    @property
    def level(self) -> float:
        return self.rate or self.concurrency or 0

    @property
    def is_serial(self) -> bool:
        """Whether the engines only ever work on the one call that is being timed."""
        return self.concurrency == 1 and not self.pauses

    @property
    def at_once(self) -> int:
        """The conversations that are open together, or 0 at a rate."""
        return self.open or self.concurrency or 0

    @property
    def conversations(self) -> int:
        """Enough to keep the load up for a while."""
        if self.rate:
            return max(_LEAST_ARRIVALS, math.ceil(self.rate * _RATE_WINDOW_S))
        return 2 * self.at_once

    def starts_s(self, conversations: int, seed: int) -> list[float]:
        """At a rate they are a Poisson process. In a closed loop each starts as soon as a client is free."""
        rng = random.Random(seed)
        gaps_s = (rng.expovariate(self.rate) if self.rate else 0.0 for _ in range(conversations - 1))
        return list(accumulate(gaps_s, initial=0.0))

    def __str__(self) -> str:
        if self.rate:
            return f"{self.rate:g} conversations a second"
        if self.open:
            return f"{self.open} conversations open, one call at a time"
        if self.pauses:
            return "one call at a time, with the pauses"
        return "one call at a time" if self.is_serial else f"{self.concurrency} conversations at once"


SERIAL, PAUSING = Load(concurrency=1), Load(concurrency=1, pauses=True)

"""How fast a replica writes each of its answers, by its own counters. No I/O; the clock is an argument."""

from dataclasses import dataclass

# For a server that has no counters, or has had no call yet. Most are faster.
_ASSUMED_TOKENS_PER_S = 20.0
_HALF_LIFE_S = 5.0


@dataclass(slots=True)
class DecodeRate:
    _reading: tuple[int, int, float] | None = None
    # Of late: the tokens that it generated, and the time that its calls were open, summed over them.
    _tokens: float = 0.0
    _open_s: float = 0.0

    @property
    def tokens_per_s(self) -> float:
        return self._tokens / self._open_s if self._open_s else _ASSUMED_TOKENS_PER_S

    def counted(self, generated_tokens: int, busy_calls: int, now_s: float) -> None:
        before, self._reading = self._reading, (generated_tokens, busy_calls, now_s)
        if before is None:
            return
        tokens, calls, seconds = generated_tokens - before[0], (busy_calls + before[1]) / 2, now_s - before[2]
        # A count that falls is a restart, and an idle time says nothing.
        if tokens > 0 or (tokens == 0 and calls):
            kept = 0.5 ** (seconds / _HALF_LIFE_S)
            self._tokens = kept * self._tokens + tokens
            self._open_s = kept * self._open_s + seconds * max(1, calls)

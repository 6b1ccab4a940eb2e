"""How much a replica's cache holds and how fast it fills, corrected by its responses."""

import math
from dataclasses import dataclass

from gateway.schedule.request import SchedulingRequest

# Counts are in whole blocks and a template may re-render a reply, so a small shortfall is no miss.
_SLACK_TOKENS, _SLACK_SHARE = 512, 0.1
_CORRECTION_GAIN, _CORRECTION_FADING = 0.25, 0.01
# In rounds of every agent's growth, and at most as a share of the cache. The margin lasts until the youngest
# has come back and can yield. The headroom lets a call that waited stay long enough to pay for its prefill.
_MARGIN_ROUNDS, _MARGIN_SHARE = 2, 0.15
_HEADROOM_ROUNDS, _HEADROOM_SHARE = 10, 0.3
_LEAST_CORRECTION, _MOST_CORRECTION = 0.25, 4.0
_MOVED_GAIN = 0.25


def _blend(mean: float, sample: float) -> float:
    return mean + 0.05 * (sample - mean)


@dataclass(slots=True)
class Capacity:
    """In the gateway's tokens, which may be estimates."""

    reported_tokens: int | None = None
    tokens: float = math.inf
    # What one answer takes, and what a round of a tool loop adds in all.
    output_tokens: float = 0.0
    round_tokens: float = 0.0
    # The share of moves that found their cache. No metric says whether a disk tier is shared.
    moved_hits: float = 1.0
    # Below 1 where others use the replica too; above where conversations share more than their heads.
    _correction: float = 1.0
    _per_engine_token: float = 1.0

    def report(self, tokens: int | None) -> None:
        self.reported_tokens = tokens
        self._update()

    def counted(self, engine_tokens: int | None) -> float:
        """A size that the engine gives, as the gateway would count it. An unknown one is endless."""
        return (engine_tokens or math.inf) * self._per_engine_token

    def output_of(self, request: SchedulingRequest) -> int:
        return round(min(self.output_tokens, request.max_output_tokens or math.inf)) * request.sequences

    def margin_tokens(self, agents: int) -> float:
        return min(_MARGIN_ROUNDS * agents * self.round_tokens, _MARGIN_SHARE * self.tokens)

    def headroom_tokens(self, agents: int) -> float:
        return min(_HEADROOM_ROUNDS * agents * self.round_tokens, _HEADROOM_SHARE * self.tokens)

    def saw_prompt(self, counted_tokens: int, engine_tokens: int) -> None:
        # A long prompt says more than a short one, which is mostly template.
        weight = 0.2 * min(1.0, engine_tokens / 4096)
        ratio = min(2.0, max(0.5, counted_tokens / engine_tokens))
        self._per_engine_token += weight * (ratio - self._per_engine_token)
        self._update()

    def saw_output(self, tokens: int) -> None:
        self.output_tokens = _blend(self.output_tokens, tokens)

    def saw_round(self, tokens: int) -> None:
        self.round_tokens = _blend(self.round_tokens or tokens, tokens)

    def saw_cached(self, expected_tokens: int, found_tokens: int, hit_before: bool) -> bool:
        """Whether the cache held what was expected. A client that never hits says nothing of its size."""
        surprise = found_tokens - expected_tokens
        slack = _SLACK_TOKENS + _SLACK_SHARE * expected_tokens
        if surprise > slack or (surprise < -slack and hit_before):
            corrected = self._correction * (1 + _CORRECTION_GAIN * surprise / self.tokens)
            self._correction = min(_MOST_CORRECTION, max(_LEAST_CORRECTION, corrected))
        else:
            self._correction += _CORRECTION_FADING * (1 - self._correction)
        self._update()
        return surprise >= -slack

    def saw_moved(self, expected_tokens: int, found_tokens: int) -> None:
        """A conversation came from another replica, and looked for itself in the disk tier."""
        if expected_tokens > _SLACK_TOKENS:
            self.moved_hits += _MOVED_GAIN * ((2 * found_tokens > expected_tokens) - self.moved_hits)

    def _update(self) -> None:
        self.tokens = self.counted(self.reported_tokens) * self._correction

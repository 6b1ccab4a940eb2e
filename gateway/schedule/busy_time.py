"""Divide the time that a replica has any call running among those calls.

A prefill fills an engine's steps, so a call has the replica to itself for its modelled prefill time, in the
order of arrival. The rest of the time is decoding, which the running calls share. No second is given twice.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gateway.schedule.cost import ATTENTION_TOKENS

# A smaller error in the expected prefill is not worth a pass over the other calls.
_LEAST_CORRECTION_S = 0.005


class _Shared(NamedTuple):
    """Running totals of the time in which no prefill ran."""

    passed_s: float = 0.0
    per_weight_s: float = 0.0


@dataclass(slots=True, eq=False)
class Share:
    """One running call's."""

    started_s: float
    weight: float
    # Of its expected prefill.
    left_s: float
    # The replica's totals when the call began, and when it gave its first output.
    began: _Shared
    prefilled: _Shared | None = None
    prefill_s: float = 0.0
    # What corrections have added to its decoding.
    adjusted_s: float = 0.0


class BusyTime:
    def __init__(self) -> None:
        self._running: set[Share] = set()
        # In the order of arrival.
        self._prefilling: dict[Share, None] = {}
        self._weight = self._at_s = self._busy_s = 0.0
        self._shared = _Shared()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, expected_prefill_s: float, prompt_tokens: int, sequences: int, now_s: float) -> Share:
        self._advance(now_s)
        # Each decoded token attends to the whole prompt.
        weight = sequences * (1 + prompt_tokens / ATTENTION_TOKENS)
        share = Share(now_s, weight, expected_prefill_s, self._shared)
        self._running.add(share)
        self._prefilling[share] = None
        self._weight += share.weight
        return share

    def prefilled(self, share: Share, now_s: float) -> None:
        self._advance(now_s)
        self._prefilling.pop(share, None)
        share.prefilled = share.prefilled or self._shared

    def end(self, share: Share, prefill_s: float | None, now_s: float) -> tuple[float, float]:
        """Its seconds of prefill and of decoding. `prefill_s` is modelled from the engine's own counts."""
        self.prefilled(share, now_s)
        if prefill_s is not None and prefill_s - share.prefill_s > _LEAST_CORRECTION_S:
            self._take(share, prefill_s - share.prefill_s)
        elif prefill_s is not None and share.prefill_s - prefill_s > _LEAST_CORRECTION_S:
            self._give_back(share, share.prefill_s - prefill_s)
        decode_s = self._decode_s(share)
        self._running.remove(share)
        self._weight -= share.weight
        if not self._running:
            # Or rounding errors would add up for ever.
            self._weight, self._shared = 0.0, _Shared()
        return share.prefill_s, decode_s

    def take_busy_s(self, now_s: float) -> float:
        """Since it was last asked."""
        self._advance(now_s)
        busy_s, self._busy_s = self._busy_s, 0.0
        return busy_s

    def _advance(self, now_s: float) -> None:
        left_s, self._at_s = now_s - self._at_s, now_s
        if not self._running:
            return
        self._busy_s += left_s
        while self._prefilling and left_s > 0:
            first = next(iter(self._prefilling))
            step_s = min(left_s, first.left_s)
            first.prefill_s += step_s
            first.left_s -= step_s
            left_s -= step_s
            if first.left_s <= 0:
                del self._prefilling[first]
        passed_s, per_weight_s = self._shared
        self._shared = _Shared(passed_s + left_s, per_weight_s + left_s / self._weight)

    def _decode_s(self, share: Share) -> float:
        shared_s = share.weight * (self._shared.per_weight_s - share.began.per_weight_s)
        return max(0.0, shared_s + share.adjusted_s)

    def _take(self, share: Share, missing_s: float) -> None:
        """After an unforeseen miss, part of what passed for decoding before its first output was prefill."""
        prefilled = share.prefilled or self._shared
        if (passed_s := prefilled.passed_s - share.began.passed_s) <= 0:
            return
        part = min(1.0, missing_s / passed_s)
        for other in self._running:
            since_s = max(share.began.per_weight_s, other.began.per_weight_s)
            got_s = other.weight * max(0.0, prefilled.per_weight_s - since_s)
            taken_s = min(part * got_s, self._decode_s(other))
            other.adjusted_s -= taken_s
            share.prefill_s += taken_s

    def _give_back(self, share: Share, excess_s: float) -> None:
        """After an unforeseen hit, part of its expected prefill was decoding, by the calls that it found."""
        found = [other for other in self._running if other.started_s <= share.started_s]
        weight = sum(other.weight for other in found)
        share.prefill_s -= excess_s
        for other in found:
            other.adjusted_s += excess_s * other.weight / weight

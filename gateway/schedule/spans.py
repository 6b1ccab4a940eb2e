"""The time that overlapping calls cover, counted once."""

from typing import NamedTuple

# A call that is reported later than this many others is counted whole.
_KEPT_SPANS = 32


class Span(NamedTuple):
    start_s: float
    end_s: float

    def less(self, seconds: float) -> "Span":
        """Without an estimated part of it. An estimate that is too high still leaves a tenth."""
        return Span(self.start_s + min(seconds, 0.9 * (self.end_s - self.start_s)), self.end_s)


class Spans:
    def __init__(self) -> None:
        self._apart: list[Span] = []

    def add(self, span: Span) -> float:
        """The seconds of it that no earlier one covered."""
        apart, covered_s = [], 0.0
        for other in self._apart:
            if other.end_s < span.start_s or span.end_s < other.start_s:
                apart.append(other)
            else:
                span = Span(min(span.start_s, other.start_s), max(span.end_s, other.end_s))
                covered_s += other.end_s - other.start_s
        self._apart = [*apart, span][-_KEPT_SPANS:]
        return span.end_s - span.start_s - covered_s

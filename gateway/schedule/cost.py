"""How long a replica takes to prefill, fitted to its own responses."""

from collections.abc import Sequence
from operator import mul

from gateway.schedule.spans import Span, Spans

# The terms are scaled so that on a typical engine each costs about the same: a call's fixed work, a token
# prefilled, that token's attention to those before it, and a token decoded.
_CALL_TOKENS = 200
ATTENTION_TOKENS = 32_768
_DECODE_TOKENS = 50
# How much the fit leans on those typical ratios where its own samples say nothing.
_PRIOR_WEIGHT = 1e-4
# And at first, when it has whole answers: a few of those cannot tell prefill from the far longer decode.
_FIRST_PRIOR_WEIGHT = 0.1
# Noise can hide the cost of a prefilled token, but it is never nothing.
_LEAST_SHARES = (0.0, 0.002, 0.0, 0.0)
_FORGETTING = 0.998
_SWEEPS = 60
_TERMS = range(4)


def _terms(new_tokens: int, cached_tokens: int, decoded_tokens: int) -> tuple[float, ...]:
    attended = new_tokens * (cached_tokens + new_tokens / 2) / ATTENTION_TOKENS
    return _CALL_TOKENS, new_tokens, attended, decoded_tokens * _DECODE_TOKENS


class CostModel:
    """Non-negative least squares on relative errors, in which old samples fade."""

    def __init__(self) -> None:
        self._products = [[0.0 for _ in _TERMS] for _ in _TERMS]
        self._sums = [0.0 for _ in _TERMS]
        self._seconds = [0.0 for _ in _TERMS]
        self._samples = 0
        self._spans, self._busy_s, self._work = Spans(), 0.0, [0.0 for _ in _TERMS]
        self._scale = 1.0

    def prefill_s(self, new_tokens: int, cached_tokens: int) -> float:
        """Without the fixed work, which no cache saves. 0 before the first sample."""
        return self._scale * self._fitted_prefill_s(_terms(new_tokens, cached_tokens, 0))

    def observe(
        self, new_tokens: int, cached_tokens: int, decoded_tokens: int, span: Span, other_calls: int
    ) -> None:
        """A call that shared the engine waited for the others too, so it says less."""
        work = _terms(new_tokens, cached_tokens, decoded_tokens)
        self._busy_s = _FORGETTING * self._busy_s + self._spans.add(span)
        self._work = [_FORGETTING * before + term for before, term in zip(self._work, work, strict=True)]
        terms = [term / max(span.end_s - span.start_s, 1e-4) for term in work]
        weight = 1 / (1 + other_calls) ** 3
        for i in _TERMS:
            self._sums[i] = _FORGETTING * self._sums[i] + weight * terms[i]
            row = self._products[i]
            row[:] = [_FORGETTING * row[j] + weight * terms[i] * terms[j] for j in _TERMS]
        self._samples += 1
        if self._samples <= 32 or self._samples % 16 == 0:
            self._fit()

    def _fit(self) -> None:
        total = sum(map(sum, self._products))
        typical_s = sum(self._sums) / total
        first_weight = _FIRST_PRIOR_WEIGHT / self._samples**2 if self._work[3] else 0
        prior = max(_PRIOR_WEIGHT, first_weight) * total / min(self._samples, 1 / (1 - _FORGETTING))
        seconds = self._seconds if self._samples > 1 else [typical_s for _ in _TERMS]
        for _ in range(_SWEEPS):
            for i, row in enumerate(self._products):
                others = sum(map(mul, row, seconds)) - row[i] * seconds[i]
                best_s = (self._sums[i] - others + prior * typical_s) / (row[i] + prior)
                seconds[i] = max(_LEAST_SHARES[i] * typical_s, best_s)
        self._seconds = seconds
        # Under load each call's time holds the others' prefills too. Yet all of them fit the clock.
        fitted_s = self._fitted_prefill_s(self._work)
        self._scale = self._busy_s / fitted_s if 0 < self._busy_s < fitted_s else 1.0

    def _fitted_prefill_s(self, terms: Sequence[float]) -> float:
        return self._seconds[1] * terms[1] + self._seconds[2] * terms[2]

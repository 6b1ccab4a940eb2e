"""Whether two arms really differ, or only by as much as identical runs do."""

from collections.abc import Sequence
from typing import NamedTuple

from bench.measure.arms import DIRECT
from bench.report.model import Result

# Block rounding moves token counts by this much. A few runs can agree by chance, so times have a least too.
_LEAST_TOKEN_NOISE, _LEAST_TIME_NOISE, _UNMEASURED_TIME_NOISE = 0.02, 0.05, 0.1
_ENGINE_TIMES = ("prefill_s", "busy_s", "first_token_s")


class Difference(NamedTuple):
    # As a share of the other arm's figure, so less is negative.
    change: float
    is_real: bool


def noise(case: Sequence[Result], name: str, kind: str | None = None) -> float | None:
    """The most by which a run exceeded another of the same arm, as a share. None if no arm ran twice."""
    spreads = (each.figures(kind).get(name) for each in case if each.repeats > 1 and not each.failed_calls)
    return max((each.high / each.low - 1 for each in spreads if each and each.low > 0), default=None)


def difference(
    result: Result, base: Result, name: str, case: Sequence[Result], kind: str | None = None
) -> Difference | None:
    """None if either lacks the figure."""
    own, other = result.figures(kind).get(name), base.figures(kind).get(name)
    if not (own and other and other.mean):
        return None
    measured = noise(case, name, kind)
    least = _UNMEASURED_TIME_NOISE if measured is None else _LEAST_TIME_NOISE
    limit = max(measured or 0, _LEAST_TOKEN_NOISE if name.endswith("_tokens") else least)
    is_real = max(own.mean, other.mean) > (1 + limit) * min(own.mean, other.mean)
    # One call at a time, the same tokens are the same work, and only a router's own delay can add to it.
    may_be_delay = result.arm not in DIRECT and own.mean > other.mean
    if result.load.is_serial and (name in _ENGINE_TIMES or (name == "turn_s" and not may_be_delay)):
        tokens = difference(result, base, "prefilled_tokens", case, kind)
        is_real &= tokens is None or tokens.is_real
    return Difference(own.mean / other.mean - 1, is_real)

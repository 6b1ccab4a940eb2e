"""The search for the load at which something stops holding."""

from collections.abc import Callable


def last_passing(passes: Callable[[int], bool], start: int, most: int, precision: float = 0.0) -> int:
    """The highest number up to `most` that passes, or 0. It doubles from `start`, then halves the gap."""
    low, high, number = 0, None, min(start, most)
    while low < most and (high is None or high - low > max(1, low * precision)):
        if passes(number):
            low = number
        else:
            high = number
        number = min(most, low * 2) if high is None else (low + high) // 2
    return low

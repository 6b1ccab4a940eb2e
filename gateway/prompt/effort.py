"""Try work in place, and give up before it grows long enough to stall other calls."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# None outside `within`.
_left_bytes: ContextVar[int | None] = ContextVar("left_bytes", default=None)


class TooMuchWork(Exception):
    pass


def within(max_bytes: int, work: Callable[[], T]) -> T:
    """Raises `TooMuchWork` if it would read more new text than that. It must be safe to run again."""
    token = _left_bytes.set(max_bytes)
    try:
        return work()
    finally:
        _left_bytes.reset(token)


def spend(size_bytes: int) -> None:
    """Call this before parsing or tokenizing that much."""
    if (left_bytes := _left_bytes.get()) is not None:
        if size_bytes > left_bytes:
            raise TooMuchWork
        _left_bytes.set(left_bytes - size_bytes)

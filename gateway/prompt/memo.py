"""A bounded memory of pure functions' results, shared by the threads that prepare prompts."""

from collections.abc import Callable, Hashable, Iterable
from threading import Lock
from typing import Generic, TypeVar

from gateway.prompt.effort import spend

T = TypeVar("T")

_ENTRY_BYTES = 350


class Memo(Generic[T]):
    """Two generations, of which the older is dropped whole. Unlike in an LRU, a hit is one look at a dict."""

    def __init__(self, max_bytes: int, value_bytes: Callable[[T], int]) -> None:
        self._generation_bytes, self._value_bytes = max_bytes // 2, value_bytes
        self._young: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}
        self._young_bytes = 0
        self._lock = Lock()

    def get(self, key: Hashable, compute: Callable[[], T], input_bytes: int) -> T:
        """`input_bytes` is how much `compute` has to read."""
        if (value := self._young.get(key)) is None:
            if (value := self._old.get(key)) is None:
                spend(input_bytes)
                value = compute()
            self._keep(key, value)
        return value

    def recent(self, keys: Iterable[Hashable]) -> list[T | None]:
        """None for each that must be asked for with `get`."""
        return list(map(self._young.get, keys))

    def _keep(self, key: Hashable, value: T) -> None:
        size_bytes = _ENTRY_BYTES + self._value_bytes(value)
        if size_bytes <= self._generation_bytes:
            with self._lock:
                if self._young_bytes + size_bytes > self._generation_bytes:
                    self._old, self._young, self._young_bytes = self._young, {}, 0
                self._young[key] = value
                self._young_bytes += size_bytes

"""A bounded memory of pure functions' results, shared by the threads that prepare prompts."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")

_ENTRY_BYTES = 450


class Memo(Generic[T]):
    def __init__(self, max_bytes: int, value_bytes: Callable[[T], int]) -> None:
        self._values: LRUCache[Hashable, T] = LRUCache(
            max_bytes, lambda value: _ENTRY_BYTES + value_bytes(value)
        )
        self._lock = Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            value = self._values.get(key)
        if value is None:
            value = compute()
            if self._values.getsizeof(value) <= self._values.maxsize:
                with self._lock:
                    self._values[key] = value
        return value

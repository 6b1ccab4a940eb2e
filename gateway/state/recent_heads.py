"""The heads that conversations have lately begun with at this gateway. Their text is kept in memory only."""

from collections import Counter
from collections.abc import Hashable

from cachetools import LRUCache, TTLCache

from gateway.misses.first_calls import Front

# About how long an engine keeps a head that nobody uses.
_SEEN_S = 600
_KEYS_PER_HEAD = 8
_KEY_BYTES = 400


class RecentHeads:
    """A `scope` is a hash of the tenant and the model."""

    def __init__(self, max_bytes: int) -> None:
        self._seen: TTLCache[Hashable, bool] = TTLCache(max_bytes // 8 // _KEY_BYTES, _SEEN_S)
        self._latest: LRUCache[Hashable, Hashable] = LRUCache(max_bytes // 8 // _KEY_BYTES)
        self._fronts: LRUCache[Hashable, Front] = LRUCache(max_bytes * 3 // 4, lambda front: front.size_bytes)

    def repeats(self, key: Hashable) -> bool:
        """Whether a first call has lately had this key. From now on one has."""
        was_seen, self._seen[key] = key in self._seen, True
        return was_seen

    def most_like(self, scope: bytes, front: Front) -> Front | None:
        names = Counter(self._latest.get(key) for key in _keys(scope, front))
        return next((self._fronts[name] for name, _ in names.most_common() if name in self._fronts), None)

    def keep(self, scope: bytes, front: Front) -> None:
        # Heads that differ only in their values take each other's place.
        name, keys = (scope, front.scan.skeleton), _keys(scope, front)
        if front.size_bytes <= self._fronts.maxsize:
            self._fronts[name] = front
            self._latest.update(dict.fromkeys(keys, name))


def _keys(scope: bytes, front: Front) -> list[Hashable]:
    tools = sorted(front.tools.meanings)[:2] if front.tools else []
    marks = (front.scan.skeleton, *front.scan.shape.landmarks[:_KEYS_PER_HEAD], *tools)
    return [(scope, mark) for mark in marks]

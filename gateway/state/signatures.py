"""Which histories have lately ended alike. Retained text may only follow an ending that no other one had."""

from cachetools import LRUCache

from gateway.prompt.repair.signature import Signature

_ENTRY_BYTES = 300


class Signatures:
    def __init__(self, max_bytes: int) -> None:
        # By tenant and ending, the history that had it. None once two have.
        self._histories: LRUCache[bytes, bytes | None] = LRUCache(max_bytes // _ENTRY_BYTES)

    def add(self, seed: bytes, signature: Signature) -> None:
        key, history = seed + signature.ending, signature.history
        self._histories[key] = history if self._histories.get(key, history) == history else None

    def is_unique(self, seed: bytes, signature: Signature) -> bool:
        return self._histories.get(seed + signature.ending) == signature.history

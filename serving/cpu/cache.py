"""The paged cache of transformers, made to behave as vLLM's does: salted, and evicting a block at a time."""

import hashlib
import struct
from dataclasses import dataclass
from typing import Any

from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.requests import RequestState


@dataclass
class Tenancy:
    salt: str | None
    matched_tokens: int = 0


def salted(token_ids: list[int], salt: str | None) -> list[int]:
    """The ids as the block hashes see them. Hashes chain, so changing the first block changes them all."""
    if salt is None:
        return token_ids
    words = struct.unpack("8i", hashlib.sha256(salt.encode()).digest())
    return [token_id ^ word for token_id, word in zip(token_ids, words, strict=False)] + token_ids[8:]


class PrefixCache(PagedAttentionCache):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tenancies: dict[str, Tenancy] = {}

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        tenancy = self.tenancies[request_id]
        tenancy.matched_tokens = super().search_prefix_match(request_id, salted(prompt_ids, tenancy.salt))
        return tenancy.matched_tokens

    def mark_complete_blocks(self, state: RequestState, complete_blocks: dict[str, int]) -> None:
        # The base class skips a request's last step, which for a one-token answer is the end of the prefill.
        for name, count in complete_blocks.items():
            ids = salted(state.initial_tokens + state.generated_tokens, self.tenancies[state.request_id].salt)
            self.cache_allocators[name].mark_complete_blocks(state.request_id, ids, count)

    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        # Blocks are evicted in the order of their release, and a tail is useless without its head.
        for allocator in self.cache_allocators.values():
            allocator.block_table.get(request_id, []).reverse()
        super().free_blocks(request_id, no_cache)

    def can_store_request_tokens(self, state: RequestState, request_len: int, dry_run: bool = False) -> bool:
        while not super().can_store_request_tokens(state, request_len, dry_run):
            if dry_run or not self._evict_oldest():
                return False
        return True

    def evict_cached_blocks(self) -> bool:
        """The scheduler calls this to drop every idle block at once. Allocation evicts by need instead."""
        return False

    def compute_free_capacity(self, relative: bool = True) -> float:
        """Idle cached blocks count as free."""
        allocators = self.cache_allocators.values()
        idle_bytes = sum(len(each.ledger.cached_blocks) * each.bytes_per_block for each in allocators)
        free_bytes = super().compute_free_capacity(relative=False) + idle_bytes
        return free_bytes / (self.num_sectors * self.bytes_per_sector) if relative else free_bytes

    def _evict_oldest(self) -> bool:
        for allocator in self.cache_allocators.values():
            ledger = allocator.ledger
            if ledger.cached_blocks:
                block = next(iter(ledger.cached_blocks))
                ledger.acquire(block)
                ledger.release(block, no_cache=True)
                self.pool.free_blocks(allocator.index, [block])
                return True
        return False

"""What an observed call would have cost with its policy in force."""

from cachetools import LRUCache

from gateway.ledger.causes import CAUSES
from gateway.ledger.counts import Counts
from gateway.ledger.misses import Comparison, Miss
from gateway.prompt.composer import Prompt


class Observer:
    def __init__(self) -> None:
        # The heads that each replica would lately have been sent, and could offer a new conversation.
        self._heads: LRUCache[tuple[str, int], bool] = LRUCache(10_000)

    def would_save_tokens(
        self,
        replica: str,
        counts: Counts,
        miss: Miss | None,
        shadow: Prompt,
        shadow_tokens: int,
        comparison: Comparison | None,
    ) -> int:
        """`comparison` is of the shadow with the one before it. At a cut the result can be negative."""
        head = (replica, hash((shadow.sketch.systems, shadow.sketch.tools)))
        head_tokens = (
            shadow.head_tokens * shadow_tokens // max(1, shadow.tokens) if head in self._heads else 0
        )
        self._heads[head] = True
        if not shadow.sketch.edited and (comparison is None or miss is None):
            return 0
        if comparison is None:
            cached_tokens = max(counts.cached_tokens, head_tokens)
        elif miss and (CAUSES[miss.change.cause].party == "engine" or miss.change.cause == "moved"):
            cached_tokens = counts.cached_tokens
        elif comparison.change and comparison.change.cause == "cut":
            cached_tokens = comparison.expected_cached_tokens
        else:
            # A repair never shortens what two prompts share.
            reused_tokens = min(counts.cached_tokens, comparison.reusable_tokens)
            cached_tokens = max(comparison.expected_cached_tokens, reused_tokens, head_tokens)
        return counts.input_tokens - counts.cached_tokens - max(0, shadow_tokens - cached_tokens)

"""What the cache would have saved of an observed call, with its policy in force."""

from cachetools import LRUCache

from gateway.misses.causes import CAUSES
from gateway.misses.comparison import Comparison, Miss
from gateway.misses.counts import Counts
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
        """How many more of the shadow's tokens would have been cached, less the closing note's.

        Text that the shadow lacks counts for nothing, though it would not have been prefilled. `comparison`
        is of the shadow with the one before it. At a cut the result can be negative.
        """
        head = (replica, hash((shadow.fingerprint.systems, shadow.fingerprint.tools)))
        head_tokens = (
            shadow.head_tokens * shadow_tokens // max(1, shadow.tokens) if head in self._heads else 0
        )
        self._heads[head] = True
        if not shadow.fingerprint.edited and (comparison is None or miss is None):
            return 0
        # The most of the shadow's text that the engine can have had cached.
        had_tokens = min(counts.cached_tokens, comparison.reusable_tokens if comparison else shadow_tokens)
        if comparison is None:
            cached_tokens = max(had_tokens, head_tokens)
        elif miss and (CAUSES[miss.change.cause].party == "engine" or miss.change.cause == "moved"):
            cached_tokens = had_tokens
        elif comparison.change and comparison.change.cause == "cut":
            cached_tokens = comparison.expected_cached_tokens
        else:
            # A repair never shortens what two prompts share.
            cached_tokens = max(comparison.expected_cached_tokens, had_tokens, head_tokens)
        # The request does not have retained text, so to find it cached saves nothing.
        retained_tokens = shadow.retained_tokens * shadow_tokens // max(1, shadow.tokens)
        return cached_tokens - had_tokens - shadow.fingerprint.passing_tokens - retained_tokens

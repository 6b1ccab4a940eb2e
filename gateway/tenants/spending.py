"""What each tenant has spent on each day, as far as this gateway knows. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from gateway.store.salts import tenant_digest
from gateway.store.spending import Count

_digest = lru_cache(10_000)(tenant_digest)


class Spending:
    """`run` names this run of this gateway. No other adds to the counts that have that name."""

    def __init__(self, run: str) -> None:
        self._run = run
        # By day and tenant, and then by run.
        self._counts = defaultdict[tuple[int, bytes], dict[str, Count]](dict)

    def charge(self, tenant: str, day: int, tokens: int, gpu_s: float) -> Count:
        runs = self._counts[day, digest := _digest(tenant)]
        if before := runs.get(self._run):
            tokens, gpu_s = tokens + before.tokens, gpu_s + before.gpu_s
        count = runs[self._run] = Count(day, digest, self._run, tokens, gpu_s)
        return count

    def merge(self, counts: Iterable[Count]) -> None:
        for count in counts:
            runs = self._counts[count.day, count.digest]
            known = runs.setdefault(count.run, count)
            if count.tokens > known.tokens or count.gpu_s > known.gpu_s:
                runs[count.run] = count

    def counts(self, tenant: str, days: Iterable[int]) -> list[Count]:
        digest = _digest(tenant)
        return [count for day in days for count in self._counts.get((day, digest), {}).values()]

    def drop_before(self, day: int) -> None:
        for key in [key for key in self._counts if key[0] < day]:
            del self._counts[key]

"""What the engines say of themselves: their counts of prefills, and the sizes of their caches."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.errors import BenchError
from gateway.upstream.replicas.metrics import Figures, read_figures
from gateway.upstream.replicas.ranks import rank_urls, split_rank

PREFILL_METRIC = "vllm:request_prefill_time_seconds"
RECORDING_LIMIT_S = 10
_CALLS, _SECONDS = f"{PREFILL_METRIC}_count", f"{PREFILL_METRIC}_sum"
_PROMPT, _CACHED = "vllm:prompt_tokens_total", "vllm:prompt_tokens_cached_total"
_BY_SOURCE, _FROM_A_TIER = "vllm:prompt_tokens_by_source_total", "external_kv_transfer"
_STARTED = "process_start_time_seconds"


class Prefills(NamedTuple):
    calls: int
    seconds: float
    # None from an engine that does not count cached tokens.
    tokens: int | None
    # The cached tokens that came from a tier below the GPU.
    reloaded_tokens: int

    def since(self, before: "Prefills") -> "Prefills":
        return self.plus(before, sign=-1)

    def plus(self, other: "Prefills", sign: int = 1) -> "Prefills":
        return Prefills(
            self.calls + sign * other.calls,
            self.seconds + sign * other.seconds,
            None if self.tokens is None or other.tokens is None else self.tokens + sign * other.tokens,
            self.reloaded_tokens + sign * other.reloaded_tokens,
        )


class Counters:
    """A URL may name one rank of an engine. The counts are still those of the whole engine."""

    def __init__(self, http: httpx.Client, engine_urls: Sequence[str]) -> None:
        self._http, self._urls = http, engine_urls
        self._latest: dict[str, dict[str, float]] = {}

    def replicas(self) -> dict[str, Figures]:
        """By URL. Each data-parallel rank has a cache of its own, so it is a replica, as for the gateway."""
        replicas = {}
        for url in self._urls:
            server, named = split_rank(url)
            page = self._page(server)
            ranks = max(1, read_figures(page).ranks)
            if named is not None and named >= ranks:
                raise BenchError(f"{server} has no rank {named}: it has {ranks}, counted from 0")
            for rank, each in enumerate(rank_urls(server, ranks)):
                if named in (None, rank):
                    replicas[each] = read_figures(page, rank)
        return replicas

    def read(self) -> Prefills:
        sums = defaultdict[str, float](float)
        for server in dict.fromkeys(split_rank(url)[0] for url in self._urls):
            for name, value in self._counts(server).items():
                sums[name] += value
        tokens = round(sums[_PROMPT] - sums[_CACHED]) if _CACHED in sums else None
        return Prefills(round(sums[_CALLS]), sums[_SECONDS], tokens, round(sums[_FROM_A_TIER]))

    def after(self, before: Prefills, calls: int) -> Prefills:
        """Once that many more are counted: an engine may answer a call first and record it after."""
        deadline_s = time.monotonic() + RECORDING_LIMIT_S
        while (now := self.read()).calls < before.calls + calls:
            if time.monotonic() > deadline_s:
                raise BenchError(
                    f"the engines counted {now.calls - before.calls} of {calls} answered calls; "
                    "does --replica name every engine behind the URL?"
                )
            time.sleep(0.01)
        return now

    def expect_restart(self, server: str) -> None:
        self._latest.pop(server, None)

    def _page(self, server: str) -> str:
        try:
            return self._http.get(f"{server}/metrics").raise_for_status().text
        except httpx.HTTPError as error:
            raise BenchError(f"cannot read {server}/metrics: {error}") from error

    def _counts(self, server: str) -> dict[str, float]:
        # The page has a thousand samples, which are slow to parse.
        names = (_CALLS, _SECONDS, _PROMPT, _CACHED, _BY_SOURCE, _STARTED)
        wanted = [line for line in self._page(server).splitlines() if line.startswith(names)]
        counts = defaultdict[str, float](float)
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                counts[sample.labels.get("source", sample.name)] += sample.value
        if _CALLS not in counts:
            raise BenchError(f"{server}/metrics lacks {PREFILL_METRIC}; is --disable-log-stats set?")
        before, self._latest[server] = self._latest.get(server, counts), counts
        if counts[_STARTED] != before[_STARTED] or counts[_CALLS] < before[_CALLS]:
            raise BenchError(f"{server} was restarted during the run, and so lost its cache and its counts")
        return counts

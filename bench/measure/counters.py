"""The engines' own counts of their prefills."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.errors import BenchError

PREFILL_METRIC = "vllm:request_prefill_time_seconds"
RECORDING_LIMIT_S = 10
_CALLS, _SECONDS = f"{PREFILL_METRIC}_count", f"{PREFILL_METRIC}_sum"
_PROMPT, _CACHED = "vllm:prompt_tokens_total", "vllm:prompt_tokens_cached_total"


class Prefills(NamedTuple):
    calls: int
    seconds: float
    # None from an engine that does not count cached tokens.
    tokens: int | None

    def since(self, before: "Prefills") -> "Prefills":
        tokens = None if self.tokens is None or before.tokens is None else self.tokens - before.tokens
        return Prefills(self.calls - before.calls, self.seconds - before.seconds, tokens)


class Counters:
    def __init__(self, http: httpx.Client, engine_urls: Sequence[str]) -> None:
        self._http, self._urls = http, engine_urls

    def read(self) -> Prefills:
        sums = defaultdict[str, float](float)
        for url in self._urls:
            try:
                page = self._http.get(f"{url}/metrics").raise_for_status().text
            except httpx.HTTPError as error:
                raise BenchError(f"cannot read {url}/metrics: {error}") from error
            # The page has a thousand samples, which are slow to parse.
            wanted = [
                line for line in page.splitlines() if line.startswith((_CALLS, _SECONDS, _PROMPT, _CACHED))
            ]
            if not any(line.startswith(_CALLS) for line in wanted):
                raise BenchError(f"{url}/metrics lacks {PREFILL_METRIC}; is --disable-log-stats set?")
            for family in text_string_to_metric_families("\n".join(wanted)):
                for sample in family.samples:
                    sums[sample.name] += sample.value
        tokens = round(sums[_PROMPT] - sums[_CACHED]) if _CACHED in sums else None
        return Prefills(round(sums[_CALLS]), sums[_SECONDS], tokens)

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

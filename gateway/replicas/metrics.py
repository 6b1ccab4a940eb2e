"""The few figures that the gateway reads from a replica's /metrics."""

import re
from collections import defaultdict
from typing import NamedTuple

# The page has a thousand samples, and a full parser takes tens of milliseconds over it.
_SAMPLE = re.compile(
    r"\n(process_start_time_seconds|vllm:(?:num_requests_(?:running|waiting)|prompt_tokens_total"
    r"|cache_config_info))(\{.*\})? (\d{1,20}(?:\.\d+)?(?:e[+-]?\d\d?)?)(?!\S)"
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Figures(NamedTuple):
    """Sums over the server's engines. What the page lacks is 0 or empty."""

    started_ms: int
    busy_calls: int
    prompt_tokens: int
    cache_config: dict[str, str]

    @property
    def block_tokens(self) -> int | None:
        size = self.cache_config.get("block_size", "")
        return int(size) or None if size.isdecimal() else None


def read_figures(page: str) -> Figures:
    sums: defaultdict[str, float] = defaultdict(float)
    cache_config = {}
    for name, labels, value in _SAMPLE.findall("\n" + page):
        sums[name] += float(value)
        if name == "vllm:cache_config_info":
            cache_config = dict(_LABEL.findall(labels))
    return Figures(
        started_ms=round(sums["process_start_time_seconds"] * 1000),
        busy_calls=round(sums["vllm:num_requests_running"] + sums["vllm:num_requests_waiting"]),
        prompt_tokens=round(sums["vllm:prompt_tokens_total"]),
        cache_config=cache_config,
    )

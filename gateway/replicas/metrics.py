"""The few figures that the gateway reads from a replica's /metrics."""

import re
from collections import defaultdict
from typing import NamedTuple

# The page has a thousand samples, and a full parser takes tens of milliseconds over it.
_SAMPLE = re.compile(
    r"\n(process_start_time_seconds|vllm:(?:num_requests_(?:running|waiting)|(?:prompt|generation)_tokens_total"
    r"|kv_cache_usage_perc|cache_config_info))(\{.*\})? (\d{1,20}(?:\.\d+)?(?:e[+-]?\d\d?)?)(?!\S)"
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')

_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]+)?")
_WORK = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:kv_cache_usage_perc")


class Figures(NamedTuple):
    """Sums over the server's engines. What the page lacks is 0 or empty."""

    started_ms: int
    busy_calls: int
    prompt_tokens: int
    cache_config: dict[str, str]
    # Each has a cache of that shape.
    engines: int = 0
    # Changes with every step of a working engine: a long prefill counts no token yet, but fills the cache.
    work: tuple[float, ...] = ()

    @property
    def block_tokens(self) -> int | None:
        return int(self._size("block_size")) or None

    @property
    def kv_tokens(self) -> int | None:
        size = self._size
        # vLLM's count of blocks is already the sum over its engines.
        on_device = size("kv_cache_size_tokens") * self.engines or size("num_gpu_blocks") * size("block_size")
        offloaded = size("num_cpu_blocks") * size("block_size") if size("kv_offloading_size") else 0
        if not offloaded and size("kv_cache_memory_bytes"):
            offloaded = on_device * size("kv_offloading_size") * 2**30 / size("kv_cache_memory_bytes")
        # The CPU tier gets a copy of every block, so it holds what the device holds too.
        return int(max(on_device, offloaded)) or None

    def _size(self, name: str) -> float:
        size = self.cache_config.get(name, "")
        return float(size) if _NUMBER.fullmatch(size) else 0


def read_figures(page: str) -> Figures:
    sums: defaultdict[str, float] = defaultdict(float)
    cache_config = {}
    for name, labels, value in _SAMPLE.findall("\n" + page):
        sums[name] += float(value)
        if name == "vllm:cache_config_info":
            cache_config = dict(_LABEL.findall(labels))
    work = tuple(sums[name] for name in _WORK if name in sums)
    return Figures(
        started_ms=round(sums["process_start_time_seconds"] * 1000),
        busy_calls=round(sums["vllm:num_requests_running"] + sums["vllm:num_requests_waiting"]),
        prompt_tokens=round(sums["vllm:prompt_tokens_total"]),
        cache_config=cache_config,
        engines=round(sums["vllm:cache_config_info"]),
        work=work,
    )

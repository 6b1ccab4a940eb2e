"""The few figures that the gateway reads from a replica's /metrics."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gateway.schedule.tiers import Tiers

# The page has a thousand samples, and a full parser takes tens of milliseconds over it.
_SAMPLE = re.compile(
    r"\n(?:vllm:)?(process_start_time_seconds|num_requests_(?:running|waiting)|kv_cache_usage_perc"
    r"|(?:prompt|generation)_tokens_total|prompt_tokens_cached_by_source_total|cache_config_info"
    r"|kv_offload_(?:config_info|size_count|load_time_total|store_bytes_total|cpu_allocation_size_sum"
    r"|tiering_(?:active_cascade_jobs|read_(?:time|bytes)_total)))"
    r"(\{.*\})? (\d{1,20}(?:\.\d+)?(?:e[+-]?\d\d?)?)(?!\S)"
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')

_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]+)?")
_GENERATED = "generation_tokens_total"
_WORK = ("prompt_tokens_total", _GENERATED, "kv_cache_usage_perc")
# A file system, or an object store.
_DISK_TIER = re.compile(r"\d+:(fs|obj)")
_MOST_RANKS = 1024

Labels = Mapping[str, str]


class Figures(NamedTuple):
    """Of one of the server's engines. What the page lacks is 0, None or empty."""

    started_ms: int
    busy_calls: int
    prompt_tokens: int
    cache_config: Labels
    # How many engines the server has. Each is a data-parallel rank with a cache of its own.
    ranks: int = 0
    # Changes with every step of a working engine: a long prefill counts no token yet, but fills the cache.
    work: tuple[float, ...] = ()
    gpu_tokens: int | None = None
    tiers: Tiers | None = None
    generated_tokens: int | None = None
    # Of the busy calls, those in its queue.
    queued_calls: int = 0

    @property
    def block_tokens(self) -> int | None:
        return int(_number(self.cache_config, "block_size")) or None

    @property
    def kv_tokens(self) -> int | None:
        """What it keeps in memory. A RAM tier gets a copy of every block, so the two do not add up."""
        if self.tiers and self.tiers.is_unused and not self.tiers.ram_tokens:
            return None
        return max(self.gpu_tokens or 0, (self.tiers and self.tiers.ram_tokens) or 0) or None


def read_figures(page: str, rank: int = 0) -> Figures:
    """`rank` counts the server's own engines from 0, as its `X-data-parallel-rank` header does."""
    samples = [(n, dict(_LABEL.findall(labels)), v) for n, labels, v in _SAMPLE.findall("\n" + page)]
    configs = {labels.get("engine"): labels for name, labels, _ in samples if name == "cache_config_info"}
    engines = sorted(configs, key=lambda engine: (len(engine or ""), engine or ""))[:_MOST_RANKS]
    engine = engines[rank] if rank < len(engines) else None
    sums: defaultdict[str, float] = defaultdict(float)
    ram_tokens, has_disk = 0.0, False
    for name, labels, value in samples:
        if len(engines) < 2 or labels.get("engine", engine) == engine:
            sums[f"{labels['source']}_tokens" if "source" in labels else name] += float(value)
            ram_tokens = ram_tokens or _number(labels, "cpu_kv_cache_size_tokens")
            has_disk |= bool(_DISK_TIER.fullmatch(labels.get("tier", "")))
    config = configs.get(engine, {})
    # vLLM's count of blocks is the sum over its engines.
    blocks = _number(config, "num_gpu_blocks") / max(1, len(engines))
    gpu_tokens = int(_number(config, "kv_cache_size_tokens") or blocks * _number(config, "block_size"))
    offloads = _number(config, "kv_offloading_size") or any(name.startswith("kv_offload") for name in sums)
    work = tuple(sums[name] for name in _WORK if name in sums)
    return Figures(
        started_ms=round(sums["process_start_time_seconds"] * 1000),
        busy_calls=round(sums["num_requests_running"] + sums["num_requests_waiting"]),
        queued_calls=round(sums["num_requests_waiting"]),
        prompt_tokens=round(sums["prompt_tokens_total"]),
        cache_config=config,
        ranks=len(engines),
        work=work,
        generated_tokens=round(sums[_GENERATED]) if _GENERATED in sums else None,
        gpu_tokens=gpu_tokens or None,
        tiers=Tiers(
            gpu_tokens or None,
            int(ram_tokens or _ram_tokens(config, gpu_tokens, sums)) or None,
            has_disk,
            *_load_s(sums),
            is_unused=not sums["prompt_tokens_total"],
        )
        if offloads
        else None,
    )


def _ram_tokens(config: Labels, gpu_tokens: int, sums: Mapping[str, float]) -> float:
    """Before 0.36, vLLM gives the RAM tier's size only in GiB."""
    size_bytes = _number(config, "kv_offloading_size") * 2**30
    if gpu_bytes := _number(config, "kv_cache_memory_bytes"):
        return size_bytes * gpu_tokens / gpu_bytes
    # Each block of the tier was filled from the GPU or from the disk.
    filled_bytes = sums["kv_offload_store_bytes_total"] + sums["kv_offload_tiering_read_bytes_total"]
    filled_tokens = sums["kv_offload_cpu_allocation_size_sum"] * _number(config, "block_size")
    return size_bytes * filled_tokens / filled_bytes if filled_bytes else 0


def _load_s(sums: Mapping[str, float]) -> tuple[float | None, float | None]:
    """What comes from the disk passes through RAM."""
    disk_tokens = sums["disk_tokens"]
    if not (tokens := sums["host_tokens"] + disk_tokens):
        return None, None
    ram_s = sums["kv_offload_load_time_total"] / tokens
    return ram_s, ram_s + sums["kv_offload_tiering_read_time_total"] / disk_tokens if disk_tokens else None


def _number(labels: Labels, name: str) -> float:
    value = labels.get(name, "")
    return float(value) if _NUMBER.fullmatch(value) else 0

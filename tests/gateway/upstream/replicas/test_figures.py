"""What is read from vLLM's /metrics."""

import pytest

from gateway.schedule.tiers import Tiers
from gateway.upstream.replicas.metrics import Figures, read_figures


def sample(name, value=1.0, engine=0, **labels):
    spelled = ",".join(f'{label}="{text}"' for label, text in {"engine": engine, **labels}.items())
    return f"vllm:{name}{{{spelled}}} {value}\n"


def config(engine=0, **labels):
    return sample("cache_config_info", 1.0, engine, **{"block_size": 16, "num_gpu_blocks": 100} | labels)


USED = sample("prompt_tokens_total", 50)
OFFLOADS = sample("kv_offload_size_count", 0, transfer_type="GPU_to_CPU")


def test_junk_is_skipped():
    page = """process_start_time_seconds 1.79875216238e+09
vllm:num_requests_running{engine="0",model_name="a} 7 \\"b"} 2.0
vllm:num_requests_waiting{engine="0"} NaN
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:prompt_tokens_total{engine="0"} 1e+999
vllm:cache_config_info{_block_size_resolved="True",block_size="128",hash_block_size="None"} 1.0"""
    figures = read_figures(page)
    assert (*figures[:3], figures.block_tokens) == (1798752162380, 2, 0, 128)
    assert read_figures("<html>") == Figures(0, 0, 0, {})


def test_each_rank_has_its_own_figures_and_ranks_count_from_the_servers_first_engine():
    engines = (10, 8, 9)
    page = "process_start_time_seconds 5.0\n" + "".join(
        config(engine, num_gpu_blocks=300) + sample("num_requests_running", engine, engine)
        for engine in engines
    )
    ranks = [read_figures(page, rank) for rank in range(3)]
    assert [(each.started_ms, each.ranks, each.kv_tokens) for each in ranks] == [(5000, 3, 1600)] * 3
    assert [each.busy_calls for each in ranks] == [8, 9, 10]


def info(tokens, tier="0:primary", **labels):
    return sample("kv_offload_config_info", cpu_kv_cache_size_tokens=tokens, tier=tier, **labels)


@pytest.mark.parametrize(
    ("page", "kv_tokens", "tiers"),
    [
        (config(kv_cache_size_tokens=900), 900, None),
        (config(kv_cache_size_tokens=None), 1600, None),
        (config(num_gpu_blocks=None), None, None),
        # Old versions count their swap space, which caches nothing.
        (config(num_cpu_blocks=300), 1600, None),
        (config() + USED + info(9000), 9000, Tiers(1600, 9000)),
        (config() + USED + info(9000, pid=1) + info(9000, pid=2), 9000, Tiers(1600, 9000)),
        (config() + USED + info("", "1:fs") + info(800), 1600, Tiers(1600, 800, True)),
        (config() + USED + info(9000) + info("", "1:p2p"), 9000, Tiers(1600, 9000)),
        # Nobody may wait for a tier that only has yet to be described.
        (config() + OFFLOADS, None, Tiers(1600, is_unused=True)),
        (config(kv_offloading_size=4.0) + USED, 1600, Tiers(1600)),
        (config(kv_offloading_size=4.0, kv_cache_memory_bytes=2**30) + USED, 6400, Tiers(1600, 6400)),
        (
            config(kv_offloading_size=1.0)
            + USED
            + sample("kv_offload_store_bytes_total", 3 * 2**20)
            + sample("kv_offload_tiering_read_bytes_total", 2**20, tier="1:fs")
            + sample("kv_offload_cpu_allocation_size_sum", 4),
            16_384,
            Tiers(1600, 16_384, True),
        ),
        (
            config()
            + USED
            + info(9000)
            + sample("prompt_tokens_cached_by_source_total", 500, source="device")
            + sample("prompt_tokens_cached_by_source_total", 6, source="host")
            + sample("prompt_tokens_cached_by_source_total", 2, source="disk")
            + sample("kv_offload_load_time_total", 2)
            + sample("kv_offload_tiering_read_time_total", 1, tier="1:fs"),
            9000,
            Tiers(1600, 9000, True, ram_load_s=0.25, disk_load_s=0.75),
        ),
    ],
)
def test_kv_capacity_and_tiers(page, kv_tokens, tiers):
    figures = read_figures(page)
    assert (figures.kv_tokens, figures.tiers) == (kv_tokens, tiers)

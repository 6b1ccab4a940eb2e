"""The fake engine's metrics, under vLLM's names."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest


class Metrics:
    def __init__(self, model, block_tokens, caching, kv_tokens, started_s=None):
        self.registry = CollectorRegistry()
        self._shape = model, block_tokens, caching, kv_tokens
        self._started_s = started_s or round(time.time(), 2)
        Gauge("process_start_time_seconds", "", registry=self.registry).set(self._started_s)
        # vLLM leaves it out when it runs several API processes.
        self.shows_start_time = True
        self._is_used = False
        labels = {"engine": "0", "model_name": model}

        def metric(kind, name, **more):
            return kind(f"vllm:{name}", name, [*labels, *more], registry=self.registry).labels(
                **labels, **more
            )

        self.running = metric(Gauge, "num_requests_running")
        self.waiting = metric(Gauge, "num_requests_waiting")
        self.cache_usage = metric(Gauge, "kv_cache_usage_perc")
        self.prompt = [metric(Counter, "prompt_tokens"), metric(Counter, "prefix_cache_queries")]
        self.cached = [metric(Counter, "prompt_tokens_cached"), metric(Counter, "prefix_cache_hits")]
        self.generated = metric(Counter, "generation_tokens")
        self.prefill_s = metric(Histogram, "request_prefill_time_seconds")
        self.queue_s = metric(Histogram, "request_queue_time_seconds")
        self.first_token_s = metric(Histogram, "time_to_first_token_seconds")
        success = Counter("vllm:request_success", "", [*labels, "finished_reason"], registry=self.registry)
        self.finished = {
            why: success.labels(**labels, finished_reason=why) for why in ("stop", "length", "abort")
        }
        config = {
            "block_size": block_tokens,
            "enable_prefix_caching": caching,
            "engine": 0,
            "num_gpu_blocks": kv_tokens // block_tokens,
            "kv_cache_size_tokens": kv_tokens,
        }
        Gauge("vllm:cache_config_info", "", list(config), registry=self.registry).labels(**config).set(1)

    def of_next_process(self):
        # No real engine starts within seconds of its last start.
        metrics = Metrics(*self._shape, self._started_s + 30)
        metrics.shows_start_time = self.shows_start_time
        return metrics

    def prefilled(self, prompt_tokens, cached_tokens, prefill_s):
        self._is_used = True
        for counter in self.prompt:
            counter.inc(prompt_tokens)
        for counter in self.cached:
            counter.inc(cached_tokens)
        self.prefill_s.observe(prefill_s)
        self.first_token_s.observe(prefill_s)
        self.queue_s.observe(0)

    def text(self, ranks=1, ram_tokens=0, has_disk=False):
        """Every rank shows the same figures. As in vLLM, tiers are described from the first call on."""
        lines = generate_latest(self.registry).decode().splitlines(keepends=True)
        if ram_tokens:
            lines.append('vllm:kv_offload_size_count{engine="0",transfer_type="GPU_to_CPU"} 0.0\n')
        if ram_tokens and self._is_used:
            tiers = {"0:primary": ram_tokens} | ({"1:fs": ""} if has_disk else {})
            info = 'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{1}",engine="0",tier="{0}"}} 1.0\n'
            lines += [info.format(*tier) for tier in tiers.items()]
        of_rank_0 = [line for line in lines if 'engine="0"' in line]
        lines += [line.replace('engine="0"', f'engine="{n}"') for n in range(1, ranks) for line in of_rank_0]
        return "".join(line for line in lines if self.shows_start_time or "process_start_time" not in line)

"""The fake engine's metrics, under vLLM's names."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest


class Metrics:
    def __init__(self, model, block_tokens, caching):
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        labels = {"engine": "0", "model_name": model}

        def metric(kind, name, **more):
            return kind(f"vllm:{name}", name, [*labels, *more], registry=self.registry).labels(
                **labels, **more
            )

        self.running = metric(Gauge, "num_requests_running")
        metric(Gauge, "num_requests_waiting")
        metric(Gauge, "kv_cache_usage_perc")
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
            "num_gpu_blocks": 2**24,
            "kv_cache_size_tokens": 2**24 * block_tokens,
        }
        Gauge("vllm:cache_config_info", "", list(config), registry=self.registry).labels(**config).set(1)

    def prefilled(self, prompt_tokens, cached_tokens, prefill_s):
        for counter in self.prompt:
            counter.inc(prompt_tokens)
        for counter in self.cached:
            counter.inc(cached_tokens)
        self.prefill_s.observe(prefill_s)
        self.first_token_s.observe(prefill_s)
        self.queue_s.observe(0)

    def text(self):
        return generate_latest(self.registry).decode()

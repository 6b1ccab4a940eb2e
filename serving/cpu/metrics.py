"""vLLM's metrics, under its names and labels."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from serving.cpu.settings import Settings

_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 5, 10, 20, 40, 80, 160)
_LABELS = ("engine", "model_name")


class Metrics:
    def __init__(self, settings: Settings, cache_blocks: int) -> None:
        self._registry = registry = CollectorRegistry()
        self._caching = settings.enable_prefix_caching
        labels = ("0", settings.name)
        ProcessCollector(registry=registry)

        def gauge(name: str, about: str) -> Gauge:
            return Gauge(f"vllm:{name}", about, _LABELS, registry=registry).labels(*labels)

        def counter(name: str, about: str) -> Counter:
            return Counter(f"vllm:{name}", about, _LABELS, registry=registry).labels(*labels)

        def seconds(name: str, about: str) -> Histogram:
            family = Histogram(f"vllm:{name}_seconds", about, _LABELS, registry=registry, buckets=_BUCKETS_S)
            return family.labels(*labels)

        self.running = gauge("num_requests_running", "Requests that hold cache blocks.")
        self.waiting = gauge("num_requests_waiting", "Requests not yet scheduled.")
        self.cache_usage = gauge("kv_cache_usage_perc", "Share of the cache that running requests hold.")
        self.generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached = counter("prompt_tokens_cached", "Prompt tokens that needed no prefill.")
        self._queue = seconds("request_queue_time", "From arrival to scheduling.")
        self._prefill = seconds("request_prefill_time", "From scheduling to the first token.")
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")

        ended = Counter(
            "vllm:request_success", "Requests that ended.", (*_LABELS, "finished_reason"), registry=registry
        )
        self.ended = {why: ended.labels(*labels, why) for why in ("stop", "length", "abort", "error")}

        cache = {
            "engine": 0,
            "block_size": settings.block_size,
            "num_gpu_blocks": cache_blocks,
            "kv_cache_size_tokens": cache_blocks * settings.block_size,
            "enable_prefix_caching": settings.enable_prefix_caching,
        }
        Gauge("vllm:cache_config_info", "The cache's shape.", cache, registry=registry).labels(**cache).set(1)

    def prefilled(self, prompt_tokens: int, cached_tokens: int, queue_s: float, prefill_s: float) -> None:
        self._prompt.inc(prompt_tokens)
        self._cached.inc(cached_tokens)
        if self._caching:
            self._queries.inc(prompt_tokens)
            self._hits.inc(cached_tokens)
        self._queue.observe(queue_s)
        self._prefill.observe(prefill_s)
        self._first_token.observe(queue_s + prefill_s)

    def text(self) -> bytes:
        return generate_latest(self._registry)

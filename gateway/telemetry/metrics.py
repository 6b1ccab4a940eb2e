"""Prometheus metrics. No label takes a value that a client chose, or more than a fixed number of values."""

from collections.abc import Iterable, Mapping
from functools import cache
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gateway.misses.causes import CAUSES
from gateway.prompt.policy import Policy
from gateway.store.entry import Entry
from gateway.store.idle import Idle
from gateway.upstream.fleet import Fleet

MAX_TENANTS, MAX_MODELS, _MAX_GUARDS = 100, 50, 8
# No tenant can have these names.
_NONE, _OTHER = "_none", "_other"

_REFUSALS = frozenset(
    {
        "missing_api_key",
        "invalid_api_key",
        "expired_api_key",
        "admin_key_required",
        "host_not_allowed",
        "origin_not_allowed",
        "model_not_allowed",
        "policy_not_allowed",
        "rate_limit_exceeded",
        "concurrency_limit_exceeded",
        "token_limit_exceeded",
        "budget_exceeded",
        "storage_quota_exceeded",
        "storage_full",
    }
)
_OUTCOMES = {
    **{name: name for name in ("ok", "stopped", "retried", "context_length_exceeded")},
    **{
        name: name
        for name in (
            "replica_failed",
            "request_quarantined",
            "no_replica_available",
            "overloaded",
            "shutting_down",
            "internal_error",
        )
    },
    **{name: name for name in ("provider_rate_limited", "provider_failed", "provider_refused")},
    **dict.fromkeys(_REFUSALS, "refused"),
    **dict.fromkeys(("invalid_json", "invalid_value", "missing_required_parameter"), "bad_request"),
    **dict.fromkeys(("unsupported_parameter", "request_too_large", "model_not_found"), "bad_request"),
    **dict.fromkeys(
        ("400", "413", "415", "request_timeout", "invalid_http", "wrong_model_kind"), "bad_request"
    ),
}
# By the label `kind`, the entry's field.
_TOKEN_KINDS = ("input", "cached", "ram", "disk", "cache_write", "output", "distinct", "capped", "cut")
_TOKENS = {kind: f"{kind}_tokens" for kind in _TOKEN_KINDS}
_SECONDS = {"spent": "prefill_s", "saved": "saved_s", "lost": "lost_s", "reload": "reload_s"}
_GPU_SECONDS = {"prefill": "gpu_prefill_s", "decode": "gpu_decode_s"}
_amounts = attrgetter(*_TOKENS.values(), *_SECONDS.values(), *_GPU_SECONDS.values())
_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class _FirstSeen:
    """Admits values to a label until it is full."""

    def __init__(self, most: int) -> None:
        self._values: set[str] = set()
        self._most = most

    def allow(self, values: Iterable[str]) -> None:
        """These take none of the room."""
        added = set(values) - self._values
        self._values |= added
        self._most += len(added)

    def label(self, value: str | None) -> str:
        if value is not None and len(self._values) < self._most:
            self._values.add(value)
        return _NONE if value is None else value if value in self._values else _OTHER


class Metrics(Collector):
    def __init__(
        self, fleet: Fleet, configured_tenants: Iterable[str], policies: Mapping[str, Policy]
    ) -> None:
        self._fleet = fleet
        self._reasons: dict[str, str] = {}
        self._tenants = _FirstSeen(MAX_TENANTS)
        self.configure(configured_tenants, policies)
        self._models, self._guards = _FirstSeen(MAX_MODELS), _FirstSeen(_MAX_GUARDS)
        # The library's own look-up costs more than the counting. Every label is bounded, so this is too.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        # As the latest scrape read them.
        self.gauges: list[Metric] = []
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"warmline_{name}", meaning, ("tenant", *labels), registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"warmline_{name}", meaning, ["model"], buckets=_BUCKETS_S, registry=registry)

        self._calls = counter("calls", "Finished calls.", "model", "kind", "outcome")
        tokens = counter("tokens", "Tokens. Input includes cached.", "model", "kind")
        prefill = counter("prefill_seconds", "Modelled prefill time.", "model", "kind")
        kinds = [*((tokens, kind) for kind in _TOKENS), *((prefill, kind) for kind in _SECONDS)]
        gpu = counter("gpu_seconds", "Calls' shares of their replicas' busy time.", "model", "kind")
        kinds += ((gpu, kind) for kind in _GPU_SECONDS)
        self._turns = counter("turns", "Turns begun.", "model")
        self._idle = Counter(
            "warmline_idle_gpu_seconds", "With no call running.", ["model"], registry=registry
        )
        self._amount_series = cache(lambda *who: [each.labels(*who, kind) for each, kind in kinds])
        self._misses = counter("misses", "Calls that reused less than they could.", "model", "cause")
        self._lost = counter("lost_tokens", "Tokens prefilled again after a miss.", "model", "cause")
        self._shortened = counter(
            "shortened_calls", "Calls that had text removed.", "model", "policy", "reason"
        )
        self._tripped = counter("guards", "Calls on which a guard tripped.", "model", "guard")
        self._refusals = counter("refusals", "Requests refused for a key, a right or a limit.", "reason")
        self._duration = histogram("call_duration_seconds", "Time to the end of an answer.")
        self._first_token = histogram("first_token_seconds", "Time to the first output.")
        self._queue = histogram("queue_seconds", "Time that a call waited in the gateway.")

    def configure(self, tenants: Iterable[str], policies: Mapping[str, Policy]) -> None:
        self._tenants.allow(tenants)
        # Why a policy removes text: it was chosen for that, or the request did not fit the context.
        self._reasons |= {name: "policy" if p.acts_ahead else "overflow" for name, p in policies.items()}

    def collect(self) -> list[Metric]:
        return self.gauges

    def count_refusal(self, tenant: str | None, code: str | None) -> None:
        self._refusals.labels(self._tenants.label(tenant), code if code in _REFUSALS else _OTHER).inc()

    def count_idle(self, idle: Idle) -> None:
        self._series(self._idle, self._models.label(idle.model)).inc(idle.gpu_s)

    def count(self, entry: Entry) -> None:
        known = entry.model is None or entry.model in self._fleet.models
        who = self._tenants.label(entry.tenant), self._models.label(entry.model) if known else _OTHER
        self._series(self._calls, *who, entry.kind, _OUTCOMES.get(entry.outcome, _OTHER)).inc()
        if entry.outcome in _REFUSALS:
            self.count_refusal(entry.tenant, entry.outcome)
        amounts = _amounts(entry)
        # Every series is made at once, so that a ratio of two is never missing.
        for series, amount in zip(self._amount_series(*who), amounts, strict=True) if any(amounts) else ():
            if amount and amount > 0:
                series.inc(amount)
        if entry.cause in CAUSES:
            self._series(self._misses, *who, entry.cause).inc()
            self._series(self._lost, *who, entry.cause).inc(max(0, entry.lost_tokens))
        if entry.policy in self._reasons and (entry.is_shortened or entry.input_tokens):
            self._series(self._shortened, *who, entry.policy, self._reasons[entry.policy]).inc(
                entry.is_shortened
            )
        if entry.guard:
            self._tripped.labels(*who, self._guards.label(entry.guard)).inc()
        if entry.round == 1 and entry.outcome == "ok":
            self._series(self._turns, *who).inc()
        if entry.kind == "client":
            self._time(entry, model=who[1])

    def _time(self, entry: Entry, model: str) -> None:
        if entry.first_token_ms is not None:
            self._series(self._first_token, model).observe(entry.first_token_ms / 1000)
        # Quick refusals would flatter the latency.
        if entry.outcome == "ok":
            self._series(self._duration, model).observe(entry.elapsed_ms / 1000)
            self._series(self._queue, model).observe(entry.queue_ms / 1000)

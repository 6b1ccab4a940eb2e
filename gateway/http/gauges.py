"""The metrics that are read at a scrape. Only the event loop may touch the scheduler."""

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gateway.cluster.admission import Admission
from gateway.cluster.client import ClusterClient
from gateway.config.reloader import Reloader
from gateway.ledger.write.ledger import Ledger
from gateway.tenants.budgets import Budget
from gateway.upstream.fleet import Fleet

_MAX_BUDGETS = 1000
_LOADS = {
    "running_calls": "Calls that this gateway has in progress there.",
    "claimed_tokens": "KV tokens of conversations that are running or between two rounds.",
    "resident_tokens": "KV tokens of conversations that are thought to be cached.",
}


async def read_gauges(
    fleet: Fleet, admission: Admission, cluster: ClusterClient, ledger: Ledger, calls: int
) -> list[Metric]:
    loads, replicas = await admission.loads(), fleet.replicas
    # Adapters are left out: they scale with their base model, and there can be any number of them.
    models = {(url, each.base_model): 1 for url, each in replicas.items() if each.base_model}
    waiting = {
        model: admission.waiting_for([url for url, its in models if its == model])
        for model in {model for _, model in models}
    }
    sizes = {url: each.kv_tokens for url, each in replicas.items() if each.kv_tokens}
    sources = {source.address: source.answers for source in replicas.sources}
    rows = {"memory": ledger.waiting_rows, "disk": ledger.spilled_rows}
    return [
        _gauge("calls_in_flight", "Calls in progress.", calls),
        _gauge("calls_waiting", "Calls that wait for KV room.", admission.waiting_calls),
        CounterMetricFamily(
            "warmline_calls_waited", "Calls that had to wait for a claim.", admission.waited_calls
        ),
        _gauge("model_calls_waiting", "Calls that wait.", waiting, "model"),
        _gauge(
            "replica_up",
            "Whether a replica takes calls.",
            {url: each.up for url, each in replicas.items()},
            "replica",
        ),
        _gauge("replica_kv_tokens", "What its cache holds.", sizes, "replica"),
        _gauge("replica_model", "What it serves.", models, "replica", "model"),
        *(
            _gauge(
                f"replica_{name}",
                meaning,
                {url: getattr(load, name) for url, load in loads.items()},
                "replica",
            )
            for name, meaning in _LOADS.items()
        ),
        _gauge("discovery_up", "Whether a source answers.", sources, "source"),
        _gauge("leader", "Whether this gateway is the leader.", cluster.is_leader),
        _gauge("gateways", "Those that act as one, with this one.", cluster.gateways),
        _gauge("gateways_differing", "Those with another secret or prompt settings.", cluster.differing),
        _gauge("ledger_pending_rows", "Rows not yet stored.", rows, "place"),
        CounterMetricFamily("warmline_ledger_dropped_rows", "Rows lost.", ledger.dropped_rows),
    ]


def settings_gauges(reloader: Reloader | None) -> list[Metric]:
    is_refused, names = (reloader.is_refused, reloader.awaiting_restart) if reloader else (False, [])
    return [
        _gauge("settings_refused", "Whether the settings file as it stands was refused.", is_refused),
        _gauge("settings_awaiting_restart", "Changed settings that only a restart applies.", len(names)),
    ]


def budget_gauges(budgets: Iterable[tuple[str, Budget]]) -> list[Metric]:
    """If there are too many, those that are nearest to their limits."""
    fullest = sorted(budgets, key=lambda each: -each[1].used / each[1].limit)[:_MAX_BUDGETS]
    limits = {(tenant, budget.name): budget.limit for tenant, budget in fullest}
    used = {(tenant, budget.name): budget.used for tenant, budget in fullest}
    return [
        _gauge("budget_limit", "A budget, in the unit of its name.", limits, "tenant", "budget"),
        _gauge("budget_used", "Its use through all gateways, this day or month.", used, "tenant", "budget"),
    ]


def _gauge(name: str, meaning: str, values: float | Mapping[Any, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"warmline_{name}", meaning, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family

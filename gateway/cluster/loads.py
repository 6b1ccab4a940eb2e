"""The scheduler's view of the fleet, as metrics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.cluster.admission import Admission
from gateway.cluster.client import ClusterClient
from gateway.schedule.scheduler import Load
from gateway.upstream.fleet import Fleet

_BY_REPLICA = {
    "running_calls": "Calls that this gateway has in progress there.",
    "claimed_tokens": "KV tokens of conversations that are running or between two rounds.",
    "resident_tokens": "KV tokens of conversations that are thought to be cached.",
}


class Loads(Collector):
    def __init__(self, fleet: Fleet, admission: Admission, cluster: ClusterClient) -> None:
        self._fleet, self._admission, self._cluster = fleet, admission, cluster
        self._families: list[Metric] = []

    async def refresh(self) -> None:
        """Only the event loop may touch the scheduler, and metrics are collected in a thread."""
        self._families = list(self._read(await self._admission.loads()))

    def collect(self) -> list[Metric]:
        return self._families

    def _read(self, loads: Mapping[str, Load]) -> Iterator[Metric]:
        waiting, waited = self._admission.waiting_calls, self._admission.waited_calls
        yield GaugeMetricFamily("warmline_calls_waiting", "Calls that wait for KV room.", waiting)
        yield CounterMetricFamily("warmline_calls_waited", "Calls that had to wait for a claim.", waited)
        for name, meaning in _BY_REPLICA.items():
            family = GaugeMetricFamily(f"warmline_replica_{name}", meaning, labels=["replica"])
            for url, load in loads.items():
                family.add_metric([url], getattr(load, name))
            yield family
        family = GaugeMetricFamily("warmline_replica_kv_tokens", "What its cache holds.", labels=["replica"])
        for url, replica in self._fleet.replicas.items():
            if replica.kv_tokens:
                family.add_metric([url], replica.kv_tokens)
        yield family
        yield from self._by_model()
        cluster = self._cluster
        yield GaugeMetricFamily("warmline_leader", "Whether this gateway is the leader.", cluster.is_leader)
        yield GaugeMetricFamily(
            "warmline_gateways", "Those that act as one, with this one.", cluster.gateways
        )
        yield GaugeMetricFamily(
            "warmline_gateways_differing", "Those with another secret or prompt settings.", cluster.differing
        )
        family = GaugeMetricFamily("warmline_discovery_up", "Whether a source answers.", labels=["source"])
        for source in self._fleet.replicas.sources:
            family.add_metric([source.address], source.answers)
        yield family

    def _by_model(self) -> Iterator[Metric]:
        """Adapters are left out: they scale with their base model, and there can be any number of them."""
        serves = GaugeMetricFamily("warmline_replica_model", "What it serves.", labels=["replica", "model"])
        urls: defaultdict[str, list[str]] = defaultdict(list)
        for url, replica in self._fleet.replicas.items():
            if replica.base_model:
                serves.add_metric([url, replica.base_model], 1)
                urls[replica.base_model].append(url)
        yield serves
        waiting = GaugeMetricFamily("warmline_model_calls_waiting", "Calls that wait.", labels=["model"])
        for model, its_urls in urls.items():
            waiting.add_metric([model], self._admission.waiting_for(its_urls))
        yield waiting

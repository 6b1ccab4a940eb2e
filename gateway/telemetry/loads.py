"""The scheduler's view of the fleet, as metrics. Collect it on the event loop."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gateway.replicas.fleet import Fleet
from gateway.schedule.scheduler import Scheduler

_BY_REPLICA = {
    "running_calls": "Calls that this gateway has in progress there.",
    "claimed_tokens": "KV tokens of conversations that are running or between two rounds.",
    "resident_tokens": "KV tokens of conversations that are thought to be cached.",
}


class Loads(Collector):
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet, self._scheduler = fleet, scheduler

    def collect(self) -> Iterator[GaugeMetricFamily]:
        waiting_calls = self._scheduler.waiting_calls
        yield GaugeMetricFamily("warmline_calls_waiting", "Calls that wait for KV room.", waiting_calls)
        loads = {url: self._scheduler.load(url, time.monotonic()) for url in self._fleet.replicas}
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

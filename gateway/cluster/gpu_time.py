"""The fleet's GPU seconds, as the leader divides them: to each call its share, and the rest is idle."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gateway.config.settings import Settings
from gateway.schedule.busy_time import BusyTime, Share
from gateway.schedule.cost import CostModel
from gateway.schedule.request import GpuShare, SchedulingRequest
from gateway.store.idle import Idle
from gateway.upstream.fleet import Fleet


class TimedCall(NamedTuple):
    tenant: str
    replica: str
    share: Share


class GpuTime:
    def __init__(
        self, fleet: Fleet, costs: defaultdict[str, CostModel], settings: Callable[[], Settings]
    ) -> None:
        self._fleet, self._costs, self._settings = fleet, costs, settings
        self._replicas = defaultdict[str, BusyTime](BusyTime)
        self._idle_from_s = time.monotonic()

    def start(self, request: SchedulingRequest, url: str, expected_prefill_s: float) -> TimedCall:
        share = self._replicas[url].start(
            expected_prefill_s, request.prompt_tokens, request.sequences, time.monotonic()
        )
        return TimedCall(request.tenant, url, share)

    def prefilled(self, call: TimedCall) -> None:
        self._replicas[call.replica].prefilled(call.share, time.monotonic())

    def end(self, call: TimedCall, tokens: tuple[int, int] | None = None) -> GpuShare:
        """`tokens` are those that the engine prefilled, and those that it had cached."""
        # A cost model with no sample gives 0, which is no reason to correct anything.
        modelled_s = (self._costs[call.replica].prefill_s(*tokens) or None) if tokens else None
        prefill_s, decode_s = self._replicas[call.replica].end(call.share, modelled_s, time.monotonic())
        gpus, hour_price = self._rates(call.replica)
        return GpuShare(gpus * prefill_s, gpus * decode_s, hour_price)

    def take_idle(self) -> list[Idle]:
        """For each replica that is up, the time since this was last asked in which it had no call."""
        now_s, idle = time.monotonic(), []
        passed_s, self._idle_from_s = now_s - self._idle_from_s, now_s
        busy_s = {url: each.take_busy_s(now_s) for url, each in self._replicas.items()}
        for url, replica in self._fleet.replicas.items():
            if replica.up and replica.base_model:
                gpus, hour_price = self._rates(url)
                idle_s = max(0.0, passed_s - busy_s.get(url, 0.0))
                idle.append(Idle(replica.base_model, gpus * idle_s, hour_price))
        # Under discovery, addresses come and go for ever.
        for url in [url for url, each in self._replicas.items() if not each.is_busy]:
            del self._replicas[url]
        return idle

    def _rates(self, url: str) -> tuple[float, float | None]:
        members = self._fleet.replicas
        replica = members.get(url) or members.former.get(url)
        return self._settings().gpu_rates([url, replica.server_url, *replica.cards] if replica else [url])

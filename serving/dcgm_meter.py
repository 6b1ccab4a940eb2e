"""GPU busy seconds and joules of a cluster, from NVIDIA's DCGM exporters."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from serving.errors import ServingError
from serving.meters import Meter, Poller, Usage

POLL_S = 0.1
# With fewer readings than this, their mean says little about a run.
LEAST_READINGS = 5
# A refresh is timed to within a poll, which is then a small part of the span.
LEAST_SPAN_S = 4.0
# Enough for those readings at the exporter's default interval, 30 s.
_PATIENCE_S = 200.0
_BUSY_PERCENT, _ENERGY_MJ = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"


class Reading(NamedTuple):
    at_s: float
    busy_percent: float
    energy_mj: float | None


def usage_of(readings: Sequence[Reading], duration_s: float) -> Usage:
    """One GPU's, at its mean rates between the exporter's refreshes. `readings` has each poll."""
    # An exporter repeats itself between refreshes. Even an idle GPU's energy rises, so a change marks one.
    fresh = [after for before, after in pairwise(readings) if before[1:] != after[1:]]
    if len(fresh) < LEAST_READINGS or fresh[-1].at_s - fresh[0].at_s < LEAST_SPAN_S:
        return Usage(None)
    first, last = fresh[0], fresh[-1]
    scale = duration_s / (last.at_s - first.at_s)
    busy_s = sum(after.busy_percent / 100 * (after.at_s - before.at_s) for before, after in pairwise(fresh))
    if first.energy_mj is None or last.energy_mj is None or last.energy_mj < first.energy_mj:
        return Usage(busy_s * scale)
    return Usage(busy_s * scale, (last.energy_mj - first.energy_mj) / 1000 * scale)


class DcgmMeter(Meter):
    """Sums over the exporters' GPUs, or over those of them that `only` names by index or UUID."""

    device = "GPU"
    resolves_calls = False
    method = (
        "GPU seconds and joules are DCGM's, of whole runs and with any other work on those GPUs. A short "
        f"run is played again until it has seen {LEAST_READINGS} refreshes and {LEAST_SPAN_S:g} s."
    )

    def __init__(self, urls: Sequence[str], only: Collection[str] = ()) -> None:
        self._urls, self._only = [f"{url.removesuffix('/metrics')}/metrics" for url in urls], only
        self._readings = defaultdict[str, list[Reading]](list)
        self._names: dict[str, str] = {}
        self._poller = Poller(self._poll, POLL_S)

    @property
    def gpu_names(self) -> list[str]:
        return list(self._names.values())

    def __enter__(self) -> Self:
        self._http = httpx.Client(trust_env=False, timeout=5)
        labels = set[str]()
        try:
            for url in self._urls:
                labels |= self._read(url)
            if missing := [name for name in self._only if name not in labels]:
                raise ServingError(f"no DCGM exporter shows a GPU {missing[0]!r}")
        except ServingError:
            self._http.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._poller.stop()
        self._http.close()

    def start(self) -> None:
        self._readings.clear()
        self._started_s = time.monotonic()
        self._poller.start()

    def needs_longer(self) -> bool:
        is_known = all(usage_of(self._readings[uuid].copy(), 1).busy_s is not None for uuid in self._names)
        return not is_known and time.monotonic() - self._started_s < _PATIENCE_S

    def stop(self) -> Usage:
        duration_s = time.monotonic() - self._started_s
        self._poller.stop()
        return Usage.total([usage_of(self._readings[uuid], duration_s) for uuid in self._names])

    def _poll(self) -> None:
        for url in self._urls:
            # A missed poll only widens the gap between two readings.
            with suppress(ServingError):
                self._read(url)

    def _read(self, url: str) -> set[str]:
        """Returns the indexes and UUIDs of the exporter's GPUs."""
        try:
            page = self._http.get(url).raise_for_status().text
            wanted = "\n".join(
                line for line in page.splitlines() if line.startswith((_BUSY_PERCENT, _ENERGY_MJ))
            )
            samples = [
                sample for family in text_string_to_metric_families(wanted) for sample in family.samples
            ]
        except (httpx.HTTPError, ValueError) as error:
            raise ServingError(f"cannot read the DCGM exporter at {url}: {error}") from error
        # A GPU that pods share is listed once for each.
        energy = {s.labels.get("UUID"): s.value for s in samples if s.name == _ENERGY_MJ}
        busy = {s.labels["UUID"]: s for s in samples if s.name == _BUSY_PERCENT and "UUID" in s.labels}
        if not busy:
            raise ServingError(f"{url} does not export {_BUSY_PERCENT}; DCGM has none for MIG slices")
        for uuid, sample in busy.items():
            if not self._only or uuid in self._only or sample.labels.get("gpu") in self._only:
                self._names[uuid] = sample.labels.get("modelName", "GPU")
                # DCGM's mark for a missing value is a huge number.
                if sample.value <= 100:
                    self._readings[uuid].append(Reading(time.monotonic(), sample.value, energy.get(uuid)))
        return {*busy, *(sample.labels.get("gpu", "") for sample in busy.values())}

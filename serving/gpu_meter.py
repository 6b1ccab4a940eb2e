"""GPU busy seconds and joules, from NVML.

The driver keeps a short ring of samples, each the share of the time since the one before in which a kernel
ran. They cover every process on the GPU, not only the engine.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import pynvml

from serving.errors import ServingError
from serving.meters import Meter, Poller, Usage, whole_sum

POLL_S = 0.02
# NVML documents sample periods from a sixth of a second up to this.
LONGEST_PERIOD_S = 1.0


class GpuMeter(Meter):
    """Sums over the GPUs. Open it with `with`, then `start` and `stop` it as often as needed."""

    device = "GPU"
    resolves_calls = True
    method = "GPU seconds and joules are NVML's busy time and energy, with any other work on those GPUs."

    def __init__(self, uuids: Iterable[str]) -> None:
        self._uuids = sorted(set(uuids))  # Replicas that share a GPU name it twice.
        self._tallies: list[_Tally] = []
        self._poller = Poller(self._poll, POLL_S)

    def __enter__(self) -> Self:
        try:
            pynvml.nvmlInit()
            self._handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in self._uuids]
        except pynvml.NVMLError as error:
            raise ServingError(f"NVML cannot read {', '.join(self._uuids)}: {error}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._poller.stop()
        pynvml.nvmlShutdown()

    def start(self) -> None:
        self._tallies = [_Tally(handle) for handle in self._handles]
        self._poller.start()

    def stop(self) -> Usage:
        """Waits for the sample that covers this moment, so start no new work until it returns."""
        self._poller.stop()
        joules = whole_sum([tally.joules() for tally in self._tallies])
        for tally in self._tallies:
            tally.take_samples()
        waiting = [tally for tally in self._tallies if tally.busy_s is not None]
        deadline_s = time.monotonic() + LONGEST_PERIOD_S
        while waiting and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
            waiting = [tally for tally in waiting if not tally.take_samples()]
        return Usage(whole_sum([tally.busy_s for tally in self._tallies]), joules)

    def _poll(self) -> None:
        for tally in self._tallies:
            tally.take_samples()
            tally.take_power()


class _Tally:
    """One GPU's account of one interval."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._sampled_us = 0
        self.busy_s: float | None = 0.0
        self.take_samples()
        if self.busy_s is not None:
            self.busy_s = 0.0  # What the ring held came before the interval.
        self._start_mj = _read(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        # GPUs before Volta have no energy counter, so their power is summed over time instead.
        self._power_j: float | None = 0.0 if self._start_mj is None else None
        self._power_read_s = time.monotonic()

    def take_samples(self) -> bool:
        """Add the samples that are new, and say if there were any."""
        if self.busy_s is None:
            return False
        try:
            _, ring = pynvml.nvmlDeviceGetSamples(
                self._handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, self._sampled_us
            )
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # That one only means nothing new.
                self.busy_s = None
            return False
        fresh = sorted((s.timeStamp, s.sampleValue.uiVal) for s in ring if s.timeStamp > self._sampled_us)
        for at_us, percent in fresh:
            self.busy_s += percent / 100 * min((at_us - self._sampled_us) / 1e6, LONGEST_PERIOD_S)
            self._sampled_us = at_us
        return bool(fresh)

    def take_power(self) -> None:
        if self._power_j is not None:
            power_mw, now_s = _read(pynvml.nvmlDeviceGetPowerUsage, self._handle), time.monotonic()
            elapsed_s, self._power_read_s = now_s - self._power_read_s, now_s
            self._power_j = None if power_mw is None else self._power_j + power_mw / 1000 * elapsed_s

    def joules(self) -> float | None:
        if self._start_mj is None:
            self.take_power()
            return self._power_j
        end_mj = _read(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        return None if end_mj is None else (end_mj - self._start_mj) / 1000


def _read(query: Callable[[object], Any], handle: object) -> int | None:
    try:
        return int(query(handle))
    except pynvml.NVMLError:
        return None

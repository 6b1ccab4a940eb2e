"""What engines use over an interval, and the meter for machines without a GPU."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil


@dataclass(frozen=True)
class Usage:
    """None where the hardware does not say."""

    busy_s: float | None
    joules: float | None = None


class Meter(Protocol):
    device: str  # "GPU" or "CPU", to label its figures.

    def start(self) -> None: ...

    def stop(self) -> Usage: ...


class CpuMeter:
    """CPU seconds of whole process trees."""

    device = "CPU"

    def __init__(self, root_pids: Sequence[int]) -> None:
        self._roots = [psutil.Process(pid) for pid in root_pids]
        self._before_s = 0.0

    def start(self) -> None:
        self._before_s = self._total_s()

    def stop(self) -> Usage:
        return Usage(max(0.0, self._total_s() - self._before_s))

    def _total_s(self) -> float:
        total_s = 0.0
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):
                total_s += sum(map(_cpu_s, [root, *root.children(recursive=True)]))
        return total_s


def _cpu_s(process: psutil.Process) -> float:
    try:
        times = process.cpu_times()
    except psutil.NoSuchProcess:
        return 0.0
    # A child's time moves to its parent's account when it ends.
    return times.user + times.system + times.children_user + times.children_system

"""What engines use over an interval, and the meter for machines without a GPU."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil


@dataclass(frozen=True)
class Usage:
    """None where the hardware does not say."""

    busy_s: float | None
    joules: float | None = None

    @classmethod
    def total(cls, parts: Sequence["Usage"]) -> "Usage":
        return cls(whole_sum([part.busy_s for part in parts]), whole_sum([part.joules for part in parts]))


def whole_sum(figures: Sequence[float | None]) -> float | None:
    """A sum of only some would pass for the whole, so there is none."""
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known and len(known) == len(figures) else None


class Meter(Protocol):
    device: str  # "GPU" or "CPU", to label its figures.
    resolves_calls: bool  # Whether it can measure an interval as short as one call.
    method: str  # For a report.

    def start(self) -> None: ...

    def needs_longer(self) -> bool:
        """Whether the interval is still too short for it."""
        return False

    def stop(self) -> Usage: ...


class Poller:
    """Calls `poll` from a thread, at once and then every `period_s`, between `start` and `stop`."""

    def __init__(self, poll: Callable[[], None], period_s: float) -> None:
        self._poll, self._period_s = poll, period_s
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._stopping.clear()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._poll()
            self._stopping.wait(self._period_s)


class CpuMeter(Meter):
    """CPU seconds of whole process trees."""

    device = "CPU"
    resolves_calls = True
    method = "No GPU was used: CPU seconds are the engines', summed over their threads."

    def __init__(self, root_pids: Callable[[], Sequence[int]]) -> None:
        """They are asked for at each reading, since an engine that restarts has a new one."""
        self._root_pids = root_pids
        self._before_s = 0.0

    def start(self) -> None:
        self._before_s = self._total_s()

    def stop(self) -> Usage:
        return Usage(max(0.0, self._total_s() - self._before_s))

    def _total_s(self) -> float:
        total_s = 0.0
        for pid in self._root_pids():
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(pid)
                total_s += sum(map(_cpu_s, [root, *root.children(recursive=True)]))
        return total_s


def _cpu_s(process: psutil.Process) -> float:
    try:
        times = process.cpu_times()
    except psutil.NoSuchProcess:
        return 0.0
    # A child's time moves to its parent's account when it ends.
    return times.user + times.system + times.children_user + times.children_system

"""The GPUs and cores that engines may use on this machine."""

import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    selector: str  # What names it in CUDA_VISIBLE_DEVICES.
    uuid: str
    name: str


@contextmanager
def nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def find_gpus() -> list[Gpu]:
    """The visible NVIDIA GPUs; none without a driver."""
    try:
        with nvml():
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            installed = [
                Gpu(str(index), pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))
                for index, handle in enumerate(handles)
            ]
    except pynvml.NVMLError:
        return []
    return visible(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible(installed: Sequence[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """NVML ignores the variable, so apply CUDA's rule: the list ends at the first entry that names no GPU."""
    if cuda_visible_devices is None:
        return list(installed)
    chosen: list[Gpu] = []
    for entry in map(str.strip, cuda_visible_devices.split(",")):
        if entry.startswith("MIG-"):
            matches = [Gpu(entry, entry, "MIG slice")]
        elif entry.startswith("GPU-"):
            matches = [gpu for gpu in installed if gpu.uuid.startswith(entry)]
        else:
            matches = [gpu for gpu in installed if gpu.selector == entry]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def usable_cores() -> int:
    # Hyperthreads add little to matrix work, except on the smallest machines.
    cores = min(max(psutil.cpu_count(logical=False) or 0, 2), os.cpu_count() or 1)
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # A container's quota, which reads "max" when there is none.
    with suppress(OSError, ValueError):
        quota_us, period_us = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota_us / period_us))
    return cores


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.machine()

"""The GPUs and cores that engines may use on this machine."""

import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml

from serving.errors import ServingError

_MOST_SLICES = 7
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_REMEDIES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "Install NVIDIA's driver, or give the container a GPU.",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "Load NVIDIA's driver, or give the container a GPU.",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver has changed since it was loaded, so reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: "Let this user read and write /dev/nvidia*.",
    pynvml.NVML_ERROR_GPU_IS_LOST: "Reboot, or name the other GPUs by UUID in CUDA_VISIBLE_DEVICES.",
}


@dataclass(frozen=True)
class Gpu:
    selector: str  # What names it in CUDA_VISIBLE_DEVICES.
    uuid: str
    name: str
    # None where NVML does not tell, as for a MIG slice or for memory that is shared with the CPU.
    total_bytes: int | None = None
    free_bytes: int | None = None
    architecture: str = ""  # Its compute capability, which decides vLLM's kernels.
    host_share: float = 1  # One over the machine's GPUs.


@contextmanager
def nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def find_gpus() -> list[Gpu]:
    """The visible NVIDIA GPUs. It is an error if the machine has one that NVML cannot read."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and (not chosen.strip() or chosen.strip().startswith("-")):
        return []
    installed, faults = [], {}
    try:
        with nvml():
            count = pynvml.nvmlDeviceGetCount()
            for index in range(count):
                try:
                    installed.append(_read_gpu(index, count))
                except pynvml.NVMLError as error:
                    faults[index] = error
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER and not has_nvidia_card():
            return []
        raise _explained("this machine's NVIDIA GPUs", error) from error
    gpus = visible(installed, chosen)
    # A broken GPU does not matter to an operator who has named others.
    if faults and (chosen is None or len(gpus) <= chosen.count(",")):
        raise _explained(f"GPU {min(faults)}", faults[min(faults)])
    return gpus


def _read_gpu(index: int, count: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    gpu = Gpu(str(index), pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    gpu = replace(gpu, architecture=f"{major}.{minor}", host_share=1 / count)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION):
            return gpu
        raise
    return replace(gpu, total_bytes=memory.total, free_bytes=memory.free)


def _explained(what: str, error: pynvml.NVMLError) -> ServingError:
    remedy = _REMEDIES.get(error.value, "See what `nvidia-smi` and `dmesg` say.")
    return ServingError(
        f"NVML cannot read {what}: {error}. {remedy} To run without a GPU, set CUDA_VISIBLE_DEVICES=-1"
    )


def has_nvidia_card(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether there is one on the bus, with or without a driver. Class 3 is a display or 3D controller."""
    for device in devices.glob("*"):
        with suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.strip() == "0x10de" and kind.startswith("0x03"):
                return True
    return False


def visible(installed: Sequence[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """NVML ignores the variable, so apply CUDA's rule: the list ends at the first entry that names no GPU."""
    if cuda_visible_devices is None:
        return list(installed)
    chosen: list[Gpu] = []
    for entry in map(str.strip, cuda_visible_devices.split(",")):
        if entry.startswith("MIG-"):
            architecture = ",".join(sorted({gpu.architecture for gpu in installed}))
            host_share = 1 / _MOST_SLICES / max(1, len(installed))
            matches = [Gpu(entry, entry, "MIG slice", architecture=architecture, host_share=host_share)]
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

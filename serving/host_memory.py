"""How much memory this process and its children could still take."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from serving.errors import ServingError

GIB = 2**30
SHM = Path("/dev/shm")
# The chart sets it from the downward API.
POD_REQUEST = "POD_MEMORY_REQUEST_BYTES"

# For each version of cgroups: its folder, the files with limits and with usage, and a prefix in memory.stat.
_V2 = ("", ("memory.max", "memory.high"), "memory.current", "")
_V1 = ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    available_bytes: int
    shm_free_bytes: int
    cgroup_free_bytes: int | None = None
    pod_request_bytes: int | None = None  # None outside a pod, and 0 in one that does not tell.


def read_host_memory(environment: Mapping[str, str]) -> HostMemory:
    memory = psutil.virtual_memory()
    shm_free_bytes = shutil.disk_usage(SHM).free if SHM.is_dir() else 0
    return HostMemory(
        memory.total, memory.available, shm_free_bytes, cgroup_free_bytes(), _pod_request(environment)
    )


def in_pod(environment: Mapping[str, str]) -> bool:
    return bool(environment.get("KUBERNETES_SERVICE_HOST") or environment.get(POD_REQUEST))


def _pod_request(environment: Mapping[str, str]) -> int | None:
    value = environment.get(POD_REQUEST) or "0"
    if not value.isdecimal():
        raise ServingError(f"{POD_REQUEST} must be a whole number of bytes, not {value!r}")
    return int(value) if in_pod(environment) else None


def cgroup_free_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int | None:
    """The least that is left under a limit of this process's cgroup, or of one above it."""
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return None
    free = []
    for _, controllers, path in entries:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, prefix = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        # A container may be told its path on the host, and have its own cgroup mounted at the top.
        for folder in (root / mount / each for each in (own, *own.parents)):
            for limit in limits:
                with suppress(OSError, ValueError):  # Without a limit the file is missing, or reads "max".
                    free.append(int((folder / limit).read_text()) - _held_bytes(folder, usage, prefix))
    return min(free, default=None)


def _held_bytes(folder: Path, usage: str, prefix: str) -> int:
    """Usage includes cached files, such as weights that were just downloaded, and those can be dropped."""
    held_bytes = int((folder / usage).read_text())
    with suppress(OSError):
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        held_bytes -= sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return held_bytes

"""How large a RAM tier each replica gets. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serving.host_memory import GIB, POD_REQUEST, HostMemory

# In multiples of the GPU's cache. The tier holds a copy of that cache, so only what lies above 1 is gained.
LEAST_MULTIPLE = 1.25
# Beyond this, a replica keeps more conversations than it can serve, and pinning the memory slows its start.
MOST_MULTIPLE = 4

# What is left to the gateway, the kernel and other programs.
_HOST_SHARE_KEPT = 0.1
_HOST_BYTES_KEPT = 2 * GIB
_CGROUP_BYTES_KEPT = GIB


@dataclass(frozen=True)
class Footprint:
    """What the engines of one launch take without a tier."""

    own_bytes: int
    shm_bytes: int
    host_share: float = 1  # Their part of the machine's GPUs. Other engines may come for the rest.


class Room(NamedTuple):
    """The memory that is there for tiers."""

    size_bytes: int
    source: str  # Completes "N GiB is spare ...".
    remedy: str


def room_for_tiers(memory: HostMemory, engines: Footprint, reserved_bytes: int) -> Room:
    """The tightest limit. `reserved_bytes` is what engines that are still starting will take."""
    taken_bytes = engines.own_bytes + reserved_bytes
    rooms = []
    if memory.pod_request_bytes is None:
        kept_bytes = max(_HOST_BYTES_KEPT, int(_HOST_SHARE_KEPT * memory.total_bytes))
        share_bytes = int((memory.total_bytes - kept_bytes) * engines.host_share)
        rooms += [
            Room(memory.available_bytes - kept_bytes - taken_bytes, "on this machine", "Free some memory"),
            Room(
                share_bytes - engines.own_bytes,
                "in these GPUs' share of this machine's memory",
                "Take more if no other engine needs it",
            ),
        ]
    else:
        remedy = "Request more" if memory.pod_request_bytes else f"Request some, and set {POD_REQUEST} to it"
        rooms += [
            Room(
                memory.pod_request_bytes - taken_bytes,
                "in the memory that the pod requests",
                f"{remedy} (in the chart, set resources.requests.memory)",
            ),
            Room(memory.available_bytes - taken_bytes, "on this node", "Free some memory"),
        ]
    if memory.cgroup_free_bytes is not None:
        free_bytes = memory.cgroup_free_bytes - _CGROUP_BYTES_KEPT - taken_bytes
        rooms.append(Room(free_bytes, "under the cgroup's memory limit", "Raise that limit"))
    rooms.append(
        Room(
            memory.shm_free_bytes - engines.shm_bytes - reserved_bytes,
            "in /dev/shm",
            "Enlarge it (mount -o remount,size=90% /dev/shm, or Docker's --shm-size)",
        )
    )
    tightest = min(rooms, key=lambda room: room.size_bytes)
    return tightest._replace(size_bytes=max(0, tightest.size_bytes))


def least_bytes(cache_bytes: Sequence[int], ranks: int) -> int:
    return math.ceil(LEAST_MULTIPLE * ranks * sum(cache_bytes))


def tier_bytes(cache_bytes: Sequence[int], ranks: int, room_bytes: int) -> list[int]:
    """For one rank of each replica, given its GPU cache. All get the same multiple, however small."""
    multiple = min(MOST_MULTIPLE, room_bytes / (ranks * sum(cache_bytes)))
    return [int(multiple * each) for each in cache_bytes]


def as_gib(size_bytes: float) -> str:
    """Three significant digits, rounded down."""
    gib = size_bytes / GIB
    if gib <= 0:
        return "0"
    decimals = max(0, 2 - math.floor(math.log10(gib)))
    text = f"{math.floor(round(gib * 10**decimals, 6)) / 10**decimals:.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text

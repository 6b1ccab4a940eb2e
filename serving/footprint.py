"""The memory that a replica will take, estimated before vLLM has measured it. No I/O."""

from collections.abc import Sequence

from serving.flags import ExtraFlags
from serving.host_memory import GIB
from serving.placement import Placement
from serving.ram_tier import Footprint

# An allowance for each worker: its process, its part of the API server, and the caches of both.
_GPU_WORKER_BYTES = 8 * GIB
_CPU_WORKER_BYTES = 2 * GIB
# Workers pass their messages through /dev/shm.
_WORKER_SHM_BYTES = GIB // 2


def usable_gpu_bytes(placement: Placement, flags: ExtraFlags) -> int | None:
    """What the replica can have of the GPU that gives it least: its share, if that much is free."""
    share = flags.number("--gpu-memory-utilization") or 1
    sizes = []
    for gpu in placement.gpus:
        if gpu.total_bytes is None or gpu.free_bytes is None:
            return None
        sizes.append(min(gpu.free_bytes, int(share * gpu.total_bytes)))
    return min(sizes, default=None)


def cache_bytes(placement: Placement, flags: ExtraFlags, weights_bytes: int) -> int | None:
    """One rank's KV cache, over all of its GPUs. An estimate is on the high side."""
    if given_bytes := flags.number("--kv-cache-memory-bytes"):
        return int(given_bytes) * flags.workers_per_rank or None
    if (gpu_bytes := usable_gpu_bytes(placement, flags)) is None:
        return None
    if flags.is_on("--enable-expert-parallel"):
        weights_bytes //= flags.ranks
    weights_bytes = max(0, weights_bytes - _offloaded_bytes(flags) * flags.workers_per_rank)
    left_bytes = gpu_bytes * flags.workers_per_rank - weights_bytes
    return left_bytes if left_bytes > 0 else None


def footprint(placements: Sequence[Placement], flags: ExtraFlags, weights_bytes: int) -> Footprint:
    ranks = len(placements) * flags.ranks
    workers = ranks * flags.workers_per_rank
    shm_bytes = workers * _WORKER_SHM_BYTES
    if gpus := {gpu for placement in placements for gpu in placement.gpus}:
        own_bytes = workers * (_GPU_WORKER_BYTES + _offloaded_bytes(flags))
        return Footprint(own_bytes, shm_bytes, sum(gpu.host_share for gpu in gpus))
    # The weights are widened to float32, and the first cache is in RAM too.
    rank_bytes = 2 * weights_bytes + (cache_bytes(placements[0], flags, weights_bytes) or 0)
    return Footprint(workers * _CPU_WORKER_BYTES + ranks * rank_bytes, shm_bytes)


def _offloaded_bytes(flags: ExtraFlags) -> int:
    return int((flags.number("--cpu-offload-gb") or 0) * GIB)

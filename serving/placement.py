"""Which GPUs each replica gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from serving.errors import ServingError
from serving.hardware import Gpu
from serving.host_memory import GIB

# The rest holds the replicas' CUDA contexts, which vLLM does not count against its share.
SHARED_MEMORY_FRACTION = 0.9
# What a pooling model gets beside its weights, for a batch's activations and, if it is a decoder, its cache.
_POOLING_MARGIN, _POOLING_WORK_BYTES = 1.25, 2 * GIB
_UNKNOWN_POOLING_FRACTION = 0.15
_LEAST_LEFT_FRACTION = 0.1


@dataclass(frozen=True)
class Placement:
    gpus: tuple[Gpu, ...] = ()
    memory_fraction: float | None = None  # None when the replica has its GPUs to itself.
    # vLLM sizes its cache by watching free memory change, so those on one GPU start one wave after another.
    wave: int = 0

    def shares_a_gpu_with(self, other: "Placement") -> bool:
        return not set(self.gpus).isdisjoint(other.gpus)


def place(replicas: int, gpus: Sequence[Gpu], gpus_per_replica: int) -> list[Placement]:
    """Deal replicas out over groups of GPUs, sharing a group only when there are too few."""
    groups = len(gpus) // gpus_per_replica
    if not groups:
        raise ServingError(
            f"the parallel sizes need {gpus_per_replica} GPUs a replica; this machine shows {len(gpus)}"
        )
    placements = []
    for replica in range(replicas):
        wave, group = divmod(replica, groups)
        sharers = len(range(group, replicas, groups))
        first = group * gpus_per_replica
        fraction = round(SHARED_MEMORY_FRACTION / sharers, 3) if sharers > 1 else None
        placements.append(Placement(tuple(gpus[first : first + gpus_per_replica]), fraction, wave))
    return placements


def pooling_fraction(weights_bytes: int, gpus: Sequence[Gpu]) -> float:
    """What a pooling model gets of a GPU that it shares. `weights_bytes` is 0 if it is not known."""
    total_bytes = min(gpu.total_bytes or 0 for gpu in gpus)
    if not (weights_bytes and total_bytes):
        return _UNKNOWN_POOLING_FRACTION
    return math.ceil(100 * (_POOLING_MARGIN * weights_bytes + _POOLING_WORK_BYTES) / total_bytes) / 100


def place_beside(
    placed: Sequence[Placement], fractions: Sequence[float], gpus: Sequence[Gpu]
) -> tuple[list[Placement], list[Placement]]:
    """Add engines that each need a fraction of one GPU. Gives what is left to `placed`, and their own.

    They take the GPUs that are spare, and without any, the last ones.
    """
    used = {gpu for placement in placed for gpu in placement.gpus}
    hosts = [gpu for gpu in gpus if gpu not in used] or list(reversed(gpus))
    guests = [(hosts[number % len(hosts)], fraction) for number, fraction in enumerate(fractions)]
    taken = {gpu: sum(fraction for host, fraction in guests if host == gpu) for gpu in gpus}
    if (most := max(taken.values())) > SHARED_MEMORY_FRACTION - _LEAST_LEFT_FRACTION and used >= {*gpus}:
        raise ServingError(
            f"the pooling models would take {most:.0%} of a GPU that they share. "
            "Give each a smaller --gpu-memory-utilization, or run them elsewhere with `warmline engine`"
        )

    def narrowed(placement: Placement) -> Placement:
        if not (lost := max(taken[gpu] for gpu in placement.gpus)):
            return placement
        sharers = sum(map(placement.shares_a_gpu_with, placed))
        return replace(placement, memory_fraction=round((SHARED_MEMORY_FRACTION - lost) / sharers, 3))

    added: list[Placement] = []
    for gpu, fraction in guests:
        is_alone = gpu not in used and taken[gpu] == fraction
        wave = sum(gpu in other.gpus for other in (*placed, *added))
        added.append(Placement((gpu,), None if is_alone else fraction, wave))
    return list(map(narrowed, placed)), added


def gpus_held(placement: Placement, everyone: Sequence[Placement]) -> float:
    """Engines on one GPU hold it in proportion to the memory that each is given."""

    def claim(each: Placement) -> float:
        return each.memory_fraction or 1.0

    return sum(
        claim(placement) / sum(claim(other) for other in everyone if gpu in other.gpus)
        for gpu in placement.gpus
    )

"""Which GPUs each replica gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from serving.errors import ServingError
from serving.hardware import Gpu

# The rest holds the replicas' CUDA contexts, which vLLM does not count against its share.
SHARED_MEMORY_FRACTION = 0.9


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

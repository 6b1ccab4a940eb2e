"""The command and environment of each replica."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from serving import model_files, vllm_flags
from serving.engines import Engine, choose_engine
from serving.flags import ExtraFlags, Flags, split_model, with_dashes
from serving.hardware import find_gpus, usable_cores
from serving.model_flags import model_flags
from serving.placement import Placement, place
from serving.ports import LOOPBACK
from serving.progress import Progress
from serving.vllm_help import offered_flags


@dataclass(frozen=True)
class Launch:
    """One replica, all but its address."""

    engine: Engine
    model: str
    flags: list[str]
    environment: dict[str, str]
    placement: Placement

    def argv(self, host: str, port: int) -> list[str]:
        return [*self.engine.command, self.model, "--host", host, "--port", str(port), *self.flags]


def plan_launches(
    arguments: Sequence[str], progress: Progress, replicas: int = 1, host: str = LOOPBACK
) -> list[Launch]:
    """`arguments` is the operator's `[MODEL] [FLAGS]...`."""
    named, words = split_model(arguments)
    extra = ExtraFlags(words)
    engine = choose_engine(find_gpus())
    model = engine.default_model if named is None else named
    model_files.check_model(model)
    if not engine.gpus:
        placements = [Placement()] * replicas
    else:
        local_gpus = len(engine.gpus) if extra.spans_machines else extra.gpus_per_replica
        placements = place(replicas, engine.gpus, local_gpus)
    private = host == LOOPBACK and not extra.spans_machines
    return [
        Launch(
            engine, model, flags, _environment(engine, placement, replicas, private, os.environ), placement
        )
        for placement, flags in zip(
            placements, _flags(engine, model, extra, placements, progress), strict=True
        )
    ]


def _flags(
    engine: Engine, model: str, extra: ExtraFlags, placements: list[Placement], progress: Progress
) -> list[list[str]]:
    if not engine.is_vllm:
        defaults: Flags = {"--shutdown-timeout": str(vllm_flags.DRAIN_S)}
        return [[with_dashes(word) for word in extra.over(defaults)] for _ in placements]
    flags_for = model_flags(engine, offered_flags(engine, progress), model, extra, progress)
    return [extra.over(flags_for(placement.memory_fraction)) for placement in placements]


def _environment(
    engine: Engine, placement: Placement, replicas: int, private: bool, inherited: Mapping[str, str]
) -> dict[str, str]:
    defaults = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    if engine.is_vllm:
        defaults |= vllm_flags.ENVIRONMENT
        if private:
            # Its workers' own sockets would otherwise use the machine's outward address.
            defaults["VLLM_HOST_IP"] = LOOPBACK
    if placement.gpus:
        selectors = ",".join(gpu.selector for gpu in placement.gpus)
        # NVML counts GPUs in bus order, and CUDA by default does not.
        return {**defaults, **inherited, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": selectors}
    defaults["OMP_NUM_THREADS"] = str(max(1, usable_cores() // replicas))
    # Threads that spin while they wait slow each other badly as soon as anything else wants a core,
    # and their spinning would count as CPU seconds.
    defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    if engine.is_vllm and replicas > 1:
        # Each replica would pin its threads to the same cores.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    return {**defaults, **inherited}

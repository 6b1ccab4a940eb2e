"""The command and environment of each replica."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from serving import model_files, preflight, tiers, vllm_flags
from serving.engines import Engine, choose_engine
from serving.errors import ServingError
from serving.flags import ExtraFlags, Flags, split_model, with_dashes
from serving.footprint import footprint
from serving.gpu_software import read_gpu_software
from serving.hardware import find_gpus, usable_cores
from serving.kv_dir import KvDir
from serving.leases import Lease
from serving.model_flags import model_flags
from serving.placement import Placement, place, place_beside, pooling_fraction
from serving.ports import LOOPBACK
from serving.progress import Progress
from serving.runner import is_pooling
from serving.shared_tier import SharedTier, identify, pinned
from serving.tiers import SIZE_FLAG, RamTier
from serving.vllm_flags import Offered
from serving.vllm_help import offered_flags
from serving.weights import weights_bytes


@dataclass(frozen=True)
class Launch:
    """One replica, all but its address."""

    engine: Engine
    model: str
    flags: list[str]
    environment: dict[str, str]
    placement: Placement
    tier: RamTier
    shared: SharedTier | None = None
    is_pooling: bool = False

    @property
    def kv_folder(self) -> Path | None:
        if not self.shared:
            return None
        return self.shared.folder(self.placement, ExtraFlags(self.flags), self.environment)

    @property
    def tiers_summary(self) -> str:
        return self.tier.summary + (f"\nIt shares its KV cache in {self.kv_folder}" if self.shared else "")

    def argv(self, host: str, port: int) -> list[str]:
        return [*self.engine.command, self.model, "--host", host, "--port", str(port), *self.flags]

    def without_tier(self) -> "Launch":
        flags = ExtraFlags(self.flags).replacing(SIZE_FLAG, None).words
        return replace(self, flags=flags, tier=RamTier(None, "no RAM tier: it did not start with one"))

    def identified_again(self, progress: Progress) -> "Launch":
        """The weights, or vLLM itself, may have been replaced since it was planned."""
        if not self.shared:
            return self
        shared = identify(self.shared.kv_dir, self.engine, self.model, ExtraFlags(self.flags), progress)
        return replace(self, shared=shared)


class _Wanted(NamedTuple):
    """A model, and the operator's flags for it."""

    model: str
    extra: ExtraFlags
    is_pooling: bool


def plan_launches(
    arguments: Sequence[str],
    progress: Progress,
    replicas: int = 1,
    host: str = LOOPBACK,
    lease: Lease | None = None,
    kv_dir: KvDir | None = None,
    pooling: Sequence[Sequence[str]] = (),
) -> list[Launch]:
    """`arguments` is the operator's `[MODEL] [FLAGS]...`. The tiers' memory is reserved on `lease`.

    `pooling` has the same words for each pooling model beside it. Each gets one replica, after the others.
    """
    named, words = split_model(arguments)
    extra, beside = ExtraFlags(words), list(map(_pooling_model, pooling))
    engine = choose_engine(find_gpus())
    model = engine.default_model if named is None else named
    model_files.check_model(model)
    placements, beside_placements = _placements(engine, extra, replicas, beside)
    if engine.gpus:
        # First, since vLLM may not even list its flags on such a host.
        preflight.report(preflight.check_software(read_gpu_software(engine)), progress.say)
    if kv_dir:
        extra = pinned(model, extra)
    offered = offered_flags(engine, progress) if engine.is_vllm else {}
    planner = _Planner(engine, offered, replicas + len(beside), host, progress)
    others = [
        launch
        for wanted, placement in zip(beside, beside_placements, strict=True)
        for launch in planner.launches(wanted, [placement])
    ]
    wanted = _Wanted(model, extra, is_pooling(model, extra))
    return planner.launches(wanted, placements, lease, kv_dir, others) + others


def _pooling_model(arguments: Sequence[str]) -> _Wanted:
    model, words = split_model(arguments)
    if model is None:
        raise ServingError(
            "--pooling-model takes a model's name or folder, and then any flags for its engine"
        )
    model_files.check_model(model)
    if (extra := ExtraFlags(words)).gpus_per_replica > 1:
        raise ServingError(f"--pooling-model gives {model} one GPU. For more, run it with `warmline engine`")
    return _Wanted(model, extra, is_pooling=True)


def _placements(
    engine: Engine, extra: ExtraFlags, replicas: int, beside: Sequence[_Wanted]
) -> tuple[list[Placement], list[Placement]]:
    if not (gpus := engine.gpus):
        return [Placement()] * replicas, [Placement()] * len(beside)
    placed = place(replicas, gpus, len(gpus) if extra.spans_machines else extra.gpus_per_replica)
    fractions = [
        own.number("--gpu-memory-utilization") or pooling_fraction(weights_bytes(model, own), gpus)
        for model, own, _ in beside
    ]
    return place_beside(placed, fractions, gpus)


@dataclass(frozen=True)
class _Planner:
    engine: Engine
    offered: Offered
    # Of all models. Without a GPU they share the cores.
    engines: int
    host: str
    progress: Progress

    def launches(
        self,
        wanted: _Wanted,
        placements: list[Placement],
        lease: Lease | None = None,
        kv_dir: KvDir | None = None,
        others: Sequence[Launch] = (),
    ) -> list[Launch]:
        engine, offered, progress, (model, extra, _) = self.engine, self.offered, self.progress, wanted
        flags = self._flags(wanted, placements)
        obstacle = tiers.POOLING_OBSTACLE if wanted.is_pooling else tiers.obstacle(engine, offered, flags[0])
        if obstacle and (
            kv_dir or (tiers.asked_gib(extra) and (wanted.is_pooling or SIZE_FLAG not in offered))
        ):
            raise ServingError(f"{'--kv-dir' if kv_dir else SIZE_FLAG} cannot be used: {obstacle}")
        size_bytes = weights_bytes(model, extra) if engine.gpus or not obstacle else 0
        preflight.report(preflight.check_memory(placements, flags, size_bytes), progress.say)
        shared = identify(kv_dir, engine, model, extra, progress) if kv_dir else None
        if obstacle:
            ram_tiers = [tiers.left_alone(extra, obstacle)] * len(placements)
        else:
            beside_bytes = sum(
                footprint([each.placement], ExtraFlags(each.flags), 0).own_bytes for each in others
            )
            ram_tiers = tiers.size_ram_tiers(placements, flags, size_bytes, bool(kv_dir), lease, beside_bytes)
        return [
            Launch(
                engine,
                model,
                own_flags.replacing(SIZE_FLAG, tier.gib).words,
                _environment(engine, placement, extra, self.engines, self.host, os.environ),
                placement,
                tier,
                shared,
                wanted.is_pooling,
            )
            for placement, own_flags, tier in zip(placements, flags, ram_tiers, strict=True)
        ]

    def _flags(self, wanted: _Wanted, placements: list[Placement]) -> list[ExtraFlags]:
        engine, extra = self.engine, wanted.extra
        runner: Flags = {"--runner": "pooling"} if wanted.is_pooling else {}
        if not engine.is_vllm:
            defaults = runner | {"--shutdown-timeout": str(vllm_flags.DRAIN_S)}
            return [ExtraFlags([with_dashes(word) for word in extra.over(defaults)]) for _ in placements]
        flags_for: Callable[[float | None], Flags]
        if wanted.is_pooling:
            flags_for = partial(vllm_flags.vllm_flags, self.offered, None, bool(engine.gpus))
        else:
            flags_for = model_flags(engine, self.offered, wanted.model, extra, self.progress)
        return [ExtraFlags(extra.over(runner | flags_for(each.memory_fraction))) for each in placements]


def _environment(
    engine: Engine,
    placement: Placement,
    flags: ExtraFlags,
    replicas: int,
    host: str,
    inherited: Mapping[str, str],
) -> dict[str, str]:
    defaults = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    if engine.is_vllm:
        defaults |= vllm_flags.ENVIRONMENT
        if host == LOOPBACK and not flags.spans_machines:
            # Its workers' own sockets would otherwise use the machine's outward address.
            defaults["VLLM_HOST_IP"] = LOOPBACK
        if flags.ranks > 1:
            # Each rank is a process.
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    if placement.gpus:
        selectors = ",".join(gpu.selector for gpu in placement.gpus)
        # NVML counts GPUs in bus order, and CUDA by default does not.
        return {**defaults, **inherited, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": selectors}
    defaults["OMP_NUM_THREADS"] = str(max(1, usable_cores() // (replicas * flags.gpus_per_replica)))
    # Threads that spin while they wait slow each other badly as soon as anything else wants a core,
    # and their spinning would count as CPU seconds.
    defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    if engine.is_vllm and replicas > 1:
        # Each replica would pin its threads to the same cores.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    return {**defaults, **inherited}

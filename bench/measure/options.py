"""What the operator asked the bench for."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bench.errors import BenchError
from bench.measure.arms import NAMES, ROUND_ROBIN, STICKY, WARMLINE, Arm
from bench.measure.load import Load
from bench.measure.peers import how_to_get, program_of
from bench.policies import Policies, policy_settings
from bench.workloads.faults import chosen_faults
from bench.workloads.replies import LENGTHS
from bench.workloads.sizes import CPU_SIZES, GPU_SIZES, Sizes
from serving.kv_dir import KvDir

FLEET, OUTGROWING = "fleet", "outgrowing"


@dataclass(frozen=True, kw_only=True)
class Options:
    """None, or nothing, leaves a choice to the bench."""

    # `[MODEL] [ENGINE FLAGS]...`
    arguments: Sequence[str] = ()
    replicas: int | None = None
    kv_dir: KvDir | None = None
    # By program.
    peer_paths: Mapping[str, str] = field(default_factory=dict)
    urls: Sequence[str] = ()
    replica_urls: Sequence[str] = ()
    api_key: str | None = None
    context_tokens: int | None = None
    gpus: Sequence[str] = ()
    dcgm_urls: Sequence[str] = ()

    workloads: Sequence[str] = ()
    mixed_day: bool = False
    faults: Sequence[str] = ()
    replies: Sequence[str] = ()
    replace_replica: bool | None = None
    arms: Sequence[str] = ()
    policy: str | None = None
    own_policies: Policies = field(default_factory=dict)
    # Whether to take the sizes for a CPU, and the fields of `Sizes` that were given.
    small: bool | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)
    concurrencies: Sequence[int] = ()
    rates: Sequence[float] = ()
    open_conversations: int | None = None
    pauses: bool = False
    conversations: int | None = None
    turn_limit_s: float | None = None
    gpu_hour_price: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        chosen_faults(self.faults)
        _require_known("--replies", self.replies, LENGTHS)
        if self.mixed_day and self.faults:
            raise BenchError("--mixed-day gives each kind of client its own fault; leave --fault out")
        if self.open_conversations and self.turn_limit_s:
            raise BenchError("--open has one call in flight, so it has no --capacity")
        if self.mixed_day and self.turn_limit_s and not self.loads:
            raise BenchError("--capacity on a mixed day needs a --concurrency to start from")
        numbers = [*self.rates, self.turn_limit_s, self.gpu_hour_price, *self.sizes.values()]
        if not all(math.isfinite(number) for number in numbers if isinstance(number, float)):
            raise BenchError("every number must be finite")
        if self.concurrencies and self.rates:
            raise BenchError("give --concurrency or --rate, not both")
        if self.is_remote:
            self._check_remote()
        elif self.gpus or self.dcgm_urls:
            raise BenchError("--gpu and --dcgm go with --url or --replica; a launched stack's GPUs are known")
        else:
            policy_settings(self.policy or "default", self.own_policies)

    def _check_remote(self) -> None:
        if flags := [word for n, word in enumerate(self.arguments) if n or word.startswith("-")]:
            raise BenchError(
                f"unexpected {flags[0]!r}: a running server takes a model's name and no engine flag"
            )
        if self.replicas:
            raise BenchError("--replicas is for a launched stack; name running engines with --replica URL")
        if self.replace_replica:
            raise BenchError("--replace-replica is for a launched stack: the bench stops no engine of yours")
        if self.kv_dir:
            raise BenchError("--kv-dir is for a launched stack; give it to the engines when you start them")
        if self.own_policies:
            raise BenchError(
                "--gateway-config is for a launched stack; a running gateway has its own policies"
            )
        if self.peer_paths:
            raise BenchError(
                f"--{next(iter(self.peer_paths))} is for a launched stack. In front of running engines, "
                "start the router yourself and give --url NAME=URL"
            )

    @property
    def is_remote(self) -> bool:
        return bool(self.urls or self.replica_urls)

    @property
    def loads(self) -> list[Load]:
        closed = [Load(concurrency=each) for each in sorted(set(self.concurrencies))]
        taking_turns = [Load(1, open=self.open_conversations)] if self.open_conversations else []
        return [*taking_turns, *closed, *(Load(rate=each) for each in sorted(set(self.rates)))]

    @property
    def workload_names(self) -> Sequence[str]:
        return self.workloads or ([FLEET] if self.mixed_day else [])

    @property
    def replaces_replica(self) -> bool:
        if self.replace_replica is None:
            return self.mixed_day and not self.is_remote
        return self.replace_replica

    @property
    def is_serial(self) -> bool:
        if self.turn_limit_s:
            return False
        if self.loads:
            return all(load.is_serial for load in self.loads)
        return self.mixed_day or not {FLEET, OUTGROWING} & {*self.workloads}

    def sizes_for(self, on_cpu: bool) -> Sizes:
        defaults = CPU_SIZES if (on_cpu if self.small is None else self.small) else GPU_SIZES
        return replace(defaults, **{name: value for name, value in self.sizes.items() if value is not None})

    def chosen(self, arms: Sequence[Arm]) -> list[Arm]:
        names = [arm.name for arm in arms]
        if ROUND_ROBIN in self.arms and ROUND_ROBIN not in names:
            raise BenchError("--arm round-robin needs at least two replicas")
        names += dict.fromkeys(arm.program for arm in arms if arm.program)
        for name in self.arms:
            if name not in names and not self.is_remote and (program := program_of(name)):
                raise BenchError(f"--arm {name}: {program} is not on PATH; {how_to_get(program)}")
        _require_known("--arm", self.arms, names)
        if self.arms:
            chosen = [arm for arm in arms if arm.name in self.arms or arm.program in self.arms]
        elif self.mixed_day or OUTGROWING in self.workloads:
            # These compare routers, and sticky stands in for one where there is no other.
            chosen = [arm for arm in arms if arm.name not in NAMES or arm.name == WARMLINE]
            chosen = [arm for arm in arms if arm.name == STICKY and len(chosen) < 2] + chosen
        else:
            chosen = list(arms)
        if self.is_serial and all(arm.needs_load for arm in chosen):
            raise BenchError(f"--arm {chosen[0].name} holds calls back, so it needs --concurrency or --rate")
        return chosen


def _require_known(option: str, given: Sequence[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise BenchError(f"{option}: {unknown[0]!r} is not one of {', '.join(known)}")

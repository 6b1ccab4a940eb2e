"""What the operator asked the bench for."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bench.errors import BenchError
from bench.measure.arms import ROUND_ROBIN, Arm
from bench.measure.load import Load
from bench.workloads.faults import chosen_faults
from bench.workloads.sizes import CPU_SIZES, GPU_SIZES, Sizes
from gateway.prompt.policy import policy_fields


@dataclass(frozen=True, kw_only=True)
class Options:
    """None, or nothing, leaves a choice to the bench."""

    # `[MODEL] [ENGINE FLAGS]...`
    arguments: Sequence[str] = ()
    replicas: int | None = None
    urls: Sequence[str] = ()
    replica_urls: Sequence[str] = ()
    api_key: str | None = None
    context_tokens: int | None = None
    gpus: Sequence[str] = ()
    dcgm_urls: Sequence[str] = ()

    workloads: Sequence[str] = ()
    faults: Sequence[str] = ()
    arms: Sequence[str] = ()
    policy: str | None = None
    # Whether to take the sizes for a CPU, and the fields of `Sizes` that were given.
    small: bool | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)
    concurrencies: Sequence[int] = ()
    rates: Sequence[float] = ()
    conversations: int | None = None
    turn_limit_s: float | None = None
    gpu_hour_price: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        chosen_faults(self.faults)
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
            _require_known("--policy", [self.policy] if self.policy else [], policy_fields({}))

    def _check_remote(self) -> None:
        if flags := [word for n, word in enumerate(self.arguments) if n or word.startswith("-")]:
            raise BenchError(
                f"unexpected {flags[0]!r}: a running server takes a model's name and no engine flag"
            )
        if self.replicas:
            raise BenchError("--replicas is for a launched stack; name running engines with --replica URL")

    @property
    def is_remote(self) -> bool:
        return bool(self.urls or self.replica_urls)

    @property
    def loads(self) -> list[Load]:
        closed = [Load(concurrency=each) for each in sorted(set(self.concurrencies))]
        return closed or [Load(rate=each) for each in sorted(set(self.rates))]

    @property
    def is_serial(self) -> bool:
        if self.turn_limit_s:
            return False
        return all(load.is_serial for load in self.loads) if self.loads else "fleet" not in self.workloads

    def sizes_for(self, on_cpu: bool) -> Sizes:
        defaults = CPU_SIZES if (on_cpu if self.small is None else self.small) else GPU_SIZES
        return replace(defaults, **{name: value for name, value in self.sizes.items() if value is not None})

    def chosen(self, arms: Sequence[Arm]) -> list[Arm]:
        names = [arm.name for arm in arms]
        if ROUND_ROBIN in self.arms and ROUND_ROBIN not in names:
            raise BenchError("--arm round-robin needs at least two replicas")
        _require_known("--arm", self.arms, names)
        return [arm for arm in arms if not self.arms or arm.name in self.arms]


def _require_known(option: str, given: Sequence[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise BenchError(f"{option}: {unknown[0]!r} is not one of {', '.join(known)}")

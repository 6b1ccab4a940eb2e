"""The engine of each launch, as the launcher plans it."""

from collections.abc import Mapping, Sequence

from bench.accept import plan
from bench.measure.launched import NO_TIER, with_flags
from serving.flags import ExtraFlags, split_model
from serving.footprint import cache_bytes
from serving.host_memory import GIB
from serving.launch import Launch, plan_launches
from serving.leases import Lease
from serving.progress import Progress
from serving.tiers import CONNECTOR_FLAG, SIZE_FLAG, asked_gib
from serving.weights import weights_bytes


class CannotRun(Exception):
    """This host lacks something that a launch needs. The stack is not at fault."""


class Launches:
    """Plan each once the one before has stopped, since it is given the memory that is free then."""

    def __init__(self, arguments: Sequence[str], progress: Progress, lease: Lease) -> None:
        self._arguments, self._progress, self._lease = arguments, progress, lease
        self._given = ExtraFlags(split_model(arguments)[1])
        self._tier_bound_bytes: int | None = None
        self.default = self._planned(arguments)

    def named(self, name: str, scale: plan.Scale, default_tokens: int | None) -> Launch:
        """`default_tokens` is the cache that the default launch reported, if it started."""
        if name == plan.DEFAULT:
            return self.default
        flags = ExtraFlags(self.default.flags)
        default_bytes = cache_bytes(self.default.placement, flags, weights_bytes(self.default.model, flags))
        bounds = plan.cache_bounds(scale, default_bytes, default_tokens)
        if name == plan.TIER:
            return self._with_tier(bounds)
        return self._bounded(self._tier_bound_bytes or bounds[0], NO_TIER)

    def _with_tier(self, bounds: Sequence[int]) -> Launch:
        tier = {CONNECTOR_FLAG: None} | ({} if asked_gib(self._given) else {SIZE_FLAG: None})
        for size_bytes in bounds:
            launch, least_gib = self._bounded(size_bytes, tier), plan.LEAST_TIER_MULTIPLE * size_bytes / GIB
            if float(launch.tier.gib or 0) >= least_gib:
                self._tier_bound_bytes = size_bytes
                return launch
        raise CannotRun(
            f"even with the smallest cache, the agents need a RAM tier of {least_gib:.3g} GiB, "
            f"and on this host the engine gets {launch.tier.summary}"
        )

    def _bounded(self, size_bytes: int, tier: Mapping[str, str | None]) -> Launch:
        each_gpu_bytes = size_bytes // self._given.workers_per_rank
        changes = {plan.CACHE_FLAG: str(each_gpu_bytes), "--num-gpu-blocks-override": None}
        # vLLM does not start with a context that its cache cannot hold,
        if self._given.value("--max-model-len") is not None:
            changes["--max-model-len"] = "auto"
        # nor, on a GPU, with more calls at once than it has Mamba states for.
        if ExtraFlags(self.default.flags).value("--max-num-seqs") is None:
            changes["--max-num-seqs"] = str(plan.MOST_CALLS)
        return self._planned(with_flags(self._arguments, {**changes, **tier}))

    def _planned(self, arguments: Sequence[str]) -> Launch:
        self._lease.reserve(0)
        [launch] = plan_launches(arguments, self._progress, lease=self._lease)
        return launch

"""From the costs of calls to the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.collect import Cost
from bench.errors import BenchError
from bench.workloads import Workload


@dataclass(frozen=True)
class Pair:
    """The same work with the cache off and on."""

    off: Cost
    on: Cost

    @property
    def saved_s(self) -> float:
        return self.off.prefill_s - self.on.prefill_s


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    steps: list[Pair]
    total: Pair
    per_turn: Pair


@dataclass(frozen=True)
class Setting:
    """What the figures were measured on."""

    engine: str
    model: str
    hardware: str
    device: str
    output_tokens: int


@dataclass(frozen=True)
class Result:
    setting: Setting
    comparisons: list[Comparison]


def compare(workload: Workload, off: Sequence[Cost], on: Sequence[Cost]) -> Comparison:
    steps = [Pair(*costs) for costs in zip(off, on, strict=True)]
    for number, step in enumerate(steps, 1):
        place = f"{workload.name.lower()}, {workload.step} {number}"
        if step.off.sent_tokens != step.on.sent_tokens:
            raise BenchError(f"the two arms got different prompts ({place}), so they cannot be compared")
        if step.off.prefilled_tokens != step.off.sent_tokens:
            raise BenchError(f"the engine reused tokens with its cache off ({place})")
    total = Pair(_sum(off), _sum(on))
    return Comparison(workload, steps, total, Pair(_sum(off, workload.turns), _sum(on, workload.turns)))


def _sum(costs: Sequence[Cost], divided_by: int = 1) -> Cost:
    def known(figures: list[float | None]) -> float | None:
        return None if None in figures else sum(filter(None, figures)) / divided_by

    return Cost(
        sum(cost.sent_tokens for cost in costs) / divided_by,
        sum(cost.prefilled_tokens for cost in costs) / divided_by,
        sum(cost.prefill_s for cost in costs) / divided_by,
        known([cost.busy_s for cost in costs]),
        known([cost.joules for cost in costs]),
    )

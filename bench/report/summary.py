"""From the calls of runs to the figures that are reported."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from bench.errors import BenchError
from bench.measure.arms import CACHE_OFF, NAMES
from bench.measure.load import Load
from bench.measure.play import Run, Sample
from bench.report.model import Capacity, Figures, Report, Result, Setting, Spread
from bench.report.removal import is_shorter, with_removal
from bench.workloads.model import Workload
from serving.meters import Usage, whole_sum

# Of one run. None is not measured.
Values = dict[str, float | None]
AnyReport = TypeVar("AnyReport", bound=Report)

_HOUR_S = 3600
# A template's own first block can come before a call's new start.
_MOST_CACHED_WHEN_OFF = 0.1
# A gateway's health checks are within this share of a run's tokens.
_MOST_OTHER_WORK = 0.02


class Floor(NamedTuple):
    tokens: int
    turns: int


def p95(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(0.95 * len(ordered)) - 1]


def summarise(
    workload: Workload,
    arm: str,
    load: Load,
    conversations: int,
    runs: Sequence[Run],
    setting: Setting,
    floor: Floor | None = None,
) -> Result:
    answers = [sample.answer for run in runs for sample in run.samples]
    sent_tokens = sum(answer.sent_tokens for answer in answers)
    if (
        arm == CACHE_OFF
        and sum(each.cached_tokens or 0 for each in answers) > _MOST_CACHED_WHEN_OFF * sent_tokens
    ):
        raise BenchError(
            f"the engine reused tokens with its cache off ({workload.name}), so no saving can be told"
        )
    # Older vLLMs leave the count out on a miss. A server that never gives it may still have a cache.
    tells_cached = arm == CACHE_OFF or any(answer.cached_tokens is not None for answer in answers)
    failures = [failure for run in runs for failure in run.failures]
    rounds = defaultdict[int, list[Values]](list)
    for run in runs:
        by_round = defaultdict[int, list[Sample]](list)
        for sample in run.samples:
            by_round[sample.round].append(sample)
        for number, samples in by_round.items():
            usage = Usage.total([sample.usage for sample in samples])
            rounds[number].append(
                _values(samples, _totals(samples, usage, tells_cached, setting), len(samples))
            )
    per_turn = [_per_turn(run, load, tells_cached, setting) for run in runs if run.turns_s]
    for values in per_turn:
        if floor and not failures and (tokens := values["prefilled_tokens"]) is not None:
            values["excess_prefill"] = tokens * floor.turns / floor.tokens
    edits = (
        each.partition("=")[0].strip()
        for answer in answers
        for each in answer.edits.split(",")
        if "=" in each
    )
    return Result(
        workload=workload.name,
        description=workload.description,
        load=load,
        conversations=conversations,
        arm=arm,
        floor_tokens=floor.tokens if floor else None,
        repeats=len(runs),
        turns=sum(len(run.turns_s) for run in runs),
        calls=len(answers),
        failed_calls=len(failures),
        first_failure=next(iter(failures), None),
        other_calls=sum(
            max(0, run.prefills.calls - len(run.samples) - len(run.failures)) for run in runs if run.prefills
        ),
        per_turn=_spreads(per_turn),
        per_round=[_spreads(rounds[number]) for number in sorted(rounds)],
        per_kind=_per_kind(workload, runs, tells_cached, setting),
        edited_calls=dict(Counter(edits)),
    )


def _per_kind(
    workload: Workload, runs: Sequence[Run], tells_cached: bool, setting: Setting
) -> dict[str, Figures]:
    if not (kind_of := workload.kind):
        return {}
    kinds = {kind: list[Values]() for kind in map(kind_of, sorted({s.conversation for s in runs[0].samples}))}
    for run, kind in product(runs, kinds):
        samples = [sample for sample in run.samples if kind_of(sample.conversation) == kind]
        if turns_s := [sample.turn_s for sample in samples if sample.turn_s is not None]:
            totals = _totals(
                samples, Usage.total([sample.usage for sample in samples]), tells_cached, setting
            )
            kinds[kind].append(_values(samples, totals, len(turns_s)) | {"turn_s": fmean(turns_s)})
    return {kind: _spreads(repeats) for kind, repeats in kinds.items()}


def _totals(samples: Sequence[Sample], usage: Usage, tells_cached: bool, setting: Setting) -> Values:
    sent = sum(sample.answer.sent_tokens for sample in samples)
    cached = sum(sample.answer.cached_tokens or 0 for sample in samples)
    return {
        "sent_chars": sum(sample.sent_chars for sample in samples),
        "sent_tokens": sent,
        "cached_tokens": cached if tells_cached else None,
        "prefilled_tokens": sent - cached if tells_cached else None,
        "output_tokens": sum(sample.answer.output_tokens for sample in samples) or None,
        "prefill_s": whole_sum([sample.prefill_s for sample in samples]),
        "busy_s": usage.busy_s,
        "joules": usage.joules,
        "cost": _cost(usage.busy_s, setting),
    }


def _values(samples: Sequence[Sample], totals: Values, count: int) -> Values:
    shares = {name: None if total is None else total / count for name, total in totals.items()}
    return shares | {"first_token_s": fmean(sample.answer.first_token_s for sample in samples)}


def _per_turn(run: Run, load: Load, tells_cached: bool, setting: Setting) -> Values:
    totals = _totals(run.samples, run.usage, tells_cached, setting)
    # The engines' counters also have a gateway's own calls.
    if run.prefills and run.prefills.tokens is not None:
        totals["prefilled_tokens"] = run.prefills.tokens
        totals["reloaded_tokens"] = run.prefills.reloaded_tokens
    if not load.is_serial and setting.gpus:
        totals["held_s"] = run.wall_s * setting.gpus
        totals["held_cost"] = _cost(totals["held_s"], setting)
    under_load = {"run_s": run.wall_s, "longest_call_s": max(each.answer.whole_s for each in run.samples)}
    return _values(run.samples, totals, len(run.turns_s)) | {
        **({} if load.is_serial else under_load),
        "p95_first_token_s": p95(sample.answer.first_token_s for sample in run.samples),
        "turn_s": fmean(run.turns_s),
        "p95_turn_s": p95(run.turns_s),
    }


def _cost(gpu_s: float | None, setting: Setting) -> float | None:
    if gpu_s is None or setting.device != "GPU" or not setting.gpu_hour_price:
        return None
    return gpu_s / _HOUR_S * setting.gpu_hour_price


def _spreads(repeats: Sequence[Mapping[str, float | None]]) -> Figures:
    figures = {}
    for name in repeats[0] if repeats else ():
        values = [value for each in repeats if (value := each[name]) is not None]
        if len(values) == len(repeats):
            figures[name] = Spread(fmean(values), min(values), max(values))
    return figures


def meets(result: Result, turn_limit_s: float) -> bool:
    return not result.failed_calls and result.per_turn["p95_turn_s"].mean <= turn_limit_s


def with_result(report: AnyReport, result: Result) -> AnyReport:
    """In place of any from fewer runs, and with all that follows from it: order, savings and capacities."""
    results = list({(each.case, each.arm): each for each in [*report.results, result]}.values())
    workloads = list(dict.fromkeys(each.workload for each in results))
    arms = list(dict.fromkeys([*NAMES, *(each.arm for each in results)]))
    results.sort(
        key=lambda each: (
            workloads.index(each.workload),
            each.load.level,
            each.load.pauses,
            arms.index(each.arm),
        )
    )
    limit_s = report.setting.turn_limit_s
    capacities = _capacities(results, limit_s) if limit_s else []
    return with_savings(replace(report, results=results, capacities=capacities))


def with_savings(report: AnyReport) -> AnyReport:
    """What each arm removed and what its cache saved. An earlier release stored their sum as the saving."""
    results = [_with_saving(with_removal(each, case), case) for case in report.cases() for each in case]
    return replace(report, results=results)


def needs_own_baseline(result: Result, report: Report) -> bool:
    """Whether it would have a saving, but that its prompts are shorter than those of `cache-off`."""
    off = _cache_off(result, [each for each in report.results if each.case == result.case])
    return off is not None and "prefill_s" in result.per_turn and is_shorter(result, off)


def with_own_baseline(result: Result, uncached: Result) -> Result:
    """`uncached` is the same arm, played so that nothing is cached."""
    if uncached.failed_calls or is_shorter(result, uncached):
        return result
    sent, prefilled = (uncached.per_turn[name].mean for name in ("sent_tokens", "prefilled_tokens"))
    # Other work on the engines would make the baseline slower, and so the saving larger.
    if prefilled > (1 + _MOST_OTHER_WORK) * sent:
        return result

    def joined(own: Figures, baseline: Figures) -> Figures:
        return own | ({"uncached_s": baseline["prefill_s"]} if "prefill_s" in baseline else {})

    per_round = [joined(*pair) for pair in zip(result.per_round, uncached.per_round, strict=True)]
    return replace(result, per_turn=joined(result.per_turn, uncached.per_turn), per_round=per_round)


def _cache_off(result: Result, case: Sequence[Result]) -> Result | None:
    off = next((each for each in case if each.arm == CACHE_OFF), None)
    # After a failure the two did not get the same requests.
    return off if off and not (result.failed_calls or off.failed_calls) else None


def _with_saving(result: Result, case: Sequence[Result]) -> Result:
    if not (off := _cache_off(result, case)):
        return result
    is_shortened = is_shorter(result, off)

    def saved(figures: Figures, of_off: Figures) -> Figures:
        figures = {name: each for name, each in figures.items() if name != "saved_s"}
        uncached = figures.get("uncached_s") if is_shortened else of_off.get("prefill_s")
        if not (uncached and (own := figures.get("prefill_s"))):
            return figures
        return figures | {"saved_s": Spread(0, 0, 0) if result.arm == CACHE_OFF else uncached.less(own)}

    per_round = [saved(*pair) for pair in zip(result.per_round, off.per_round, strict=True)]
    return replace(result, per_turn=saved(result.per_turn, off.per_turn), per_round=per_round)


def _capacities(results: Sequence[Result], limit_s: float) -> list[Capacity]:
    """`results` are in order of load."""
    sweeps = defaultdict[tuple[str, str], list[Result]](list)
    for result in results:
        sweeps[result.workload, result.arm].append(result)
    capacities = []
    for (workload, arm), sweep in sweeps.items():
        first_miss = next((n for n, each in enumerate(sweep) if not meets(each, limit_s)), len(sweep))
        met = sweep[first_miss - 1].load if first_miss else None
        capacities.append(
            Capacity(workload, arm, met, sweep[first_miss].load if sweep[first_miss:] else None)
        )
    return capacities

"""Whether a report is worse than an earlier one."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.errors import BenchError
from bench.layout import wrap
from bench.report import words
from bench.report.model import Report, Result, Spread
from bench.report.removal import is_shorter

# Less is better for each. A time's floor is what a clock or a meter can tell apart, in seconds.
_FLOORS = {
    "prefilled_tokens": 0.0,
    "prefill_s": 0.002,
    "busy_s": 0.02,
    "joules": 0.0,
    "first_token_s": 0.005,
    "p95_turn_s": 0.005,
}
# One call at a time, tokens do not vary by chance.
_TOKEN_TOLERANCE = 0.02


class Comparison(NamedTuple):
    compared: int
    worse: list[str]
    better: list[str]
    notes: list[str]

    def __str__(self) -> str:
        lines = [
            *self.notes,
            *(f"Better: {each}" for each in self.better),
            *(f"WORSE: {each}" for each in self.worse),
        ]
        verdict = f"Regressions: {len(self.worse)}" if self.worse else "No regression"
        return "\n".join(map(wrap, [*lines, f"{verdict}. Results compared: {self.compared}."]))


def compare(old: Report, new: Report, tolerance: float) -> Comparison:
    """A figure has changed if its mean moved by over `tolerance` and the repeats' ranges do not overlap."""
    newer = {(result.case, result.arm): result for result in new.results}
    # A search for capacity tries other loads each time.
    searched = {(each.workload, each.arm) for each in new.capacities}
    worse, better, compared = list[str](), list[str](), 0
    for before in old.results:
        if after := newer.get((before.case, before.arm)):
            _require_same_work(before, after, old, new)
            compared += 1
            changes = list(_changes(before, after, tolerance, old.setting.device, new.setting.device))
            # Another model counts the same text otherwise.
            if old.setting.model == new.setting.model and not (before.failed_calls or after.failed_calls):
                changes = _allowing_for_removal(before, after, changes)
            for is_worse, line in changes:
                (worse if is_worse else better).append(f"{before.title}, {before.arm}: {line}")
        elif (before.workload, before.arm) not in searched:
            worse.append(f"{before.title}, {before.arm}: missing from the second report")
    if not compared:
        raise BenchError("the reports share no workload, load and arm")
    return Comparison(
        compared, [*worse, *_lost_capacities(old, new, tolerance)], better, list(_notes(old, new))
    )


def _require_same_work(before: Result, after: Result, old: Report, new: Report) -> None:
    def work(result: Result, report: Report) -> str:
        output_tokens = report.setting.sizes.get("output_tokens")
        drawn = f"{result.conversations} played with seed {report.setting.seed}"
        return f"{result.description}; {output_tokens} output tokens; {drawn}"

    if work(before, old) != work(after, new):
        raise BenchError(
            f"{before.title} is other work in each report: {work(before, old)}, against {work(after, new)}"
        )


def _changes(
    before: Result, after: Result, tolerance: float, old_device: str | None, new_device: str | None
) -> Iterator[tuple[bool, str]]:
    failed, fails = (each.failed_calls / each.repeats for each in (before, after))
    if failed != fails:
        yield fails > failed, f"failed calls a run {failed:g} -> {fails:g}"
    for name, floor in _FLOORS.items():
        was, now = before.per_turn.get(name), after.per_turn.get(name)
        if not (was and now) or (name == "busy_s" and old_device != new_device):
            continue
        exact = name == "prefilled_tokens" and before.load.is_serial
        share = min(tolerance, _TOKEN_TOLERANCE) if exact else tolerance
        if _is_above(now, was, share, floor) or _is_above(was, now, share, floor):
            change = f" ({now.mean / was.mean - 1:+.0%})" if was.mean else ""
            values = f"{words.number(name, was.mean)} -> {words.number(name, now.mean)}"
            yield now.mean > was.mean, f"{words.label(name, new_device)} {values}{change}"


def _allowing_for_removal(
    before: Result, after: Result, changes: list[tuple[bool, str]]
) -> list[tuple[bool, str]]:
    """Shorter prompts take less of everything, and that is no gain."""
    was, now = (each.per_turn["sent_tokens"].mean for each in (before, after))
    sent = f"tokens sent {was:,.0f} -> {now:,.0f}"
    if now < was and is_shorter(after, before):
        return [(True, f"more text removed: {sent}"), *(change for change in changes if change[0])]
    return [(False, f"less text removed: {sent}"), *changes] if is_shorter(before, after) else changes


def _is_above(one: Spread, other: Spread, share: float, floor: float) -> bool:
    return one.mean - other.mean > max(floor, share * other.mean) and one.low > other.high


def _lost_capacities(old: Report, new: Report, tolerance: float) -> Iterator[str]:
    if old.setting.turn_limit_s != new.setting.turn_limit_s:
        return
    newer = {(each.workload, each.arm): each for each in new.capacities}
    for before in old.capacities:
        if before.met and (after := newer.get((before.workload, before.arm))):
            level = after.met.level if after.met else 0
            if after.missed and level < before.met.level * (1 - tolerance):
                yield f"{before.workload}, {before.arm}: capacity {before.met.level:g} -> {level:g}"


def _notes(old: Report, new: Report) -> Iterator[str]:
    for name in ("model", "engine", "hardware", "replicas", "engine_flags", "caches", "turn_limit_s"):
        was, now = getattr(old.setting, name), getattr(new.setting, name)
        if was != now:
            yield f"The reports differ in {name.replace('_', ' ')}: {was}, against {now}."

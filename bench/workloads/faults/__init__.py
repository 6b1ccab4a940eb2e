"""How clients break their own prompt's prefix. A fault is `NAME`, or `NAME:N` for its Nth format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

from bench.errors import BenchError
from bench.workloads.faults import block_formats, blocks, formats, values, windows
from bench.workloads.faults.edits import Scene, timed, with_opening
from bench.workloads.faults.windows import slid
from bench.workloads.model import Call, Workload

__all__ = ["FAULTS", "NONE", "chosen_faults", "slid", "with_fault", "with_opening"]

T = TypeVar("T")
Play = Callable[[Scene], Iterator[Call]]

NONE = "none"


def _each(play: Callable[[Scene, T], Iterator[Call]], forms: Iterable[T]) -> list[Play]:
    def in_format(form: T) -> Play:
        return lambda scene: play(scene, form)

    return list(map(in_format, forms))


FAULTS: dict[str, Sequence[Play]] = {
    "clock": _each(values.clock, formats.CLOCKS),
    "shuffled-tools": _each(blocks.shuffled_tools, [False, True]),
    "sliding-window": _each(windows.sliding_window, windows.WINDOWS),
    "id-each-call": _each(values.ids, formats.CALL_IDS),
    "id-each-turn": _each(partial(values.ids, each_turn=True), formats.TURN_IDS),
    "counter-each-call": _each(values.counters, formats.CALL_COUNTERS),
    "counter-each-turn": _each(partial(values.counters, each_turn=True), formats.TURN_COUNTERS),
    "question-time": _each(values.question_time, formats.QUESTION_TIMES),
    "question-time-kept": _each(partial(values.question_time, kept=True), formats.QUESTION_TIMES),
    "short-chats": _each(values.short_chats, zip(formats.MINUTE_CLOCKS, formats.USER_LINES, strict=True)),
    "one-shot": _each(values.one_shot, formats.ONE_SHOT_IDS),
    "pruning": _each(windows.pruning, windows.PRUNINGS),
    "memories": _each(blocks.memories, block_formats.MEMORIES),
    "passages": _each(blocks.passages, block_formats.PASSAGES),
    # The app means these changes, so a gateway must leave them where they are.
    "rule": _each(values.rule, formats.RULES),
    "limit": _each(values.limit, formats.LIMITS),
    "edit": _each(values.edit, formats.EDITS),
}


def chosen_faults(given: Sequence[str]) -> list[str]:
    """The values of `--fault`, checked, with `NAME:all` as each of its formats. Each is listed once."""
    chosen = []
    for fault in given or [NONE]:
        name, colon, which = fault.partition(":")
        if name != NONE and name not in FAULTS:
            raise BenchError(f"--fault: {name!r} is not one of {', '.join([NONE, *FAULTS])}")
        numbers = [str(n) for n in range(1, len(FAULTS.get(name, [None])) + 1)]
        if colon and which not in (*numbers, "all"):
            raise BenchError(f"--fault: {name} has no format {which!r}; give 1 to {len(numbers)}, or all")
        chosen += [name if n == "1" else f"{name}:{n}" for n in numbers if (which or "1") in (n, "all")]
    return list(dict.fromkeys(chosen))


def with_fault(workload: Workload, fault: str) -> Workload:
    """`none` is the workload as it is. The same conversation always gets the same calls."""
    if fault == NONE:
        return workload
    name, _, which = fault.partition(":")
    play = FAULTS[name][int(which or 1) - 1]

    def calls(number: int) -> Iterator[Call]:
        steps = list(timed(workload.calls(number), number))
        return play(Scene(steps, Random(f"{name}.{which or 1}.{number}"), workload.window))

    title = f"{workload.name}, {name.replace('-', ' ')}" + (f" in format {which}" if which else "")
    return replace(workload, name=title, calls=calls)

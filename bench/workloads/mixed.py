"""The mixed day: one workload's conversations, dealt out equally to four kinds of client."""

from collections.abc import Iterator
from dataclasses import replace

from bench.errors import BenchError
from bench.workloads.faults import NONE, with_fault, with_opening
from bench.workloads.model import INSTRUCTIONS, Call, Workload, chars_of

TIDY, CLOCK, ID, SHUFFLED = "tidy", "clock", "request id", "shuffled tools"
# Each kind's fault, and its app's name. Four apps have four system prompts, so the kinds share no cache.
KINDS = {
    TIDY: (NONE, "north"),
    CLOCK: ("clock", "south"),
    ID: ("id-each-call", "east"),
    SHUFFLED: ("shuffled-tools", "west"),
}
_CACHE_MULTIPLE, _CHARS_A_TOKEN = 2, 4


def mixed_day(workload: Workload) -> Workload:
    if (workload.size or len(KINDS)) < len(KINDS):
        raise BenchError(
            f"--mixed-day needs {len(KINDS)} conversations or more, and {workload.name} has fewer"
        )
    apps = {kind: with_fault(_of_app(workload, app), fault) for kind, (fault, app) in KINDS.items()}
    return replace(
        workload,
        name=f"Mixed day of {workload.name}",
        description=f"{workload.description}; four kinds of client in equal parts: {', '.join(KINDS)}",
        calls=lambda number: apps[_kind(number)].calls(number),
        size=workload.size and workload.size - workload.size % len(KINDS),
        kind=_kind,
    )


def enough_to_outgrow(workload: Workload, cache_tokens: int, most: int) -> int:
    """As many conversations, up to `most`, as fill the caches twice over by an estimate from their text."""
    most, tokens = min(most, workload.size or most), 0.0
    for count in range(1, most):
        *_, last = workload.calls(count - 1)
        tokens += (
            chars_of([each for each in last.messages if each["role"] not in INSTRUCTIONS]) / _CHARS_A_TOKEN
        )
        if tokens >= _CACHE_MULTIPLE * cache_tokens and count % len(KINDS) == 0:
            return count
    return most


def _kind(number: int) -> str:
    """Each four start one kind further on, or dealing them to replicas in turn would sort them by kind."""
    return list(KINDS)[(number + number // len(KINDS)) % len(KINDS)]


def _of_app(workload: Workload, app: str) -> Workload:
    def calls(number: int) -> Iterator[Call]:
        for call in workload.calls(number):
            yield call._replace(messages=with_opening(call.messages, f"You work at the {app} desk."))

    return replace(workload, calls=calls)

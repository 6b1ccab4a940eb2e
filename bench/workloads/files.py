"""A user's file as a workload."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from bench.errors import BenchError
from bench.records import CONVERSATIONS, MOONCAKE, open_records
from bench.simulate.traces import read_mooncake, read_weka
from bench.workloads.model import Call, Workload
from bench.workloads.recorded import conversations_in, recorded_calls
from bench.workloads.source import Source
from bench.workloads.traced import traced_calls

T = TypeVar("T")


def read_file(path: Path) -> Callable[[Source], list[Workload]]:
    """The file is read and checked now. Its workload is made once the model is known."""
    kind, records = open_records(path)
    if kind == CONVERSATIONS:
        if not (recordings := conversations_in(records)):
            raise BenchError(f"{path} holds no call: a conversation needs a user's message")
        description = f"recorded conversations: {len(recordings):,}"
        return lambda source: [_drawn(path, description, recordings, recorded_calls, source)]
    scripts = read_mooncake(records) if kind == MOONCAKE else read_weka(records)

    def from_trace(source: Source) -> list[Workload]:
        fitting = [script for script in scripts if script and any(traced_calls(script[:1], source))]
        if not fitting:
            raise BenchError(
                f"{path} has no call that fits {source.context_tokens:,} tokens; lower --trace-scale"
            )
        description = (
            f"a {kind} at {source.sizes.trace_scale:g} of its size; conversations: {len(fitting):,} of "
            f"{len(scripts):,} fit, each until it outgrows the context"
        )
        return [_drawn(path, description, fitting, traced_calls, source)]

    return from_trace


def _drawn(
    path: Path,
    description: str,
    items: Sequence[T],
    calls: Callable[[T, Source], Iterator[Call]],
    source: Source,
) -> Workload:
    order = source.random("order").sample(items, len(items))
    return Workload(path.resolve().name, description, lambda number: calls(order[number], source), len(order))

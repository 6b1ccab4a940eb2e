"""The CPU time and latency of each kind of work."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from bench.launcher import Server
from bench.overhead.traffic import Caller, Talk, calling, words_in
from bench.workloads.text import Filler
from serving.meters import CpuMeter

# A gateway writes its records behind the calls, and that work counts.
SETTLE_S = 1.4
_STREAM_CHUNKS, _CHUNK_MS = 400, 5

# Does some work, and gives its units and the latency of each call.
Step = Callable[[], Awaitable[tuple[int, list[float]]]]


@dataclass(frozen=True)
class Work:
    name: str
    clients: int
    # For each client.
    steps: int
    # Gets a step ready. That is not timed.
    prepare: Callable[[Caller, Filler], Awaitable[Step]]


class Cost(NamedTuple):
    cpu_s: float
    # The median, one call at a time. Chunks have none.
    latency_s: float | None


async def _small(caller: Caller, filler: Filler) -> Step:
    async def step() -> tuple[int, list[float]]:
        return 20, [await Talk(filler, 1, 1000).go_on(caller) for _ in range(20)]

    return step


def growing(messages: int, message_bytes: int) -> Callable[[Caller, Filler], Awaitable[Step]]:
    """A conversation that the router has seen, and that grows through the size given."""
    calls = max(5, min(20, messages // 10))

    async def prepare(caller: Caller, filler: Filler) -> Step:
        talk = Talk(filler, messages - calls, message_bytes)
        await talk.go_on(caller)

        async def step() -> tuple[int, list[float]]:
            return calls, [await talk.go_on(caller) for _ in range(calls)]

        return step

    return prepare


async def _streaming(caller: Caller, filler: Filler) -> Step:
    async def step() -> tuple[int, list[float]]:
        await caller.stream(Talk(filler, 1, 100), _STREAM_CHUNKS, _CHUNK_MS)
        return _STREAM_CHUNKS, []

    return step


def _embedding(inputs: int, calls: int) -> Callable[[Caller, Filler], Awaitable[Step]]:
    async def prepare(caller: Caller, filler: Filler) -> Step:
        async def step() -> tuple[int, list[float]]:
            words = words_in(1000)
            batches = ([filler.text(words) for _ in range(inputs)] for _ in range(calls))
            return calls, [await caller.embed(texts, inputs * words) for texts in batches]

        return step

    return prepare


SMALL_CALL = Work("1 KB call", 8, 12, _small)
EMBEDDINGS = (
    Work("Embeddings of 1 KB", 8, 12, _embedding(1, 20)),
    Work("Embeddings of 64 times 1 KB", 8, 3, _embedding(64, 10)),
)
WORKS = (
    SMALL_CALL,
    Work("400 KB call", 8, 2, growing(200, 2000)),
    Work("Streamed chunk", 32, 1, _streaming),
)


async def cost_of(work: Work, server: Server, model: str, filler: Filler, share: float = 1.0) -> Cost:
    """Of one unit. `share` is of the usual number of steps."""
    meter = CpuMeter(lambda: [server.pid])
    async with calling(server, model) as caller:
        steps = [
            await work.prepare(caller, filler) for _ in range(math.ceil(work.clients * work.steps * share))
        ]
        await asyncio.sleep(SETTLE_S)
        meter.start()
        units = sum(await asyncio.gather(*(_client(steps) for _ in range(work.clients))))
        await asyncio.sleep(SETTLE_S)
        cpu_s = (meter.stop().busy_s or 0) / units
        if work.prepare is _streaming:
            return Cost(cpu_s, None)
        return Cost(cpu_s, median((await (await work.prepare(caller, filler))())[1]))


async def _client(steps: list[Step]) -> int:
    units = 0
    while steps:
        units += (await steps.pop()())[0]
    return units

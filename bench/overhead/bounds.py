"""How the gateway holds up at its extremes. Each check gives lines of text."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from bench.launcher import Server
from bench.overhead.apis import compare_apis
from bench.overhead.costs import EMBEDDINGS, SMALL_CALL, Work, cost_of, growing
from bench.overhead.stub import Hint
from bench.overhead.traffic import Caller, Talk, calling
from bench.workloads.text import Filler

_MESSAGE_BYTES, _GIANT_BYTES = 840, 4 * 2**20
_STALL_RUNS = 5
_OPEN_STREAMS, _CALLS_A_CONVERSATION, _CLIENTS = 2000, 10, 16


class Bench(NamedTuple):
    gateway: Server
    engine: Server
    model: str
    filler: Filler
    calls: int
    repeats: int


async def scaling(bench: Bench) -> AsyncIterator[str]:
    server, _, model, filler, *_ = bench
    for messages, steps in [(50, 40), (500, 6), (5000, 2)]:
        work = Work("", 1, steps, growing(messages, _MESSAGE_BYTES))
        cpu_ms, size_kb = (
            1000 * (await cost_of(work, server, model, filler)).cpu_s,
            messages * _MESSAGE_BYTES / 1000,
        )
        size = f"{messages:,} messages, {size_kb:,.0f} KB"
        yield f"{size}: {cpu_ms:.2f} ms of CPU a call, {1000 * cpu_ms / size_kb:.1f} µs a KB"


async def stall(bench: Bench) -> AsyncIterator[str]:
    """The sender and the stub stall the stream too, so it is also measured without the gateway."""
    for name, messages in {"in one message": 1, "in 5,000 messages": 5000}.items():
        through, direct = [
            [await _longest_gap_ms(server, bench, messages) for _ in range(_STALL_RUNS)]
            for server in (bench.gateway, bench.engine)
        ]
        yield (
            f"Longest gap in a stream beside 4 MB {name}: {max(through):.0f} ms in {_STALL_RUNS} runs "
            f"(median {median(through):.0f}); without the gateway {max(direct):.0f} ms"
        )


async def _longest_gap_ms(server: Server, bench: Bench, messages: int) -> float:
    """Streams of a chunk each millisecond run for as long as a new prompt takes."""
    giant, gaps_s = Talk(bench.filler, messages, _GIANT_BYTES // messages), []
    async with calling(server, bench.model) as caller:
        # Made beforehand, since this process also times the stream.
        body = caller.body(Hint(giant.tokens), messages=giant.messages)

        async def send() -> None:
            await asyncio.sleep(0.1)
            async with caller.post(body) as response:
                await response.read()
            await asyncio.sleep(0.3)

        sending = asyncio.create_task(send())
        while not sending.done():
            times_s = await caller.stream(Talk(bench.filler, 1, 100), 2000, 1)
            gaps_s += [later - earlier for earlier, later in pairwise(times_s)]
        await sending
    return 1000 * max(gaps_s)


async def streams(bench: Bench) -> AsyncIterator[str]:
    server, _, model, filler, *_ = bench

    async def stream(caller: Caller, number: int) -> list[float]:
        await asyncio.sleep(number / 500)
        return await caller.stream(Talk(filler, 1, 1000), 20, 1000)

    async def resident_mb_midway() -> float:
        await asyncio.sleep(15)
        return server.resident_mb()

    async with calling(server, model) as caller:
        every = asyncio.gather(*(stream(caller, number) for number in range(_OPEN_STREAMS)))
        times_s, resident_mb = await asyncio.gather(every, resident_mb_midway())
    last_start_s = max(each[0] for each in times_s)
    open_at_once = sum(each[-1] > last_start_s for each in times_s)
    late_s = max(later - earlier - 1 for each in times_s for earlier, later in pairwise(each))
    yield f"{open_at_once:,} streams were open at once, in {resident_mb:.0f} MB, and all ended whole"
    yield f"The latest of their chunks was {1000 * late_s:.0f} ms late"


async def memory(bench: Bench) -> AsyncIterator[str]:
    server, _, model, filler, calls, _ = bench

    async def client(caller: Caller, conversations: list[None]) -> None:
        while conversations:
            conversations.pop()
            talk = Talk(filler, 1, 200)
            for _ in range(_CALLS_A_CONVERSATION):
                await talk.go_on(caller)

    tenth, started_s = max(1, calls // _CALLS_A_CONVERSATION // 10), time.monotonic()
    async with calling(server, model) as caller:
        for part in range(1, 11):
            conversations = [None] * tenth
            await asyncio.gather(*(client(caller, conversations) for _ in range(_CLIENTS)))
            yield (
                f"After {part * tenth * _CALLS_A_CONVERSATION:,} calls in {part * tenth:,} conversations: "
                f"{server.resident_mb():.0f} MB ({time.monotonic() - started_s:.0f} s)"
            )


def apis(bench: Bench) -> AsyncIterator[str]:
    return compare_apis(bench.gateway, bench.model, bench.filler, bench.repeats)


async def embeddings(bench: Bench) -> AsyncIterator[str]:
    """The kinds of work take turns, so that noise falls on all alike."""
    cpu_us: dict[Work, list[float]] = {work: [] for work in (SMALL_CALL, *EMBEDDINGS)}
    for work in [*cpu_us] * bench.repeats:
        cpu_us[work].append(1e6 * (await cost_of(work, bench.gateway, bench.model, bench.filler)).cpu_s)
    for work, runs in cpu_us.items():
        line = f"{work.name}: {median(runs):,.0f} µs of CPU a call ({min(runs):,.0f} to {max(runs):,.0f})"
        chat_us = median(cpu_us[SMALL_CALL])
        yield line + (" in chat" if work is SMALL_CALL else f", {median(runs) / chat_us:.2f} times chat's")


CHECKS: dict[str, Callable[[Bench], AsyncIterator[str]]] = {
    "scaling": scaling,
    "stall": stall,
    "streams": streams,
    "memory": memory,
    "apis": apis,
    "embeddings": embeddings,
}

"""How the gateway holds up at its extremes. Each check gives lines of text."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from itertools import pairwise

from bench.overhead.costs import Work, cost_of, growing
from bench.overhead.servers import Server
from bench.overhead.traffic import Caller, Talk, calling
from bench.workloads.text import Filler

_MESSAGE_BYTES, _GIANT_BYTES = 840, 4 * 2**20
_OPEN_STREAMS, _CALLS_A_CONVERSATION, _CLIENTS = 2000, 10, 16

Check = Callable[[Server, str, Filler, int], AsyncIterator[str]]


async def scaling(server: Server, model: str, filler: Filler, _: int) -> AsyncIterator[str]:
    for messages, steps in [(50, 40), (500, 6), (5000, 2)]:
        work = Work("", 1, steps, growing(messages, _MESSAGE_BYTES))
        cpu_ms, size_kb = (
            1000 * (await cost_of(work, server, model, filler)).cpu_s,
            messages * _MESSAGE_BYTES / 1000,
        )
        size = f"{messages:,} messages, {size_kb:,.0f} KB"
        yield f"{size}: {cpu_ms:.2f} ms of CPU a call, {1000 * cpu_ms / size_kb:.1f} µs a KB"


async def stall(server: Server, model: str, filler: Filler, _: int) -> AsyncIterator[str]:
    """A stream of a chunk each millisecond runs beside one new prompt. Its longest gap is the stall."""
    giants = {
        "no other call": None,
        "4 MB in one message": Talk(filler, 1, _GIANT_BYTES),
        "4 MB in 5,000 messages": Talk(filler, 5000, _MESSAGE_BYTES),
    }
    async with calling(server.url, model) as caller:
        for name, giant in giants.items():
            stream = asyncio.create_task(caller.stream(Talk(filler, 1, 100), 5000, 1))
            await asyncio.sleep(0.5)
            took = f", which took {await giant.go_on(caller):.2f} s" if giant else ""
            gap_s = max(later - earlier for earlier, later in pairwise(await stream))
            yield f"Longest gap in a stream beside {name}{took}: {1000 * gap_s:.0f} ms"


async def streams(server: Server, model: str, filler: Filler, _: int) -> AsyncIterator[str]:
    async def stream(caller: Caller, number: int) -> list[float]:
        await asyncio.sleep(number / 500)
        return await caller.stream(Talk(filler, 1, 1000), 20, 1000)

    async with calling(server.url, model) as caller:
        every = asyncio.gather(*(stream(caller, number) for number in range(_OPEN_STREAMS)))
        await asyncio.wait([every], timeout=15)
        resident_mb, times_s = server.resident_mb(), await every
    last_start_s = max(each[0] for each in times_s)
    open_at_once = sum(each[-1] > last_start_s for each in times_s)
    late_s = max(later - earlier - 1 for each in times_s for earlier, later in pairwise(each))
    yield f"{open_at_once:,} streams were open at once, in {resident_mb:.0f} MB, and all ended whole"
    yield f"The latest of their chunks was {1000 * late_s:.0f} ms late"


async def memory(server: Server, model: str, filler: Filler, calls: int) -> AsyncIterator[str]:
    async def client(caller: Caller, conversations: list[None]) -> None:
        while conversations:
            conversations.pop()
            talk = Talk(filler, 1, 200)
            for _ in range(_CALLS_A_CONVERSATION):
                await talk.go_on(caller)

    tenth, started_s = max(1, calls // _CALLS_A_CONVERSATION // 10), time.monotonic()
    async with calling(server.url, model) as caller:
        for part in range(1, 11):
            conversations = [None] * tenth
            await asyncio.gather(*(client(caller, conversations) for _ in range(_CLIENTS)))
            yield (
                f"After {part * tenth * _CALLS_A_CONVERSATION:,} calls in {part * tenth:,} conversations: "
                f"{server.resident_mb():.0f} MB ({time.monotonic() - started_s:.0f} s)"
            )


CHECKS: dict[str, Check] = {"scaling": scaling, "stall": stall, "streams": streams, "memory": memory}

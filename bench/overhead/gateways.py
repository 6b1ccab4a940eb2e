"""What a call costs when several gateways share the traffic, and what it costs their leader."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from statistics import median
from typing import NamedTuple

import uvloop

from bench.errors import BenchError
from bench.launcher import Server, have_met
from bench.layout import WIDTH, wrap
from bench.overhead.servers import Rig
from bench.overhead.traffic import Caller, Talk, calling
from bench.workloads.text import Filler
from serving.meters import CpuMeter
from serving.progress import Progress

# Each process loads its tokenizer and prepares its statements before the timed part.
WARM_UP_S, TIMED_S = 2.0, 5.0
_CALLS_A_SECOND, _CONVERSATIONS, _TURNS, _MESSAGE_BYTES = 200, 100, 20, 500
_ROW = "{:<35}{:>16}{:>15}{:>14}"


class _Case(NamedTuple):
    name: str
    # Those that are sent calls, and those whose CPU time counts.
    called: Sequence[Server]
    metered: Sequence[Server]
    calls_a_second: float


class _Run(NamedTuple):
    calls_a_second: float
    cpu_ms: float
    latency_ms: float


def compare_gateways(
    rig: Rig, engine: Server, database_url: str | None, count: int, repeats: int, progress: Progress
) -> str:
    """The cases take turns, so that noise falls on all alike."""
    with ExitStack() as stack:
        with progress.step(f"Starting {1 + count} gateways"):
            one, several = (
                stack.enter_context(rig.gateways(engine.url, n, database_url)) for n in (1, count)
            )
        cases = [
            _Case(f"1 gateway, with 1/{count} of the calls", one, one, _CALLS_A_SECOND / count),
            _Case("1 gateway, with all the calls", one, one, _CALLS_A_SECOND),
            _Case(f"{count} gateways together", several, several, _CALLS_A_SECOND),
            _Case("Their leader, when it only decides", several[1:], several[:1], math.inf),
        ]
        runs: list[list[_Run]] = [[] for _ in cases]
        for repeat in range(1, repeats + 1):
            for case, own in zip(cases, runs, strict=True):
                with progress.step(f"{case.name}, run {repeat} of {repeats}"):
                    own.append(uvloop.run(_measure(case, rig.model, Filler(f"{case.name} {repeat}"))))
                if not have_met(several):
                    raise BenchError("the gateways lost their leader during the run: the machine is too busy")
    medians = [_Run(*map(median, zip(*own, strict=True))) for own in runs]
    rows = [
        _ROW.format(case.name, f"{run.calls_a_second:,.0f}", f"{run.cpu_ms:.2f}", f"{run.latency_ms:.1f}")
        for case, run in zip(cases, medians, strict=True)
    ]
    share, whole, together, leader = (run.cpu_ms for run in medians)
    summary = (
        f"A call costs {count} gateways {together / whole:.2f} times the CPU of one that takes all their "
        f"calls, and {together / share:.2f} times that of one that is as busy as each of them. At the cost "
        f"above, the leader's one core would be full at {1000 / leader:,.0f} calls a second. That is a low "
        "estimate, as a busier leader gets its messages in larger batches. PostgreSQL's CPU is not counted."
    )
    heading = _ROW.format("", "Calls a second", "CPU ms a call", "Latency, ms")
    return "\n".join([heading, "-" * WIDTH, *rows, "", wrap(summary)])


async def _measure(case: _Case, model: str, filler: Filler) -> _Run:
    """Timed in the midst of a steady load, so the writing that follows each call is counted too."""
    meter, calls_s, is_over = CpuMeter(lambda: [each.pid for each in case.metered]), list[float](), False
    began_s = time.monotonic()

    async def converse(number: int, callers: Sequence[Caller]) -> None:
        talk, made = Talk(filler, 1, _MESSAGE_BYTES), 0
        while True:
            await asyncio.sleep(
                began_s + (made * _CONVERSATIONS + number) / case.calls_a_second - time.monotonic()
            )
            if is_over:
                return
            # As behind a round-robin balancer, each call goes to the next gateway.
            calls_s.append(await talk.go_on(callers[(number + made) % len(callers)]))
            made += 1
            if (number + made) % _TURNS == 0:
                talk = Talk(filler, 1, _MESSAGE_BYTES)

    async def watch() -> _Run:
        nonlocal is_over
        await asyncio.sleep(WARM_UP_S)
        calls_s.clear()
        meter.start()
        started_s, cpu_s = time.monotonic(), 0.0
        await asyncio.sleep(TIMED_S)
        # On a machine that is short of CPU, no call may have ended yet.
        while not (calls_s and (cpu_s := meter.stop().busy_s or 0)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        is_over = True
        return _Run(
            len(calls_s) / (time.monotonic() - started_s), 1000 * cpu_s / len(calls_s), 1000 * median(calls_s)
        )

    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(calling(each, model)) for each in case.called]
        run, _ = await asyncio.gather(
            watch(), asyncio.gather(*(converse(n, callers) for n in range(_CONVERSATIONS)))
        )
    return run

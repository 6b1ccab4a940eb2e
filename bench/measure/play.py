"""One run of one workload on one arm."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bench.measure.arms import Requests
from bench.measure.client import CALL_LIMIT_S, Answer, CallFailed, ChatClient
from bench.measure.counters import Counters, Prefills
from bench.measure.load import Load
from bench.workloads.model import Call, Workload, chars_of
from bench.workloads.text import marker
from serving.meters import Meter, Usage

# Hears how each call ended, after the numbers of its conversation and of the call.
Watch = Callable[[int, int, Call, Answer | CallFailed], None]

_UNMETERED = Usage(None)


class Sample(NamedTuple):
    """One answered call. Its share of the engines is known only when it ran alone."""

    round: int
    sent_chars: int
    answer: Answer
    prefill_s: float | None = None
    usage: Usage = _UNMETERED


@dataclass
class Run:
    samples: list[Sample] = field(default_factory=list)
    # Of the turns that were completed, without the tools' own time.
    turns_s: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    wall_s: float = 0.0
    # Of the whole run, so with any call that a gateway made for itself.
    prefills: Prefills | None = None
    usage: Usage = _UNMETERED


@dataclass(frozen=True)
class Instruments:
    counters: Counters | None = None
    meter: Meter | None = None
    # It judges each call by itself, so with one a conversation goes on as recorded after a failure.
    watch: Watch | None = None


class Player:
    def __init__(
        self,
        workload: Workload,
        load: Load,
        requests: Requests,
        instruments: Instruments,
        show: Callable[[str], None],
        call_limit_s: float = CALL_LIMIT_S,
    ) -> None:
        self._call_limit_s = call_limit_s
        self._workload, self._load, self._requests, self._show = workload, load, requests, show
        self._counters, self._meter = instruments.counters, instruments.meter
        self._watch = instruments.watch
        self._meters_calls = bool(load.is_serial and self._meter and self._meter.resolves_calls)
        self._run = Run()

    def play(self, conversations: int, seed: int, api_key: str | None) -> Run:
        run, counters, whole_meter = self._run, self._counters, None if self._meters_calls else self._meter
        before = self._counted = counters.read() if counters else None
        if whole_meter:
            whole_meter.start()
        started_s = time.monotonic()
        while True:
            asyncio.run(self._play_all(self._load.starts_s(conversations, seed), api_key))
            if run.failures or not (whole_meter and whole_meter.needs_longer()):
                break
            self._requests = replace(self._requests, mark=marker())
        run.wall_s = time.monotonic() - started_s
        run.usage = whole_meter.stop() if whole_meter else Usage.total([each.usage for each in run.samples])
        if counters and before:
            run.prefills = counters.after(before, len(run.samples)).since(before)
        return run

    async def _play_all(self, starts_s: list[float], api_key: str | None) -> None:
        clients = asyncio.Semaphore(self._load.concurrency or len(starts_s))

        async def play(number: int, start_s: float) -> None:
            await asyncio.sleep(start_s)
            async with clients:
                await self._converse(client, number)

        async with ChatClient(api_key, self._call_limit_s) as client:
            await asyncio.gather(*(play(*each) for each in enumerate(starts_s)))

    async def _converse(self, client: ChatClient, number: int) -> None:
        """A failed call ends its conversation, as it would an agent's."""
        turn_s = 0.0
        for index, call in enumerate(_closed(self._workload.calls(number))):
            # With nothing else running, a pause would change nothing.
            await asyncio.sleep(0 if self._load.is_serial else call.pause_s)
            try:
                sample = await self._send(client, number, index, call)
            except CallFailed as failure:
                self._run.failures.append(str(failure))
                if not self._watch:
                    return
                self._watch(number, index, call, failure)
                continue
            if self._watch:
                self._watch(number, index, call, sample.answer)
            self._run.samples.append(sample)
            self._show(f"{len(self._run.samples):,} calls")
            turn_s += sample.answer.whole_s
            if call.ends_turn:
                self._run.turns_s.append(turn_s)
                turn_s = 0.0

    async def _send(self, client: ChatClient, number: int, index: int, call: Call) -> Sample:
        requests, meter = self._requests, self._meter if self._meters_calls else None
        body = requests.body(call)
        if meter:
            meter.start()
        try:
            answer = await client.call(requests.arm.url(number, index), body, requests.headers(number))
        finally:
            # Stopped first, so that serving /metrics is not charged to the call.
            usage = meter.stop() if meter else _UNMETERED
        prefill_s = None
        if self._load.is_serial and self._counters and (before := self._counted):
            self._counted = self._counters.after(before, 1)
            prefill_s = self._counted.since(before).seconds
        return Sample(index + 1, chars_of(body["messages"]), answer, prefill_s, usage)


def _closed(calls: Iterator[Call]) -> Iterator[Call]:
    """A recording can stop in the middle of a turn. Its last call ends that turn."""
    call = next(calls, None)
    while call:
        following = next(calls, None)
        yield call if following else call._replace(ends_turn=True)
        call = following

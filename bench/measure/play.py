"""One run of one workload on one arm."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import NamedTuple

from bench.measure.arms import Requests
from bench.measure.client import CALL_LIMIT_S, Answer, CallFailed, ChatClient
from bench.measure.counters import Counters, Prefills
from bench.measure.load import Load
from bench.measure.midway import Midway
from bench.workloads.model import Call, Workload, chars_of
from bench.workloads.text import marker
from serving.meters import Meter, Usage

# Hears how each call ended, after the numbers of its conversation and of the call.
Watch = Callable[[int, int, Call, Answer | CallFailed], None]

_UNMETERED = Usage(None)

# It yields the pause before each of its calls, and makes the call when it is resumed.
_Conversation = AsyncIterator[float]


class Sample(NamedTuple):
    """One answered call. Its share of the engines is known only when it ran alone."""

    round: int
    sent_chars: int
    answer: Answer
    prefill_s: float | None = None
    usage: Usage = _UNMETERED
    conversation: int = 0
    # Of the turn that this call ends.
    turn_s: float | None = None


@dataclass
class Run:
    samples: list[Sample] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    wall_s: float = 0.0
    # Of the whole run, so with any call that a gateway made for itself.
    prefills: Prefills | None = None
    usage: Usage = _UNMETERED

    @property
    def turns_s(self) -> list[float]:
        """Of the turns that were completed, without the tools' own time."""
        return [sample.turn_s for sample in self.samples if sample.turn_s is not None]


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
        self._whole_meter = None if self._meters_calls else self._meter
        self._run, self._usages = Run(), list[Usage]()

    def play(
        self, conversations: int, seed: int, api_key: str | None, midway: Callable[[], None] | None = None
    ) -> Run:
        """`midway` runs once half of the calls have ended. Nothing is sent or measured meanwhile."""
        run, meter, starts_s = self._run, self._whole_meter, self._load.starts_s(conversations, seed)
        calls = (call for number in range(conversations) for call in self._workload.calls(number))
        self._midway = Midway(sum(1 for _ in calls) // 2 if midway else None)
        self._start_measuring()
        with asyncio.Runner() as runner:
            while True:
                playing = runner.get_loop().create_task(self._play_all(starts_s, api_key))
                if midway and runner.run(self._midway.reached(playing)):
                    self._stop_measuring()
                    midway()
                    self._start_measuring()
                    self._midway.resume()
                runner.run(asyncio.wait([playing]))
                playing.result()
                if midway or run.failures or not (meter and meter.needs_longer()):
                    break
                self._requests = replace(self._requests, mark=marker())
        self._stop_measuring()
        run.usage = Usage.total(self._usages if meter else [each.usage for each in run.samples])
        return run

    def _start_measuring(self) -> None:
        self._before = self._counted = self._counters.read() if self._counters else None
        self._earlier_calls = len(self._run.samples)
        if self._whole_meter:
            self._whole_meter.start()
        self._started_s = time.monotonic()

    def _stop_measuring(self) -> None:
        run = self._run
        run.wall_s += time.monotonic() - self._started_s
        if self._whole_meter:
            self._usages.append(self._whole_meter.stop())
        if self._counters and (before := self._before):
            prefills = self._counters.after(before, len(run.samples) - self._earlier_calls).since(before)
            run.prefills = run.prefills.plus(prefills) if run.prefills else prefills

    async def _play_all(self, starts_s: list[float], api_key: str | None) -> None:
        clients = asyncio.Semaphore(self._load.concurrency or len(starts_s))

        async def play(conversation: _Conversation, start_s: float) -> None:
            await asyncio.sleep(start_s)
            async with clients:
                async for pause_s in conversation:
                    await asyncio.sleep(pause_s)

        async with ChatClient(api_key, self._call_limit_s) as client:
            conversations = (self._converse(client, number) for number in range(len(starts_s)))
            if self._load.is_serial:
                await _take_turns(conversations, self._load.open or 1)
            else:
                await asyncio.gather(*map(play, conversations, starts_s))

    async def _converse(self, client: ChatClient, number: int) -> _Conversation:
        """A failed call ends its conversation, as it would an agent's."""
        turn_s = 0.0
        for index, call in enumerate(closed(self._workload.calls(number))):
            yield call.pause_s
            async with self._midway.passing():
                try:
                    sample = await self._send(client, number, index, call)
                except CallFailed as failure:
                    self._run.failures.append(str(failure))
                    if not self._watch:
                        return
                    self._watch(number, index, call, failure)
                    continue
                turn_s += sample.answer.whole_s
                self._run.samples.append(sample._replace(turn_s=turn_s) if call.ends_turn else sample)
            if self._watch:
                self._watch(number, index, call, sample.answer)
            self._show(f"{len(self._run.samples):,} calls")
            if call.ends_turn:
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
        return Sample(index + 1, chars_of(body["messages"]), answer, prefill_s, usage, number)


async def _take_turns(conversations: Iterator[_Conversation], most_open: int) -> None:
    """The pauses are not waited for. They only order the calls, in the same way for every arm."""
    ties = count()
    due = [(0.0, next(ties), each) for each in islice(conversations, most_open)]
    while due:
        now_s, _, conversation = heapq.heappop(due)
        if (pause_s := await anext(conversation, None)) is not None:
            heapq.heappush(due, (now_s + pause_s, next(ties), conversation))
        elif following := next(conversations, None):
            heapq.heappush(due, (now_s, next(ties), following))


def closed(calls: Iterator[Call]) -> Iterator[Call]:
    """A recording can stop in the middle of a turn. Its last call ends that turn."""
    call = next(calls, None)
    while call:
        following = next(calls, None)
        yield call if following else call._replace(ends_turn=True)
        call = following

"""The CPU time of one conversation through each API, against chat."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import msgspec
from msgspec import Raw

from bench.errors import BenchError
from bench.launcher import Server
from bench.layout import WIDTH
from bench.overhead import costs
from bench.overhead.dialects import CHAIN, CHAT, MESSAGES, RESPONSES, Dialect, encoded
from bench.overhead.stub import Hint
from bench.overhead.traffic import Caller, calling, words_in
from bench.workloads.text import Filler
from serving.meters import CpuMeter

_DIALECTS = (CHAT, MESSAGES, RESPONSES, CHAIN)
_ROW = "{:<27}{:>8}{:>15}{:>15}{:>15}"
_TOOL_BYTES = 400


class Case(NamedTuple):
    name: str
    message_bytes: int
    # The history that the gateway has seen: tool calls with their results, and then questions with answers.
    rounds: int = 0
    turns: int = 0
    tools: int = 0
    clients: int = 8
    # Each client goes on from that history so many times, each for so many calls.
    branches: int = 1
    calls: int = 16
    # Of a streamed answer. If they are paced, the cost is that of one.
    chunks: int = 4
    chunk_ms: int = 0

    @property
    def dialects(self) -> Sequence[Dialect]:
        return _DIALECTS if self.turns else _DIALECTS[:-1]


CASES = (
    Case("1 KB call", 1000, calls=1, branches=40),
    Case("Turns 2 to 5", 250, turns=1, calls=4, branches=10),
    Case("400 KB of tools", 2000, rounds=90, turns=1, tools=10),
    Case("Turn 1,000", 380, turns=992, calls=12),
    Case("Streamed chunk", 100, clients=32, calls=1, chunks=300, chunk_ms=5),
)


@dataclass
class _Conversation:
    dialect: Dialect
    case: Case
    filler: Filler
    tools: list[Raw] = field(default_factory=list)
    # What the next call must send: a chain keeps only what is new.
    history: list[Raw] = field(default_factory=list)
    previous_id: str | None = None
    tokens: int = 0
    cached_tokens: int = 0

    def branch(self) -> "_Conversation":
        return replace(self, history=list(self.history))

    async def begin(self, caller: Caller) -> None:
        """The tool calls come with the first turn, and each turn is a call."""
        case, dialect = self.case, self.dialect
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        self.tools = encoded(
            [dialect.tool(f"tool_{n}", self._text(_TOOL_BYTES), schema) for n in range(case.tools)]
        )
        if case.rounds:
            self._ask()
        for n in range(case.rounds):
            said, result = self._text(case.message_bytes // 10), self._text(case.message_bytes * 19 // 10)
            call = f"call_{n}", f"tool_{n % case.tools}", {"path": self._text(50)}
            self.history += encoded(dialect.round(*call, said, result))
        for _ in range(case.turns):
            await self.go_on(caller, stream=False)

    async def go_on(self, caller: Caller, stream: bool) -> None:
        case, dialect = self.case, self.dialect
        self._ask()
        fields = {dialect.history_field: self.history, dialect.limit_field: case.chunks, "stream": stream}
        more = {"tools": self.tools, "previous_response_id": self.previous_id}
        hint = Hint(self.tokens, self.cached_tokens, case.chunk_ms)
        body = caller.body(hint, **fields, **{name: value for name, value in more.items() if value})
        async with caller.post(body, dialect.path) as response:
            text = await response.read()
        lines = [line[6:] for line in text.splitlines() if line.startswith(b"data: {")] if stream else [text]
        answer = encoded(dialect.answer(list(map(msgspec.json.decode, lines))))
        if stream and not any(b" word%d" % case.chunks in bytes(entry) for entry in answer):
            raise BenchError(f"a stream of {dialect.path} ended before its last chunk")
        self.history += answer
        self.cached_tokens = self.tokens
        if dialect.chains:
            self.history, self.previous_id = [], f"resp_{response.headers['x-request-id']}"

    def _ask(self) -> None:
        self.history += encoded([{"role": "user", "content": self._text(self.case.message_bytes)}])

    def _text(self, size_bytes: int) -> str:
        self.tokens += (words := words_in(size_bytes))
        return self.filler.text(words)


async def compare_apis(
    gateway: Server, model: str, filler: Filler, repeats: int, cases: Sequence[Case] = CASES
) -> AsyncIterator[str]:
    """The APIs take turns, so that noise falls on all alike."""
    yield _ROW.format("CPU µs (times chat's)", *(dialect.name for dialect in _DIALECTS))
    yield "-" * WIDTH
    meter = CpuMeter(lambda: [gateway.pid])
    async with calling(gateway, model) as caller:
        for case in cases:
            conversations = [_Conversation(dialect, case, filler) for dialect in case.dialects]
            await asyncio.gather(*(conversation.begin(caller) for conversation in conversations))
            await asyncio.sleep(costs.SETTLE_S)
            for stream in (True,) if case.chunk_ms else (False, True):
                runs_us = defaultdict[Dialect, list[float]](list)
                for conversation in conversations * repeats:
                    runs_us[conversation.dialect].append(await _cpu_us(conversation, stream, caller, meter))
                name = case.name + (", streamed" if stream and not case.chunk_ms else "")
                yield _row(name, [median(each) for each in runs_us.values()])


async def _cpu_us(start: _Conversation, stream: bool, caller: Caller, meter: CpuMeter) -> float:
    """Each client goes on from the same history, so that every run has calls of the same size."""
    case = start.case

    async def client() -> None:
        for _ in range(case.branches):
            own = start.branch()
            for _ in range(case.calls):
                await own.go_on(caller, stream)

    meter.start()
    await asyncio.gather(*(client() for _ in range(case.clients)))
    await asyncio.sleep(costs.SETTLE_S)
    units = case.clients * case.branches * case.calls * (case.chunks if case.chunk_ms else 1)
    return 1e6 * (meter.stop().busy_s or 0) / units


def _row(name: str, cpu_us: Sequence[float]) -> str:
    chat_us, *others = cpu_us
    cells = [f"{each:,.0f} ({f'{each / chat_us:.2f}' if chat_us else 'n/a'})" for each in others]
    return _ROW.format(name, f"{chat_us:,.0f}", *cells, "").rstrip()

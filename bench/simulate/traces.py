"""Mooncake and WEKA traces. They hold no messages, so shared blocks tell which call continues which."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Annotated

from msgspec import Meta, Struct, field

from bench.errors import BenchError
from bench.records import Record
from bench.simulate.script import Call, Script

# Mooncake's own. WEKA's blocks of 64 are merged to it, for speed.
BLOCK_TOKENS = 512

Tokens = Annotated[int, Meta(ge=0, le=10_000_000)]
Time = Annotated[float, Meta(ge=0)]


class _MooncakeCall(Struct):
    timestamp: Time
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]


class _WekaEntry(Struct):
    """A call, or a sub-agent with entries of its own."""

    t: Time
    input: Tokens | None = field(default=None, name="in")
    out: Tokens = 0
    hash_ids: list[int] = []
    hash_runs: list[tuple[int, Tokens]] = []
    stop: str | None = None
    output_types: list[str] = []
    api_time: Time | None = None
    think_time: Time | None = None
    requests: list["_WekaEntry"] = []
    tool_tokens: Tokens = 0
    system_tokens: Tokens = 0


class _WekaSession(Struct):
    requests: list[_WekaEntry]
    block_size: Annotated[int, Meta(ge=1)] = 64
    hash_id_scope: str = "local"
    tool_tokens: Tokens = 0
    system_tokens: Tokens = 0


class _Prefixes:
    """Numbers blocks, and finds the latest call that shares the longest prefix with a new one."""

    def __init__(self) -> None:
        self._numbers: defaultdict[Hashable, int] = defaultdict(count().__next__)
        self._latest: dict[int, tuple[Script, int]] = {}

    def number(self, scope: Hashable, ids: Iterable[int]) -> Sequence[int]:
        blocks, before = array("q"), scope
        for block_id in ids:
            before = self._numbers[before, block_id]
            blocks.append(before)
        return blocks

    def find(self, blocks: Sequence[int]) -> tuple[int, Script, int]:
        """The blocks shared, the script and the index in it."""
        for shared in range(len(blocks), 0, -1):
            if found := self._latest.get(blocks[shared - 1]):
                return shared, *found
        return 0, [], 0

    def append(self, script: Script, call: Call) -> None:
        self._latest.update(dict.fromkeys(call.blocks, (script, len(script))))
        script.append(call)


def read_mooncake(records: Iterable[Record]) -> list[Script]:
    """A call continues one that shares most of its blocks with it. A shorter shared prefix is a head."""
    prefixes, scripts, sent_s = _Prefixes(), [], dict[int, float]()
    for line in sorted((record.read(_MooncakeCall) for record in records), key=lambda line: line.timestamp):
        blocks = prefixes.number(None, line.hash_ids[: line.input_length // BLOCK_TOKENS])
        call = Call(blocks, max(1, line.input_length), max(1, line.output_length), 0.0, calls_tool=False)
        shared, script, index = prefixes.find(blocks)
        if shared > 1 and 2 * shared > len(script[index].blocks):
            parent = script[index]
            call = call._replace(
                pause_s=line.timestamp / 1000 - sent_s[id(script)],
                parent=index,
                warm_tokens=shared * BLOCK_TOKENS,
                head=parent.head,
                head_tokens=parent.head_tokens,
            )
        else:
            if shared:
                head, head_tokens = blocks[shared - 1], shared * BLOCK_TOKENS
                call = call._replace(head=head, head_tokens=head_tokens)
                # A gateway sees a head at once. Here it shows only when a second conversation has it.
                if script[0].head_tokens < head_tokens and head in script[0].blocks:
                    script[:] = [each._replace(head=head, head_tokens=head_tokens) for each in script]
            script = []
            scripts.append(script)
        sent_s[id(script)] = line.timestamp / 1000
        prefixes.append(script, call)
    return scripts


def read_weka(records: Iterable[Record]) -> list[Script]:
    """A call continues one of its session that shares more than the head with it."""
    prefixes, scripts = _Prefixes(), list[Script]()
    for record in records:
        session, script = record.read(_WekaSession), Script()
        if BLOCK_TOKENS % session.block_size:
            raise BenchError(f"{record.place}: block_size must divide {BLOCK_TOKENS}")
        scope, stride = (
            record.place if session.hash_id_scope == "local" else None,
            BLOCK_TOKENS // session.block_size,
        )
        for entry, pause_s, head_tokens in _weka_calls(session, record.place):
            tokens = max(1, entry.input or 0)
            ids = chain(entry.hash_ids, *(range(first, first + n) for first, n in entry.hash_runs))
            blocks = prefixes.number(scope, islice(ids, stride - 1, tokens // session.block_size, stride))
            calls_tool = entry.stop == "tool_use" or (not entry.stop and "tool_use" in entry.output_types)
            call = Call(blocks, tokens, max(1, entry.out), pause_s, calls_tool)
            if head_blocks := min(len(blocks), head_tokens // BLOCK_TOKENS):
                call = call._replace(head=blocks[head_blocks - 1], head_tokens=head_blocks * BLOCK_TOKENS)
            shared, other, index = prefixes.find(blocks)
            if other is script and shared > head_blocks:
                call = call._replace(parent=index, warm_tokens=shared * BLOCK_TOKENS)
            elif script and script[-1].head_tokens == call.head_tokens:
                # The gateway knows a conversation whose head or start changed, though none of it is cached.
                call = call._replace(parent=len(script) - 1)
            prefixes.append(script, call)
        scripts.append(script)
    return scripts


def _weka_calls(agent: _WekaSession | _WekaEntry, place: str) -> Iterator[tuple[_WekaEntry, float, int]]:
    """Each call with the pause before it and its head's tokens. A sub-agent runs where it stands."""
    answered_s = 0.0
    for entry in agent.requests:
        if entry.input is not None:
            pause_s = max(0.0, entry.t - answered_s) if entry.think_time is None else entry.think_time
            yield entry, pause_s, agent.tool_tokens + agent.system_tokens
            answered_s = entry.t + (entry.api_time or 0)
        elif entry.requests:
            yield from _weka_calls(entry, place)
        else:
            raise BenchError(f"{place}: the request at t={entry.t:g} has neither `in` nor `requests`")

"""Recorded conversations, in OpenAI's format or ShareGPT's."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from bench.errors import BenchError
from bench.records import Record
from bench.workloads.model import Call, Message, Tool, text_message
from bench.workloads.source import Source

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user", "observation", "tool"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "function_call"], "assistant"),
}


class Recording(NamedTuple):
    messages: list[Message]
    tools: list[Tool]


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any]


class _ToolCall(Struct):
    function: _Function


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    """Only as much as the bench itself reads. The rest is the engine's to judge."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Checked(Struct):
    messages: list[_Message]


class _OpenAi(Struct):
    messages: list[Message]
    tools: list[Tool] | None = None


class _Said(Struct):
    value: str
    speaker: str = field(name="from")


class _ShareGpt(Struct):
    conversations: list[_Said]
    system: str | None = None


def read_recording(record: Record) -> Recording:
    if "conversations" in record.read(dict[str, msgspec.Raw]):
        return _from_sharegpt(record)
    record.read(_Checked)
    read = record.read(_OpenAi)
    return Recording(read.messages, read.tools or [])


def _from_sharegpt(record: Record) -> Recording:
    """Its tool calls and results have no ids, so they are played as text."""
    read = record.read(_ShareGpt)
    messages = [text_message("system", read.system)] if read.system else []
    for said in read.conversations:
        if not (role := _SHAREGPT_ROLES.get(said.speaker.lower())):
            raise BenchError(
                f"{record.place}: `from` is {said.speaker!r}, not one of {', '.join(_SHAREGPT_ROLES)}"
            )
        messages.append(text_message(role, said.value))
    return Recording(messages, [])


def call_ends(messages: list[Message]) -> list[int]:
    """A call sends what precedes an assistant message, or all that is still unanswered."""
    asks = [message["role"] in ("user", "tool") for message in messages]
    replies = [*(message["role"] == "assistant" for message in messages), True]
    ends, asked = [], False
    for end, is_ask in enumerate(asks, 1):
        asked |= is_ask
        if asked and replies[end]:
            ends.append(end)
            asked = False
    return ends


def playable(records: Iterable[Record]) -> list[Record]:
    """Reads each, so that a bad one stops the bench before it starts. Those with no call are left out."""
    return [record for record in records if call_ends(read_recording(record).messages)]


def recorded_calls(record: Record, source: Source) -> Iterator[Call]:
    (messages, tools), sizes = read_recording(record), source.sizes
    ends, rng = call_ends(messages), source.random("pauses", len(record.text))
    for end in ends:
        pause_s = 0.0 if end == ends[0] else sizes.pause_s(messages[end - 1]["role"] == "tool", rng)
        ends_turn = end == ends[-1] or not messages[end].get("tool_calls")
        yield Call(messages[:end], tools, sizes.output_tokens, pause_s, ends_turn)

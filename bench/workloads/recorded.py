"""Recorded conversations, in OpenAI's format or ShareGPT's."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from bench.errors import BenchError
from bench.records import Record
from bench.workloads.model import INSTRUCTIONS, Call, Message, Tool, text_message
from bench.workloads.source import Source
from gateway.conversation.prefix_keys import link
from gateway.protocol.message import parse_message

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


class _Branch(Struct):
    warmline_conversation: str | None = None


class _Said(Struct):
    value: str
    speaker: str = field(name="from")


class _ShareGpt(Struct):
    conversations: list[_Said]
    system: str | None = None


def read_recording(record: Record) -> Recording:
    if record.has("conversations"):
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


def conversations_in(records: Iterable[Record]) -> list[list[Record]]:
    """Each as its branches. This reads every record, so that a bad one stops the bench before it starts."""
    conversations: dict[str | int, list[Record]] = {}
    for number, record in enumerate(records):
        if call_ends(read_recording(record).messages):
            conversations.setdefault(record.read(_Branch).warmline_conversation or number, []).append(record)
    return list(conversations.values())


def distinct_calls(branches: Sequence[Record]) -> Iterator[tuple[Recording, int]]:
    """Each call's branch and end. One that an earlier branch has too, with the same reply, was made once."""
    played = set[bytes]()
    for recording in map(read_recording, branches):
        # A branch with another head shares the calls that were made under the earlier one.
        said = (
            b"" if message["role"] in INSTRUCTIONS else _meaning(message) for message in recording.messages
        )
        keys = list(accumulate(said, lambda key, more: link(key, more) if more else key, initial=b""))
        for end in call_ends(recording.messages):
            if (key := keys[min(end + 1, len(keys) - 1)]) not in played:
                played.add(key)
                yield recording, end


def _meaning(message: Message) -> bytes:
    """One branch has a reply as the engine spelled it, and the next as the client sent it back."""
    text = msgspec.json.encode(message)
    try:
        return parse_message(text).digest()
    except (ValueError, RecursionError):
        return text


def recorded_calls(branches: Sequence[Record], source: Source) -> Iterator[Call]:
    sizes, rng = source.sizes, source.random("pauses", len(branches[0].text))
    for number, ((messages, tools), end) in enumerate(distinct_calls(branches)):
        pause_s = sizes.pause_s(messages[end - 1]["role"] == "tool", rng) if number else 0.0
        ends_turn = end == len(messages) or not messages[end].get("tool_calls")
        reply = messages[end] if end < len(messages) else None
        yield Call(messages[:end], tools, sizes.output_tokens, pause_s, ends_turn, reply=reply)

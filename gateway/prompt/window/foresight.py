"""The least that a client's next call will add to a conversation."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw

from gateway.prompt.window.limits import Size
from gateway.protocol.message import Message, parse_message


def least_next_messages(history: Sequence[Message], reply: bytes) -> list[Raw]:
    """The reply as this client sends replies back, then empty results or an empty question."""
    fields = msgspec.json.decode(reply)
    if not any(message.has_thought for message in history):
        fields.pop("reasoning", None)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": ""} for call in parse_message(reply).calls
    ]
    return [Raw(msgspec.json.encode(m)) for m in (fields, *(results or [{"role": "user", "content": ""}]))]


def least_growth(reply: bytes, reply_tokens: int) -> Size:
    wire = parse_message(reply)
    chars = len(wire.text) + sum(len(call.function.spelled()) for call in wire.calls)
    return Size(reply_tokens, 1 + max(1, len(wire.calls)), chars, int(not wire.calls))

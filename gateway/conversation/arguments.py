"""The arguments of a message's tool calls. Templates render their key order, which SDKs do not keep."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from gateway.conversation.order import in_order, order_of
from gateway.protocol.jsontext import decode_verbatim, has_too_many_values
from gateway.protocol.message import ToolCall


def argument_order(calls: Sequence[ToolCall]) -> bytes:
    try:
        return order_of([_parsed(call.function.arguments) for call in calls])
    except RecursionError:
        return b""


def with_argument_order(message: Raw, order: bytes) -> Raw:
    """`order` must come from a message that means the same."""
    fields = decode_verbatim(message)
    functions = [call["function"] for call in fields.get("tool_calls") or ()] or [fields["function_call"]]
    parsed = [_parsed(function.get("arguments")) for function in functions]
    for function, value in zip(functions, in_order(parsed, order), strict=True):
        if value is not None:
            as_text = isinstance(function["arguments"], str)
            function["arguments"] = msgspec.json.encode(value).decode() if as_text else value
    return Raw(msgspec.json.encode(fields))


def _parsed(arguments: str | dict[str, Any] | None) -> Any:
    if isinstance(arguments, str) and has_too_many_values(arguments):
        return None
    try:
        return decode_verbatim(arguments) if isinstance(arguments, str) else arguments
    except msgspec.DecodeError:
        return None

"""Requests to count: the operator's own, and a few of each common shape."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from gateway.prompt.tokens import TokenCounter
from gateway.prompt.transcript import Inputs, Reader, Transcript
from gateway.protocol.errors import ApiError
from gateway.protocol.message import parse_message
from gateway.protocol.request import ENGINE_FIELDS, Request, decode_request
from gateway.upstream.replicas.rendering import said, tool, tool_round
from serving.errors import ServingError

# Tokenizers differ most on numbers, code and other scripts.
_TEXT = (
    "Order 48213 left the warehouse on time, and the invoice of 1,249.50 is due next month.\n"
    "def total(rows):\n    return sum(row['price'] * row['count'] for row in rows)\n"
    "Заказ уже отправлен. 注文はすでに発送されました。 Die Lieferung verspätet sich.\n"
) * 4
_MEMO_BYTES = 2**20


def _request(**fields: Any) -> Request:
    return decode_request("chat", msgspec.json.encode({"model": "any", **fields}), {}, ())


def common_requests() -> dict[str, Request]:
    question, answer = said("user", _TEXT), said("assistant", _TEXT)
    return {
        "a chat": _request(messages=[question, answer, question]),
        "a tool loop": _request(
            messages=[question, *tool_round(_TEXT)], tools=[tool(), tool("second"), tool("third")]
        ),
    }


def read_request(path: Path) -> Request:
    try:
        request = decode_request("chat", path.read_bytes(), {}, ENGINE_FIELDS)
        for raw in request.messages:
            parse_message(raw)
    except (OSError, ApiError, msgspec.DecodeError, RecursionError) as error:
        raise ServingError(f"cannot read {path} as the body of a chat request: {error}") from None
    return request


def counted(request: Request, counter: TokenCounter) -> Transcript:
    inputs = Inputs(request.model, request.messages, request.tools, request.parameters)
    return Reader(counter, _MEMO_BYTES).read(b"", inputs)


def template_fields(request: Request) -> Mapping[str, Any]:
    names = ("messages", "tools", "documents", "chat_template_kwargs", "reasoning_effort")
    return {name: msgspec.json.decode(request.fields[name]) for name in names if name in request.fields}

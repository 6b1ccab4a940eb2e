"""Measure what a replica's chat template adds, by having it tokenize a few small prompts."""

import logging
from dataclasses import replace
from math import ceil
from typing import Any

import httpx
import msgspec

from gateway.conversation.message import Function
from gateway.jsontext import canonical
from gateway.prompt.tokens import Overhead, Tokenizer

log = logging.getLogger(__name__)

_TEXT = "a"
_USER = {"role": "user", "content": _TEXT}
_FUNCTION = Function("look_up", '{"query": "a"}')
# Mistral's templates take only ids of nine characters.
_CALL = {"id": "call00001", "type": "function", "function": msgspec.to_builtins(_FUNCTION)}
_ROUND = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": _TEXT},
]


def _tool(name: str) -> dict[str, Any]:
    query = {"type": "string", "description": "The words to search for, as the user wrote them."}
    schema = {"type": "object", "properties": {"query": query, "limit": {"type": "integer"}}}
    description = "Search the records and return those that match best, newest first."
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


class _Count(msgspec.Struct):
    count: int


async def measure_overhead(http: httpx.AsyncClient, url: str, model: str, tokenizer: Tokenizer) -> Overhead:
    """What the replica will not measure keeps its default. Raises `httpx.RequestError` if it is away."""

    async def rendered(messages: list[Any], **more: Any) -> int:
        response = await http.post(f"{url}/tokenize", json={"model": model, "messages": messages, **more})
        return msgspec.json.decode(response.raise_for_status().content, type=_Count).count

    overhead, count = Overhead(), tokenizer.count
    one_tool, four_tools = [_tool(_FUNCTION.name)], [_tool(name) for name in (_FUNCTION.name, "b", "c", "d")]
    try:
        one_message = await rendered([_USER])
        each = ceil((await rendered([_USER, {**_USER, "role": "assistant"}, _USER]) - one_message) / 2)
        overhead = replace(
            overhead, prompt_tokens=max(0, one_message - each), message_tokens=max(0, each - count(_TEXT))
        )
        with_one, with_four = (
            await rendered([_USER], tools=one_tool),
            await rendered([_USER], tools=four_tools),
        )
        scale = max(0, with_four - with_one) / (count(canonical(four_tools)) - count(canonical(one_tool)))
        tools_tokens = ceil(with_one - one_message - scale * count(canonical(one_tool)))
        overhead = replace(overhead, tools_tokens=max(0, tools_tokens), tools_scale=scale)
        with_round = await rendered([_USER, *_ROUND], tools=one_tool)
        call_tokens = with_round - with_one - each - overhead.message_tokens - count(_FUNCTION.spelled())
        overhead = replace(overhead, call_tokens=max(0, call_tokens))
    except (httpx.HTTPStatusError, msgspec.DecodeError):
        log.warning("%s/tokenize did not measure all of the chat template; the rest is estimated", url)
    return overhead

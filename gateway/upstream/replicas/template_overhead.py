"""Measure what a replica's chat template adds, by having it tokenize a few small prompts."""

import logging
from dataclasses import replace
from math import ceil
from typing import Any

from gateway.prompt.tokens import Overhead, Tokenizer
from gateway.protocol.jsontext import canonical
from gateway.protocol.message import Function
from gateway.upstream.replicas.rendering import (
    TOOL_ARGUMENTS,
    TOOL_NAME,
    Messages,
    NotRendered,
    Renderer,
    said,
    tool,
    tool_round,
)

log = logging.getLogger(__name__)

_USER = said("user")


async def measure_overhead(renderer: Renderer, tokenizer: Tokenizer) -> Overhead:
    """What the replica will not measure keeps its default. Raises `httpx.RequestError` if it is away."""

    async def rendered(messages: Messages, **more: Any) -> int:
        return len(await renderer.ids(messages, **more))

    overhead, count = Overhead(), tokenizer.count
    one_tool, four_tools = [tool()], [tool(name) for name in (TOOL_NAME, "b", "c", "d")]
    try:
        one_message = await rendered([_USER])
        each = ceil((await rendered([_USER, said("assistant"), _USER]) - one_message) / 2)
        overhead = replace(
            overhead,
            prompt_tokens=max(0, one_message - each),
            message_tokens=max(0, each - count(_USER["content"])),
        )
        with_one, with_four = (
            await rendered([_USER], tools=one_tool),
            await rendered([_USER], tools=four_tools),
        )
        scale = max(0, with_four - with_one) / (count(canonical(four_tools)) - count(canonical(one_tool)))
        tools_tokens = ceil(with_one - one_message - scale * count(canonical(one_tool)))
        overhead = replace(overhead, tools_tokens=max(0, tools_tokens), tools_scale=scale)
        with_round = await rendered([_USER, *tool_round()], tools=one_tool)
        spelled = Function(TOOL_NAME, TOOL_ARGUMENTS).spelled()
        call_tokens = with_round - with_one - each - overhead.message_tokens - count(spelled)
        overhead = replace(overhead, call_tokens=max(0, call_tokens))
    except NotRendered:
        log.info("%s/tokenize did not measure all of the chat template; the rest is estimated", renderer.url)
    return overhead

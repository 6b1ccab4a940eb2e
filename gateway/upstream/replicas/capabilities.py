"""Find what a model takes, by having a replica tokenize small prompts. No model runs."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from gateway.prompt.capabilities import EFFORTS, Capabilities, Form
from gateway.protocol.chat import for_template, function_tool
from gateway.upstream.replicas.media_probes import probe_unreadable
from gateway.upstream.replicas.rendering import (
    Messages,
    NotRendered,
    Renderer,
    said,
    shared_tokens,
    tool,
    tool_round,
)

_SYSTEM, _USER, _ANSWER = said("system"), said("user"), said("assistant")
_CALL, _RESULT = tool_round()
_SECOND_CALL, _SECOND_RESULT = tool_round(call_id="call00002")
# The generation prompt is within this many of a prompt's last tokens.
_OPENING_TOKENS = 8
# vLLM renders a call to these with code that takes no `tools` argument, though /tokenize does.
_HARMONY_OR_MISTRAL = re.compile(r"<\|start\|>|\[AVAILABLE_TOOLS\]")

_IN_CHAT: dict[Form, Messages] = {
    "system": [_SYSTEM, _USER],
    "developer": [said("developer"), _USER],
    "later_system": [_USER, _ANSWER, _SYSTEM, _USER],
    "answer_first": [_ANSWER, _USER],
    "answer_last": [_USER, _ANSWER],
    "two_questions": [_USER, _USER],
    "two_answers": [_USER, _ANSWER, _ANSWER, _USER],
    "empty_answer": [_USER, said("assistant", ""), _USER],
    "reasoning": [_USER, _ANSWER | {"reasoning": "a"}, _USER],
}
_WITH_TOOLS: dict[Form, Messages] = {
    "call_id": [_USER, *tool_round(call_id="call_1")],
    "text_with_calls": [_USER, *tool_round(content="a")],
    "parallel_calls": [
        _USER,
        _CALL | {"tool_calls": _CALL["tool_calls"] + _SECOND_CALL["tool_calls"]},
        _RESULT,
        _SECOND_RESULT,
    ],
    "question_after_result": [_USER, _CALL, _RESULT, _USER],
}


async def probe_capabilities(renderer: Renderer) -> Capabilities:
    """The defaults if the replica renders nothing. Raises `httpx.RequestError` if it is away."""
    if (plain := await _ids(renderer, [_USER])) is None:
        return Capabilities()
    refused = {form for form, messages in _IN_CHAT.items() if await _ids(renderer, messages) is None}
    # DeepSeek V4 takes an earlier developer message, and leaves it out of the prompt.
    if await _is_left_out(renderer, _IN_CHAT["developer"], 0):
        refused.add("developer")
    # No other form would make tools work where a plain round is refused.
    if loop := await _ids(renderer, [_USER, _CALL, _RESULT], tools=[tool()]):
        refused |= {
            form for form, sample in _WITH_TOOLS.items() if not await _ids(renderer, sample, tools=[tool()])
        }
        # Llama 3 and Mistral Nemo take text beside a call, and leave it out.
        if await _is_left_out(renderer, _WITH_TOOLS["text_with_calls"], 1, tools=[tool()]):
            refused.add("text_with_calls")
    reasoned = await _ids(renderer, [_USER, *tool_round(reasoning="a")], tools=[tool()])
    opening = await _text(renderer, plain[-_OPENING_TOKENS:])
    reasons = reasoned not in (None, loop) or "think>" in opening
    return Capabilities(
        switch=await _switch(renderer),
        efforts=await _efforts(renderer, plain),
        continues=await _continues(renderer, opening),
        reasons=reasons,
        budgets=reasons,
        shows_tools=await _shows_tools(renderer),
        takes_later_tools=await _takes_later_tools(renderer),
        unreadable=await probe_unreadable(renderer),
        refused=frozenset(refused),
    )


async def _is_left_out(renderer: Renderer, messages: Messages, index: int, **fields: Any) -> bool:
    with suppress(NotRendered):
        return await renderer.place(messages, index, **fields) is None
    return False


async def _shows_tools(renderer: Renderer) -> bool:
    """True too if it refuses them, which tells the client by itself."""
    one, other = [await _ids(renderer, [_USER], tools=[tool(name)]) for name in "az"]
    return one is None or one != other


async def _takes_later_tools(renderer: Renderer) -> bool:
    """Whether one more tool leaves the prompt as it was, when the template is given the earlier ones."""
    front = [tool("a"), function_tool("b", None, {"type": "object", "properties": {}}, strict=False)]
    arguments = {"tools": list(map(for_template, front))}
    before = await _ids(renderer, [_USER], tools=front)
    after = await _ids(renderer, [_USER], tools=[*front, tool("z")], chat_template_kwargs=arguments)
    if before is None or before != after or before == await _ids(renderer, [_USER], tools=front[:1]):
        return False
    return not _HARMONY_OR_MISTRAL.search(await _text(renderer, before))


async def _switch(renderer: Renderer) -> str | None:
    """One that changes nothing is never sent. Mistral's tokenizer refuses it, though not at /tokenize, and
    a reasoning parser would obey it though the model had not.
    """
    for name in ("enable_thinking", "thinking"):
        on, off = [await _ids(renderer, [_USER], chat_template_kwargs={name: to}) for to in (True, False)]
        if on and off and on != off:
            return name
    return None


async def _efforts(renderer: Renderer, plain: list[int]) -> tuple[str, ...] | None:
    alike: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for effort in EFFORTS:
        if ids := await _ids(renderer, [_USER], reasoning_effort=effort):
            alike[tuple(ids)].append(effort)
    if alike == {tuple(plain): list(EFFORTS)}:
        # Either the template has no efforts, or /tokenize is too old to read the field.
        is_read = await _ids(renderer, [_USER], reasoning_effort="?") is None
        return () if is_read else await _efforts_as_arguments(renderer)
    had: list[str] = []
    for prompt, efforts in alike.items():
        # A template may put its default in the place of an effort that it lacks, and then names that.
        words = re.findall(r"\w+", (await _text(renderer, list(prompt))).lower()) if efforts[1:] else []
        had += [effort for effort in efforts if effort in words] or efforts
    return tuple(effort for effort in EFFORTS if effort in had)


async def _efforts_as_arguments(renderer: Renderer) -> tuple[str, ...] | None:
    """Only a refusal tells, as such an engine may not render a call as it renders for /tokenize."""
    taken = []
    for effort in EFFORTS:
        arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if await _ids(renderer, [_USER], chat_template_kwargs=arguments):
            taken.append(effort)
    return None if len(taken) == len(EFFORTS) else tuple(taken)


async def _continues(renderer: Renderer, opening: str) -> bool:
    """Whether the prompt ends with the begun answer's last word."""
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    one, other = [await _ids(renderer, [_USER, said("assistant", text)], **fields) for text in "az"]
    if not (one and other and shared_tokens(one, other) == len(one) - 1):
        return False
    # Where an answer opens in thought, a reasoning parser takes all for reasoning until that is closed.
    return not opening.rstrip().endswith("<think>") or "</think>" in await _text(renderer, one)


async def _ids(renderer: Renderer, messages: Messages, **fields: Any) -> list[int] | None:
    with suppress(NotRendered):
        return await renderer.ids(messages, **fields)
    return None


async def _text(renderer: Renderer, ids: list[int]) -> str:
    with suppress(NotRendered):
        return await renderer.text(ids)
    return ""

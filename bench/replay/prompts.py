"""The stand-in engine's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bench.workloads.model import INSTRUCTIONS, Message, Tool, text_of

_OPENING = "<|im_start|>assistant\n"
_THINKING = "<think>\n\n</think>\n\n"


def rendered(
    messages: Sequence[Message],
    tools: Sequence[Tool] | None,
    variables: Mapping[str, Any] | None = None,
    rewrites: bool = False,
) -> list[str]:
    """ChatML as Qwen has it, a piece for each message. Each opens with a special token, so ids add up.

    The variables open the system prompt. A template that `rewrites` gives only the running turn's replies
    a think block, as Qwen3.5's does, so each new question changes the turn before it.
    """
    asked = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    pieces = [
        (
            message["role"],
            _THINKING * (rewrites and n > asked and message["role"] == "assistant") + _body(message),
        )
        for n, message in enumerate(messages)
    ]
    if tools or variables:
        head = [f"{name}: {value}" for name, value in (variables or {}).items()]
        head += [pieces.pop(0)[1]] if pieces and pieces[0][0] in INSTRUCTIONS else []
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools or ())
        head += [f"<tools>\n{listing}\n</tools>"] if tools else []
        pieces.insert(0, ("system", "\n\n".join(head)))
    spoken = (
        f"<|im_start|>{'user' if role == 'tool' else role}\n{body}<|im_end|>\n" for role, body in pieces
    )
    return [*spoken, _OPENING]


def _body(message: Message) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{text_of(message)}\n</tool_response>"
    calls = (call["function"] for call in message.get("tool_calls") or ())
    return text_of(message) + "".join(
        f'\n<tool_call>\n{{"name": "{call["name"]}", "arguments": {call["arguments"]}}}\n</tool_call>'
        for call in calls
    )

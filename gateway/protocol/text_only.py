"""The answer to a call whose guard has tripped: text, with no tool call and no markup of one."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

# Words to put in the model's mouth when asking it was not enough.
OPENING = "I will stop using tools here. From what I have so far,"
_NO_ANSWER = "I had to stop using tools before I reached an answer."

# How the model families that vLLM has parsers for open a call. A limit on tokens can cut one short.
_MARKUP = (
    r"<[|｜]?/?(?:(?:\w+:|\w+\||zyphra_|dots_|content_invoke_)?"
    r"(?:tool[_▁]?call|tool_use|tool_json|function(?:[_=>]| name=)|invoke\b|python_(?:tag|start))"
    r"|action_start|DSML｜|TOOLCALL>)"
    r"|<\|(?:channel\|>commentary to=|START_ACTION)|\[TOOL_CALLS\]|```tool_(?:code|call)|functools\["
    r"|<[|｜]?(?:tool|func)[\w▁]*$"
)


class TextAnswer:
    """A whole chat completion, with each choice reduced to what it said before any call."""

    def __init__(self, body: bytes, tool_names: Sequence[str], opening: str = "") -> None:
        self._fields: dict[str, Any] = msgspec.json.decode(body)
        self._choices: list[dict[str, Any]] = self._fields["choices"]
        call = call_pattern(tool_names)
        # Whether the model answered, as against announcing a call that it may not make.
        self.is_whole = True
        for choice in self._choices:
            message = choice.get("message") or {}
            text = message.get("content") or ""
            markup = call.search(text)
            if markup or message.get("tool_calls") or message.get("function_call"):
                text = text[: markup.start() if markup else None].rstrip()
                choice |= {"finish_reason": "stop", "logprobs": None}
                self.is_whole = False
            kept = {
                name: value for name, value in message.items() if name not in ("tool_calls", "function_call")
            }
            said = opening + text.removeprefix(opening) if text.strip() else _NO_ANSWER
            choice["message"] = kept | {"role": "assistant", "content": said}

    def messages(self) -> list[bytes]:
        return [msgspec.json.encode(choice["message"]) for choice in self._choices]

    def whole(self) -> bytes:
        return msgspec.json.encode(self._fields)

    def chunks(self) -> list[bytes]:
        frame = {name: self._fields.get(name) for name in ("id", "created", "model")}
        frame["object"] = "chat.completion.chunk"
        return [msgspec.json.encode(frame | fields) for fields in self._chunks()]

    def _chunks(self) -> Iterator[dict[str, Any]]:
        for choice in self._choices:
            delta = {name: value for name, value in choice["message"].items() if value}
            place = {"index": choice.get("index", 0), "finish_reason": None}
            yield {"choices": [place | {"delta": delta, "logprobs": choice.get("logprobs")}]}
            yield {"choices": [place | {"delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}]}
        if usage := self._fields.get("usage"):
            yield {"choices": [], "usage": usage}


def call_pattern(tool_names: Sequence[str]) -> re.Pattern[str]:
    """Llama and others write a call as bare JSON or Python, which only the tool's name gives away."""
    names = "|".join(map(re.escape, tool_names))
    as_json = rf'(?:```\w*\s*)?\[?\s?\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?:{names})"'
    return re.compile(rf"{_MARKUP}|{as_json}|\[(?:{names})\(")

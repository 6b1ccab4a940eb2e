"""What a workload is."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

Message = dict[str, Any]
Tool = dict[str, Any]

INSTRUCTIONS = ("system", "developer")


class Injected(NamedTuple):
    """What a fault did to a call."""

    # What a tidy client would have sent.
    tidy_messages: Sequence[Message]
    tidy_tools: Sequence[Tool]
    # What the model must read whole, wherever a gateway puts it.
    values: Sequence[str] = ()
    # What stands for text that the client removed, so that the model need not read it.
    placeholders: Sequence[str] = ()


class Call(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Tool]
    output_tokens: int
    # From the previous answer to this call: a tool's time, or the user's.
    pause_s: float = 0.0
    ends_turn: bool = True
    injected: Injected | None = None
    # More of the request, such as `chat_template_kwargs`.
    fields: Mapping[str, Any] = MappingProxyType({})
    # What the model answered when the conversation was recorded.
    reply: Message | None = None

    @property
    def tidy(self) -> "Call":
        if not (injected := self.injected):
            return self
        return self._replace(messages=injected.tidy_messages, tools=injected.tidy_tools, injected=None)


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    # The calls of the conversation with this number. They are made as they are sent, to save memory.
    calls: Callable[[int], Iterator[Call]]
    # How many conversations there are. None is any number.
    size: int | None = 1
    # The exchanges that a sliding window keeps.
    window: int = 20
    # The policy that an operator would give the gateway for such traffic.
    policy: str = "default"
    # The kind of client that has the conversation with this number, where several are reported apart.
    kind: Callable[[int], str] | None = None


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text") or "" for part in content)


def lookup_round(results: Sequence[str], first_page: int) -> list[Message]:
    """One assistant message that asks for these results, and each of them."""
    # Mistral's templates demand ids of nine letters and digits.
    pages = {f"call{page:05}": page for page in range(first_page, first_page + len(results))}
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": "lookup", "arguments": json.dumps({"page": page})},
        }
        for call_id, page in pages.items()
    ]
    answers = (
        {"role": "tool", "tool_call_id": call_id, "content": result}
        for call_id, result in zip(pages, results, strict=True)
    )
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]


def _tool(name: str, description: str, argument: str, kind: str) -> Tool:
    parameters = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = (
    _tool("lookup", "Read one page of the records.", "page", "integer"),
    _tool("search", "Find the pages that hold some words.", "words", "string"),
    _tool("remember", "Keep a note for later.", "note", "string"),
)


def chars_of(messages: Sequence[Message]) -> int:
    """Of their text and their calls' arguments."""
    total = 0
    for message in messages:
        content = message.get("content") or ""
        total += (
            len(content) if isinstance(content, str) else sum(len(part.get("text") or "") for part in content)
        )
        total += sum(len(str(call["function"]["arguments"])) for call in message.get("tool_calls") or ())
    return total

"""A trajectory of mini-swe-agent, as a conversation in OpenAI's format."""

import json
import re

import msgspec

from bench.errors import BenchError
from bench.records.json_file import Record
from bench.workloads.model import Message

# The agent's one tool, which its files do not list.
_BASH = {
    "name": "bash",
    "description": "Execute a bash command",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The bash command to execute"}},
        "required": ["command"],
    },
}
_COMMAND = re.compile(r"```(?:bash|mswea_bash_command)\s*\n(.*?)\n```", re.DOTALL)
# The rest, such as `extra`, is the agent's own record and was never sent.
_SENT = ("role", "content", "tool_calls", "tool_call_id")


class _Trajectory(msgspec.Struct):
    messages: list[Message]


def converted(record: Record) -> Record:
    """A command in a code block becomes a tool call, as the agent itself makes them since version 2."""
    said = [each for each in record.read(_Trajectory).messages if each.get("role") != "exit"]
    if any("role" not in each for each in said):
        raise BenchError(f"{record.place}: a message has no `role`; runs on the Responses API are not read")
    messages = [{name: each[name] for name in _SENT if each.get(name) is not None} for each in said]
    for place in range(len(messages) - 1):
        messages[place : place + 2] = _as_round(messages[place], messages[place + 1], f"call{place:05}")
    tools = [{"type": "function", "function": _BASH}]
    return Record(record.place, msgspec.json.encode({"tools": tools, "messages": messages}))


def _as_round(reply: Message, answer: Message, call_id: str) -> tuple[Message, Message]:
    """The agent runs a reply that has exactly one command. It answers any other with a complaint."""
    text = reply.get("content")
    is_in_text = isinstance(text, str) and not reply.get("tool_calls")
    if (reply["role"], answer["role"]) != ("assistant", "user") or not is_in_text:
        return reply, answer
    if len(commands := _COMMAND.findall(str(text))) != 1:
        return reply, answer
    function = {"name": "bash", "arguments": json.dumps({"command": commands[0].strip()}, ensure_ascii=False)}
    call = {"id": call_id, "type": "function", "function": function}
    return (
        reply | {"content": _COMMAND.sub("", str(text)).strip(), "tool_calls": [call]},
        answer | {"role": "tool", "tool_call_id": call_id},
    )

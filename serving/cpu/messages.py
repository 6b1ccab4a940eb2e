"""Chat messages in the form that vLLM hands to a template that takes content as strings."""

from typing import Any

from pydantic_core import from_json

from serving.cpu.errors import ApiError, unsupported
from serving.cpu.schema import Message, Part, ToolCall

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def template_messages(messages: list[Message], has_developer_role: bool) -> list[dict[str, Any]]:
    converted = [_convert(message) for message in messages]
    if has_developer_role or all(message.role != "developer" for message in messages):
        return converted
    roles = ("system", "developer")
    instructions = [item["content"] for item in converted if item["role"] in roles and item["content"]]
    others = [item for item in converted if item["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(instructions)}, *others]


def _convert(message: Message) -> dict[str, Any]:
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = "\n".join(filter(None, map(_part_text, content)))
    fields: dict[str, Any] = {"role": message.role, "content": content, "name": message.name}
    if message.role == "assistant":
        fields["tool_calls"] = [_call(call) for call in message.tool_calls or []] or None
        reasoning = message.reasoning_content if message.reasoning is None else message.reasoning
        fields["reasoning"] = fields["reasoning_content"] = reasoning
    elif message.role == "tool":
        fields["tool_call_id"] = message.tool_call_id
    return {name: value for name, value in fields.items() if value is not None}


def _part_text(part: Part | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in _TEXT_PARTS:
        raise unsupported("messages", f"content of type `{part.type}`")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ApiError(f"A content part of type `{part.type}` has no text.", "messages")
    return text


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.function.arguments or "{}")
    except ValueError:
        arguments = None
    function = {"name": call.function.name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": call.id, "type": call.type, "function": function}

"""Tool calls in the Hermes form that Qwen and SmolLM3 write: JSON between `<tool_call>` tags."""

import json
import uuid
from typing import Any

from pydantic import BaseModel, ValidationError

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"


class _Written(BaseModel):
    name: str
    arguments: dict[str, Any] = {}


def parse_tool_calls(text: str) -> list[dict[str, Any]]:
    """The calls in OpenAI's form, or none if any is malformed or cut short."""
    try:
        calls = [
            _Written.model_validate_json(body.partition(CLOSE_TAG)[0]) for body in text.split(OPEN_TAG)[1:]
        ]
    except ValidationError:
        return []
    return [
        {
            "id": f"chatcmpl-tool-{uuid.uuid4().hex[:16]}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in calls
    ]

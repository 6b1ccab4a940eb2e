"""One conversation, as a client of each API writes it."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Raw

Json = dict[str, Any]


class Dialect(ABC):
    name: str
    path: str
    history_field = "messages"
    limit_field = "max_tokens"
    # Whether a call names the previous response, rather than sends the history.
    chains = False

    @abstractmethod
    def tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def round(self, call_id: str, name: str, arguments: Json, text: str, result: str) -> list[Json]:
        """The assistant says something and calls a tool, which answers."""

    @abstractmethod
    def answer(self, payloads: list[Json]) -> list[Json]:
        """What the client adds to its history. `payloads` are a stream's events, or the one whole answer."""


class Chat(Dialect):
    name, path = "Chat", "/v1/chat/completions"

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def round(self, call_id: str, name: str, arguments: Json, text: str, result: str) -> list[Json]:
        function = {"name": name, "arguments": msgspec.json.encode(arguments).decode()}
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]

    def answer(self, payloads: list[Json]) -> list[Json]:
        said = (choice.get("delta") or choice["message"] for each in payloads for choice in each["choices"])
        return [{"role": "assistant", "content": "".join(each["content"] for each in said)}]


class Messages(Dialect):
    name, path = "Messages", "/v1/messages"

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def round(self, call_id: str, name: str, arguments: Json, text: str, result: str) -> list[Json]:
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": text}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]

    def answer(self, payloads: list[Json]) -> list[Json]:
        text = "".join(each["delta"]["text"] for each in payloads if each["type"] == "content_block_delta")
        return [
            {"role": "assistant", "content": payloads[0].get("content", [{"type": "text", "text": text}])}
        ]


class Responses(Dialect):
    name, path = "Responses", "/v1/responses"
    history_field, limit_field = "input", "max_output_tokens"

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": schema}

    def round(self, call_id: str, name: str, arguments: Json, text: str, result: str) -> list[Json]:
        written = msgspec.json.encode(arguments).decode()
        return [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]},
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": written},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]

    def answer(self, payloads: list[Json]) -> list[Json]:
        return list(payloads[-1].get("response", payloads[-1])["output"])


class Chain(Responses):
    name, chains = "Chain", True


CHAT, MESSAGES, RESPONSES, CHAIN = Chat(), Messages(), Responses(), Chain()


def encoded(entries: list[Json]) -> list[Raw]:
    return [Raw(msgspec.json.encode(entry)) for entry in entries]

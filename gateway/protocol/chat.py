"""Write a chat request. Every dialect writes it here, so that one conversation gives one prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from gateway.protocol.message import Content, Part
from gateway.protocol.request import SplitBody

Json = dict[str, Any]
# How a signature starts that the gateway made for a hosted model's reasoning. No other is of use.
SIGNED = "wl1."
_REPLY_TEXTS = ("content", "reasoning", "reasoning_signature")
_ONLY_IMAGES = "The result is in the images that follow."


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Part:
    # Chat has no other level of detail.
    image = {"url": url, "detail": detail} if detail in ("low", "high") else {"url": url}
    return {"type": "image_url", "image_url": image}


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": present(function)}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(name: str, schema: Raw, strict: bool | None, description: str | None = None) -> Json:
    inner = {"name": name, "description": description, "schema": schema, "strict": strict}
    return {"type": "json_schema", "json_schema": present(inner)}


def present(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def chat_body(fields: Mapping[str, Any], messages: Sequence[Raw], stream: bool) -> SplitBody:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    whole = present(fields) | {"messages": messages} | streaming
    return SplitBody({name: Raw(msgspec.json.encode(value)) for name, value in whole.items()}, messages)


def system_messages(parts: Sequence[Part]) -> list[Raw]:
    return [Raw(msgspec.json.encode({"role": "system", "content": _content(parts)}))]


class HistoryWriter:
    """Chat messages, from the pieces into which a dialect splits them."""

    def __init__(self) -> None:
        # The names of hints that were given and have no effect.
        self.ignored: set[str] = set()
        # The place of the entry that is being added, or 0 if later ones could change those before it.
        self.entry = 0
        # So many entries gave so many messages, whatever follows them.
        self.settled_entries = self.settled_messages = 0
        self._messages: list[Json] = []
        # The pieces of each field of the assistant message that is still being added to.
        self._reply: dict[str, list[Any]] = {}
        # Many templates render no image in a tool message, so these wait for the round's last result.
        self._images: list[Part] = []

    def say(self, role: str, parts: Sequence[Part]) -> None:
        self.end_reply()
        if role == "user":
            parts, self._images = [*self._images, *parts], []
        self._show_images()
        self._messages.append({"role": role, "content": _content(parts)})

    def reply(self, text: str) -> None:
        self._add_to_reply("content", text)

    def think(self, text: str, signature: str) -> None:
        if text:
            self._add_to_reply("reasoning", text)
        if signature.startswith(SIGNED):
            self._add_to_reply("reasoning_signature", signature)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._add_to_reply("tool_calls", {"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, parts: Sequence[Part]) -> None:
        self.end_reply()
        images = [part for part in parts if part["type"] != "text"]
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        self._images += images
        content = _ONLY_IMAGES if images and not text else text
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def end_reply(self) -> None:
        if reply := self._reply:
            texts = {name: "".join(reply[name]) for name in _REPLY_TEXTS if name in reply}
            calls = present({"tool_calls": reply.get("tool_calls")})
            self._messages.append({"role": "assistant", "content": "", **texts, **calls})
            self._reply = {}

    def messages(self) -> list[Raw]:
        self.end_reply()
        self._show_images()
        return [Raw(msgspec.json.encode(message)) for message in self._messages]

    def _add_to_reply(self, name: str, piece: str | Json) -> None:
        if not self._reply:
            self._show_images()
            if self.entry:
                self.settled_entries, self.settled_messages = self.entry, len(self._messages)
        self._reply.setdefault(name, []).append(piece)

    def _show_images(self) -> None:
        if self._images:
            self._messages.append({"role": "user", "content": self._images})
            self._images = []


def _content(parts: Sequence[Part]) -> Content:
    if len(parts) == 1 and parts[0]["type"] == "text":
        text: str = parts[0]["text"]
        return text
    return list(parts) or ""

"""Chat messages as Anthropic's, which hold blocks. A longer history only ever adds blocks."""

import re
from collections import Counter, defaultdict, deque

import msgspec
from xxhash import xxh3_64

from gateway.prompt.repair.inline import LABEL, LOOKALIKE
from gateway.protocol.chat import Json, text_part
from gateway.protocol.errors import invalid, too_large
from gateway.protocol.jsontext import MAX_VALUES, has_too_many_values
from gateway.protocol.message import as_parts
from gateway.upstream.providers.job import (
    REASONING,
    Job,
    an_object,
    image_of,
    non_empty,
    reasoning_of,
    text_of,
)
from gateway.upstream.providers.thinking import FIELD, unseal

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_DATA_URL = re.compile(r"data:([\w/+.-]{1,100})(?:;[^;,]{1,100}){0,4}?;base64,")


class AnthropicMessages:
    def __init__(self, job: Job, tools: list[Json]) -> None:
        self.system: list[Json] = []
        self.messages: list[Json] = []
        self._job = job
        self._hash = xxh3_64(msgspec.json.encode((job.name, tools)))
        self._has_instructions = False
        self._uses = Counter[str]()
        # By the client's id, those of the latest reply's calls that still lack a result.
        self._open_calls: defaultdict[str, deque[str]] = defaultdict(deque)
        for raw in job.messages:
            self._add(msgspec.json.decode(raw))
        for message in self.messages:
            # Results must come first in their message.
            message["content"].sort(key=lambda block: block["type"] != "tool_result")

    @property
    def prefix(self) -> str:
        """A hash of all that has been added."""
        return self._hash.hexdigest()

    def add_note(self, note: str) -> None:
        self._hash.update(note.encode())
        last = next(message for message in reversed(self.messages) if message["role"] == "user")
        last["content"].append(text_part(note))

    def _add(self, message: Json) -> None:
        role = message["role"]
        if role == "function" or message.get("function_call"):
            raise self._job.refusal("messages[].function_call", "Use `tools`.")
        self._job.without({"name": (role != "tool" and message.get("name")) or None}, "messages[]", ())
        if message.get("audio"):
            raise self._job.refusal("messages[].audio")
        blocks = self._blocks(message)
        if role == "assistant":
            blocks = [*self._thinking(message), *blocks, *self._calls(message)]
        elif role == "tool":
            blocks = [self._result(message, blocks)]
        elif role != "user" and self.messages and blocks:
            # Few models take a later system message, and some of those ignore it.
            text = "\n".join((f"<{LABEL}>", *(block["text"] for block in blocks), f"</{LABEL}>"))
            blocks, role, self._has_instructions = [text_part(text)], "user", True
        self._hash.update(msgspec.json.encode((role, blocks)))
        speaker = "user" if role == "tool" else role
        if speaker not in ("user", "assistant"):
            self.system += blocks
        elif self.messages and self.messages[-1]["role"] == speaker:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": speaker, "content": blocks})

    def _blocks(self, message: Json) -> list[Json]:
        blocks, is_input = [], message["role"] in ("user", "tool")
        refusal = message.get("refusal")
        for part in as_parts(message.get("content") or (refusal if isinstance(refusal, str) else "")):
            if (text := text_of(part)) is None:
                if not is_input:
                    advice = f"A {message['role']} message can hold only text."
                    raise self._job.refusal("messages[].content", advice)
                blocks.append(self._media(part))
            # Blank text is refused.
            elif text.strip() and part["type"] != "thinking":
                # Once the model has seen a real instruction, nothing else may pass for one.
                text = LOOKALIKE.sub("&lt;", text) if is_input and self._has_instructions else text
                blocks.append(text_part(text))
        return blocks

    def _media(self, part: Json) -> Json:
        place = f"messages[].content[].{part['type']}"
        if part["type"] == "image_url":
            image = image_of(part, "messages[].content")
            # Every image is read in full, so only a wish for less cannot be met.
            self._job.without({"detail": "low" if image.get("detail") == "low" else None}, place, ())
            if image["url"].startswith(("https://", "http://")):
                return {"type": "image", "source": {"type": "url", "url": image["url"]}}
            return {"type": "image", "source": _inline(image["url"], _IMAGE_TYPES, place)}
        if part["type"] != "file":
            raise self._job.refusal(place)
        file = an_object(part.get("file"), place)
        if file.get("file_id"):
            raise self._job.refusal(f"{place}.file_id", "Send the file as `file_data`.")
        source = _inline(str(file.get("file_data")), ("application/pdf",), place)
        return non_empty({"type": "document", "source": source, "title": file.get("filename")})

    def _thinking(self, message: Json) -> list[Json]:
        signed = unseal(message.get(FIELD))
        kept = [each for each in signed if each.prefix == self.prefix or not self._job.prunes_thinking]
        if len(kept) < len(signed) or (not signed and reasoning_of(message)):
            self._job.ignored.add(REASONING)
        return [msgspec.to_builtins(thought.block) for thought in kept]

    def _calls(self, message: Json) -> list[Json]:
        """Other engines repeat their ids, or put characters in them that are refused here."""
        blocks = []
        self._open_calls.clear()
        for call in message.get("tool_calls") or ():
            given = call.get("id") or ""
            name = re.sub(r"[^\w-]", "_", given, flags=re.ASCII) or "call"
            while self._uses[name]:
                self._uses[name] += 1
                name = f"{name}_{self._uses[name]}"
            self._uses[name] = 1
            self._open_calls[given].append(name)
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": name, "name": function["name"], "input": _input(function)}
            )
        return blocks

    def _result(self, message: Json, blocks: list[Json]) -> Json:
        if not (calls := self._open_calls[message.get("tool_call_id") or ""]):
            raise invalid("messages", "A tool message must answer a call of the assistant message before it.")
        result = {"type": "tool_result", "tool_use_id": calls.popleft(), "content": blocks}
        return non_empty(result | {"is_error": bool(message.get("is_error"))})


def _input(function: Json) -> Json:
    """It must be an object, whatever the model once wrote."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and has_too_many_values(arguments):
        raise too_large(f"A tool call's arguments are over the limit of {MAX_VALUES:,} values.", "messages")
    try:
        return arguments if isinstance(arguments, dict) else msgspec.json.decode(arguments, type=Json)
    except msgspec.DecodeError:
        return {"invalid_arguments": arguments}


def _inline(url: str, media_types: tuple[str, ...], place: str) -> Json:
    match = _DATA_URL.match(url)
    media_type = match[1].lower().replace("/jpg", "/jpeg") if match else None
    if not match or media_type not in media_types:
        raise invalid(
            place, f"For this model, `{place}` takes a base64 data URL of {', '.join(media_types)}."
        )
    return {"type": "base64", "media_type": media_type, "data": url[match.end() :]}

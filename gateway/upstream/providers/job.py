"""One request for a provider, still in chat's terms, and the account of what the provider has no word for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw

from gateway.config.hosting import Hosting
from gateway.prompt.note import TAG
from gateway.protocol.chat import Json, present
from gateway.protocol.errors import ApiError, invalid
from gateway.protocol.message import TEXT_FIELDS, as_parts, role_of, with_content

# How the client is told of earlier reasoning that the model was not sent.
REASONING = "messages.reasoning"
# The gateway acts on these itself. Marks are its to place, since a client's would not survive a cut.
_OWN = {"model", "messages", "stream", "stream_options", "truncation", "cache_control", "prompt_cache_key"}
# The providers' own defaults. Another server may have its model's, as vLLM does.
_PLAIN_SAMPLING: Json = {
    "temperature": 1,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}
# At these values a field asks for nothing, and many clients always send them.
_IDLE: Json = _PLAIN_SAMPLING | {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "verbosity": "medium",
    "modalities": ["text"],
    "continue_final_message": False,
    "add_generation_prompt": True,
}


@dataclass(slots=True)
class Job:
    name: str
    hosting: Hosting
    fields: Mapping[str, Raw]
    # Without the closing note.
    messages: Sequence[Raw]
    note: str | None = None
    stream: bool = False
    cache_key: str = ""
    # Whether to leave out thinking that was done after another prompt than the one now before it.
    prunes_thinking: bool = False
    # The context's share for the answer, and whether the answer must keep to it.
    reserve_tokens: int = 4096
    output_to_fit: bool = False
    ignored: set[str] = field(default_factory=set)

    def options(self, known: Collection[str]) -> Json:
        """The fields that ask for something, to be taken out as each is translated.

        `known` are those that the provider takes as they are.
        """
        taken = () if self.hosting.is_providers_own else (*known, *self.hosting.pass_fields)
        idle = {name: value for name, value in _IDLE.items() if name not in _PLAIN_SAMPLING.keys() & taken}
        values = {name: msgspec.json.decode(raw) for name, raw in self.fields.items() if name not in _OWN}
        if "prompt_cache_options" in values:
            (values["prompt_cache_options"] or {}).pop("comparison_response_id", None)
        options = {
            name: value
            for name, value in values.items()
            if value not in (None, [], {}) and value != idle.get(name)
        }
        for name in sorted(options.keys() & self.hosting.ignore_fields):
            self.ignored.add(name)
            del options[name]
        if "tools" not in options:
            # Both providers refuse these without tools.
            options.pop("parallel_tool_calls", None)
            if options.pop("tool_choice", "auto") not in ("auto", "none"):
                raise invalid("tool_choice", "`tool_choice` needs `tools`.")
        return options

    def output_limit(self, options: Json) -> int | None:
        old, new = options.pop("max_tokens", None), options.pop("max_completion_tokens", None)
        limits = (new or old, self.hosting.max_output_tokens, self.output_to_fit and self.reserve_tokens)
        return min(filter(None, limits), default=None)

    def passed(self, options: Json, known: Collection[str]) -> Json:
        """What is left of the options, if the provider takes it as it is."""
        for name in options:
            if name not in known and name not in self.hosting.pass_fields:
                raise self.refusal(name, "The operator can list it in `ignore_fields` or `pass_fields`.")
        return options

    def without(self, fields: Json, place: str, known: Collection[str]) -> None:
        """Refuse any other field of a message or a tool, unless the operator has it ignored."""
        for name, value in fields.items():
            if name in known or value in (None, "", [], {}):
                continue
            if name not in self.hosting.ignore_fields:
                raise self.refusal(f"{place}.{name}", f"The operator can list `{name}` in `ignore_fields`.")
            self.ignored.add(name)

    def refusal(self, param: str, advice: str = "") -> ApiError:
        message = f"The hosted model `{self.name}` does not take `{param}`. {advice}".rstrip()
        return ApiError(400, message, code="unsupported_parameter", param=param)

    def thinking_switch(self, options: Json) -> bool | None:
        """vLLM's way to turn thinking on or off, which the other dialects decode to."""
        arguments = an_object(options.pop("chat_template_kwargs", {}), "chat_template_kwargs")
        self.without(arguments, "chat_template_kwargs", ("enable_thinking", "thinking"))
        switch = arguments.get("enable_thinking", arguments.get("thinking"))
        return None if switch is None else bool(switch)

    def functions(self, tools: list[Json]) -> list[Json]:
        known, functions = ("name", "description", "parameters", "strict"), []
        for index, tool in enumerate(tools):
            self.without(tool, f"tools[{index}]", ("type", "function", "cache_control"))
            self.without(function := tool["function"], f"tools[{index}].function", (*known, "cache_control"))
            functions.append(present({name: function.get(name) for name in known}))
        return functions


def an_object(value: Any, param: str) -> Json:
    if not isinstance(value, dict):
        raise invalid(param, f"`{param}` must be an object.")
    return value


def non_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def text_of(part: Json) -> str | None:
    """None for media."""
    return part[name] if (name := TEXT_FIELDS.get(part["type"])) else None


def reasoning_of(message: Json) -> str:
    """In any of the places where clients put it."""
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    thoughts = "\n".join(part["thinking"] for part in parts if part["type"] == "thinking")
    return message.get("reasoning") or message.get("reasoning_content") or thoughts


def image_of(part: Json, place: str) -> Json:
    image = part.get("image_url")
    image = {"url": image} if isinstance(image, str) else image
    if not isinstance(image, dict) or not isinstance(image.get("url"), str):
        raise invalid(place, f"`{place}` has an image without `image_url.url`.")
    return image


def split_note(messages: Sequence[Raw]) -> tuple[Sequence[Raw], str | None]:
    """The messages as the next call will have them, and the closing note that they were given."""
    for index in reversed(range(len(messages))):
        if role_of(messages[index]) in ("user", "tool"):
            content = msgspec.json.decode(messages[index])["content"]
            *parts, last = as_parts(content)
            # The note's own text is escaped, so the last fence is its start.
            text, fence, rest = last["text"].rpartition(f"<{TAG}>")
            parts += [last | {"text": text.removesuffix("\n\n")}] if text else []
            lasting = text.removesuffix("\n\n") if isinstance(content, str) else parts
            restored = list(messages)
            restored[index] = with_content(messages[index], lasting)
            return restored, fence + rest
    return messages, None


def mark_places(roles: Sequence[str]) -> list[int]:
    """The messages that end this call's lasting input and the previous call's.

    A provider looks only so far back from a mark for an earlier one, and a wide round can be longer.
    """
    ends = [
        index
        for index, role in enumerate(roles)
        if role != "assistant" and (index + 1 == len(roles) or roles[index + 1] == "assistant")
    ]
    return ends[-2:]

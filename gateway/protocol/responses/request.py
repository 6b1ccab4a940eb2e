"""A Responses request as a chat request, and as its response repeats it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.protocol.chat import Json, Setting, chat_body, present, schema_format
from gateway.protocol.errors import invalid
from gateway.protocol.jsontext import NULL
from gateway.protocol.reading import Fields, others, read_optional, read_options, refuse_set, unsupported
from gateway.protocol.request import SplitBody, check_count
from gateway.protocol.tools import Tool

_UNSERVED = {
    "background": "background mode",
    "background_options": "background mode",
    "conversation": "the Conversations API, only `previous_response_id`",
    "prompt": "stored prompts",
    "context_management": "compaction",
    "moderation": "moderation",
    "top_logprobs": "log probabilities in this API",
    "messages": "chat messages at this path, only `input`",
}
# They are about OpenAI's own tools, cache, accounts and transport.
_HINTS = (
    "max_tool_calls",
    "prompt_cache_retention",
    "stream_options",
    "client_metadata",
    "access_programs",
    "storage_routing",
    "image",
)
_LOGPROBS = "message.output_text.logprobs"
# What a response repeats of its request, and what it says of a field that was left out.
_REPEATED = {
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_p": None,
    "truncation": "disabled",
    "user": None,
}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "output"
    schema: Raw = Raw()
    description: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: str | None = None


class _CacheOptions(Struct):
    comparison_response_id: str | None = None
    prewarm: bool | None = None


class ResponsesOptions(Struct, dict=True):
    model: str
    input: str | list[Raw] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Raw] = []
    tool_choice: Raw = Raw()
    parallel_tool_calls: bool | None = None
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[str] = []
    metadata: dict[str, str] = {}
    prompt_cache_options: _CacheOptions = msgspec.field(default_factory=_CacheOptions)

    @cached_property
    def items(self) -> list[Raw]:
        if isinstance(self.input, str):
            return [Raw(msgspec.json.encode({"role": "user", "content": self.input}))]
        return self.input


def read_request(fields: Fields) -> ResponsesOptions:
    refuse_set(fields, _UNSERVED)
    options = read_options(fields, ResponsesOptions)
    check_count("input", len(options.items))
    check_count("tools", len(options.tools))
    if not options.items and not options.previous_response_id:
        raise invalid("input", "`input` must not be empty.")
    if _LOGPROBS in options.include:
        raise unsupported("include", f"`{_LOGPROBS}`")
    if options.prompt_cache_options.prewarm:
        raise unsupported("prompt_cache_options.prewarm", "calls without an answer")
    return options


def apply_settings(options: ResponsesOptions, settings: Iterable[Setting], ignored: set[str]) -> None:
    """What an item of the history sets holds until a later one does."""
    for name, value in settings:
        if name == "reasoning.effort":
            options.reasoning.effort = read_optional(value, str, "input")
        elif name == "text.format":
            options.text.format = read_optional(value, _Format, "input")
        else:
            ignored.add("input.configuration_update")


def as_chat(
    fields: Fields,
    options: ResponsesOptions,
    tools: Sequence[Tool],
    choice: str | Json | None,
    messages: list[Raw],
    ignored: set[str],
) -> SplitBody:
    hints = ("summary", "generate_summary", "context", "mode")
    ignored.update(f"reasoning.{hint}" for hint in hints if getattr(options.reasoning, hint))
    compared = options.prompt_cache_options.comparison_response_id
    wanted = {
        "tools": [tool.definition for tool in tools] or None,
        "tool_choice": choice,
        "parallel_tool_calls": options.parallel_tool_calls,
        "max_tokens": options.max_output_tokens,
        "response_format": _response_format(options.text.format or _Format()),
        "verbosity": options.text.verbosity,
        "prompt_cache_options": {"comparison_response_id": compared} if compared else None,
    }
    passed = others(fields, ResponsesOptions.__struct_fields__, _UNSERVED, _HINTS)
    return chat_body({"model": options.model, **passed, **present(wanted)}, messages, options.stream)


def repeated(fields: Fields) -> Json:
    given = {name: fields[name] for name in _REPEATED if fields.get(name, NULL) != NULL}
    return _REPEATED | given


def _response_format(wanted: _Format) -> Json | None:
    if wanted.type != "json_schema":
        return None if wanted.type == "text" else {"type": wanted.type}
    if not bytes(wanted.schema).startswith(b"{"):
        raise invalid("text.format.schema", "`text.format.schema` must be an object.")
    return schema_format(wanted.name, wanted.schema, wanted.strict, wanted.description)

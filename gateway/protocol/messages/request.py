"""A Messages request as a chat request."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.protocol.chat import Json, chat_body, named_choice, schema_format
from gateway.protocol.hosted_tools import is_required
from gateway.protocol.jsontext import NULL, decode_fields
from gateway.protocol.messages.blocks import Blocks
from gateway.protocol.reading import (
    Fields,
    missing,
    others,
    read_options,
    refuse_set,
    unknown_kind,
    unsupported,
)
from gateway.protocol.request import SplitBody, check_count
from gateway.protocol.tools import Offer, Tool, ToolState

_UNSERVED = {
    "container": "containers",
    "mcp_servers": "calls to MCP servers",
    "compaction": "compaction",
    "fallbacks": "fallback models",
    "resumption": "resumable streams",
    "inference_geo": "a choice of region",
    "output_format": "the early form of `output_config.format`",
}
# They are about Anthropic's own cache, accounts and capacity.
_HINTS = (
    "cache_control",
    "metadata",
    "speed",
    "billing_policy",
    "fallback_credit_token",
    "server_timeout_minutes",
    "stream_options",
    "thread",
)
CLEAR_TOOL_USES = "clear_tool_uses_20250919"
# The policy decides when a cut comes and how deep it goes.
_EDIT_HINTS = ("trigger", "keep", "clear_at_least", "clear_tool_inputs")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Raw


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None
    task_budget: dict[str, Raw] | None = None


class _Edit(Struct):
    type: str
    keep: Any = None
    trigger: Any = None
    clear_at_least: Any = None
    clear_tool_inputs: Any = None
    exclude_tools: list[str] | None = None


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class _Diagnostics(Struct):
    previous_message_id: str | None = None


class MessagesOptions(Struct):
    model: str
    messages: Annotated[list[Raw], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: Blocks = ""
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[Raw] = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    context_management: _ContextManagement | None = None
    diagnostics: _Diagnostics | None = None
    service_tier: str | None = None

    @property
    def clearing(self) -> list[_Edit]:
        edits = self.context_management.edits if self.context_management else ()
        return [edit for edit in edits if edit.type == CLEAR_TOOL_USES]


def read_request(fields: Fields, counts_only: bool) -> MessagesOptions:
    if fields.get("thread", NULL) != NULL:
        # With this code, the SDK sends the whole conversation again, and does so from then on.
        error = unsupported("thread", "threads", "Send the whole conversation without it.")
        error.details = {"error_code": "thread_unsupported_request"}
        raise error
    refuse_set(fields, _UNSERVED)
    options = read_options(fields, MessagesOptions)
    check_count("messages", len(options.messages))
    check_count("tools", len(options.tools))
    for index, edit in enumerate(options.context_management.edits if options.context_management else ()):
        # Claude Code asks for this edit, which changes nothing.
        keeps_thinking = edit.type.startswith("clear_thinking_") and edit.keep in ("all", {"type": "all"})
        if not keeps_thinking and edit.type != CLEAR_TOOL_USES:
            advice = f"To have a long history cut, send `{CLEAR_TOOL_USES}`."
            raise unknown_kind(f"context_management.edits[{index}]", "edits", edit.type, advice)
    if options.max_tokens is None and not counts_only:
        raise missing("max_tokens")
    return options


def as_chat(
    fields: Fields, options: MessagesOptions, tools: Sequence[Tool], messages: list[Raw], ignored: set[str]
) -> SplitBody:
    config = options.output_config
    if config.task_budget:
        ignored.add("output_config.task_budget")
    # Until the model is known to take one.
    if options.thinking and options.thinking.budget_tokens:
        ignored.add("thinking.budget_tokens")
    if options.thinking and options.thinking.display == "omitted":
        ignored.add("thinking.display")
    for edit in options.clearing:
        ignored.update(f"context_management.edits.{hint}" for hint in _EDIT_HINTS if getattr(edit, hint))
    chat = {
        "model": options.model,
        **({"truncation": "auto"} if options.clearing else {}),
        **others(fields, MessagesOptions.__struct_fields__, _UNSERVED, _HINTS),
        **_prefill(messages),
        **_tool_fields([tool.definition for tool in tools], options.tool_choice),
    }
    wanted = {
        "max_tokens": options.max_tokens,
        "stop": options.stop_sequences,
        "response_format": config.format and schema_format("output", config.format.schema, True),
        "service_tier": options.service_tier == "flex" and "flex",
    }
    return chat_body(
        chat | {name: value for name, value in wanted.items() if value}, messages, options.stream
    )


def _prefill(messages: list[Raw]) -> Json:
    """A last message from the assistant is the start of the answer."""
    last = decode_fields(messages[-1]) if messages else {}
    if last.get("role") == Raw(b'"assistant"') and "tool_calls" not in last:
        if last["content"] != Raw(b'""'):
            return {"continue_final_message": True, "add_generation_prompt": False}
        messages.pop()
    return {}


def offer_of(tools: ToolState, choice: _ToolChoice | None) -> Offer:
    offer = tools.offer([choice.name] if choice and choice.name else [])
    if choice and choice.type == "tool" and all(tool.name != choice.name for tool in offer.callable):
        for hosted in offer.hosted:
            if hosted.name == choice.name:
                raise is_required(hosted.kind)
    return offer


def _tool_fields(tools: list[Json], choice: _ToolChoice | None) -> Json:
    if not choice:
        return {"tools": tools or None}
    return {
        "tools": tools,
        "tool_choice": _CHOICES.get(choice.type) or named_choice(choice.name or ""),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }

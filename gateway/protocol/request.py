"""Decode a request body. Fields stay raw bytes, so that those the gateway does not know pass through."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from gateway.protocol.errors import ApiError, invalid, too_large
from gateway.protocol.jsontext import NULL, decode_fields, decoder_of, mend_surrogates, respell
from gateway.protocol.names import safe_name
from gateway.protocol.reading import missing, read, read_options
from gateway.protocol.removal import LeftOut
from gateway.protocol.tool_choice import NamedTool, with_allowed_tools, with_checked_choice

Dialect = Literal["chat", "completions"]
PATHS: dict[Dialect, str] = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}

# These reach past the prompt into the engine: its cache, its queue or its template.
ENGINE_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    "mm_payload",
    "truncate_prompt_tokens",
    "chat_template",
    "priority",
)
# Beside the messages and the tools, these decide what an engine can reuse.
_PARAMETERS = (
    "reasoning_effort",
    "chat_template_kwargs",
    "chat_template",
    "documents",
    "add_special_tokens",
    "mm_processor_kwargs",
    "cache_salt",
    "prompt_logprobs",
)
_SESSION_HEADERS = ("x-session-id", "x-session-affinity", "x-claude-code-session-id", "session-id")
_PRIORITY_HEADER = "x-warmline-priority"
MAX_FIELDS, MAX_SEQUENCES = 1000, 1024
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens")
_COMPLETIONS_MAX_TOKENS = 16
MAX_COUNTS = {"messages": 50_000, "input": 50_000, "tools": 5000}

Positive = Annotated[int, Meta(ge=1)]


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _CacheOptions(Struct):
    comparison_response_id: str | None = None


class _Options(Struct):
    model: Annotated[str, Meta(min_length=1, max_length=1024)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: _CacheOptions | None = None


class SplitBody(NamedTuple):
    """A body's fields, and the entries of its `messages` if they are at hand."""

    fields: Mapping[str, Raw]
    messages: Sequence[Raw] = ()


class Request(Struct, frozen=True):
    dialect: Dialect
    fields: Mapping[str, Raw]
    model: str
    stream: bool
    # Whether the client asked for usage at the end of a stream, and on every chunk.
    final_usage: bool
    running_usage: bool
    truncation: Literal["auto", "disabled"] | None
    batch: bool
    policy: str | None
    # A session header can place a call. A cache key, often shared by a whole app, only names it.
    session: str | None
    name: str | None
    # The response that the client wants this call's cache use explained against.
    comparison_id: str | None
    size_bytes: int
    messages: Sequence[Raw] = ()
    tools: Raw | None = None
    tool_names: Sequence[str] = ()
    # A raw prompt's JSON without its last byte, so that a longer prompt starts with a shorter one.
    prompt: bytes = b""
    # The raw prompts that it holds, the answers that it asks for in all, and the limit on each answer.
    prompts: int = 1
    sequences: int = 1
    max_output_tokens: int | None = None
    # The client's name for `model`, if that is another.
    alias: str | None = None
    # Whether it may only go where a `cache_salt` keeps its tenant apart.
    salted: bool = False
    # Whether the gateway wrote it, for a client of another API.
    translated: bool = False
    # The tools whose results the client wants never cleared.
    kept_tools: frozenset[str] = frozenset()
    # The tools that the model may call, where its history has made them differ from those at the front.
    callable_tools: Raw | None = None
    left_out: LeftOut = LeftOut()

    def aimed_at(self, model: str) -> "Request":
        """The request for the served model that its own name stands for."""
        if model == self.model:
            return self
        fields = {**self.fields, "model": Raw(msgspec.json.encode(model))}
        return replace(self, fields=fields, model=model, alias=self.model)

    def without_output_limit(self) -> "Request":
        fields = {name: raw for name, raw in self.fields.items() if name not in _OUTPUT_LIMITS}
        return replace(self, fields=fields, max_output_tokens=None)

    def with_allowed_tools(self) -> "Request":
        fields, names = with_allowed_tools(self.fields, self.tool_names)
        if fields is self.fields:
            return self
        return replace(self, fields=fields, tools=fields.get("tools"), tool_names=names)

    @property
    def prompt_field(self) -> str:
        return "messages" if self.dialect == "chat" else "prompt"

    @property
    def parameters(self) -> dict[str, Raw]:
        return {name: self.fields[name] for name in _PARAMETERS if self.fields.get(name, NULL) != NULL}

    @property
    def rendered(self) -> dict[str, Any]:
        """The fields that the chat template reads."""
        names = (name for name in ("tools", *_PARAMETERS) if name not in ("cache_salt", "prompt_logprobs"))
        given = {name: self.fields[name] for name in names if self.fields.get(name, NULL) != NULL}
        return {"messages": self.messages, **given}

    @property
    def tools_are_optional(self) -> bool:
        """Whether the model is offered tools and left to choose."""
        return bool(self.tools) and respell(self.fields.get("tool_choice", NULL)) in ("null", '"auto"')

    def upstream_body(self, changes: Mapping[str, Any], usage: Collection[str] = ()) -> bytes:
        """A field that `changes` sets to None is left out. `usage` names stream options to turn on."""
        fields = {**self.fields, "truncation": None, **changes}
        body = {name: value for name, value in fields.items() if value is not None}
        if not (self.stream and "stream" in body):
            # Clients set it once for all their calls, and engines refuse it for a whole answer.
            body.pop("stream_options", None)
        elif usage:
            options = decoder_of(_STREAM_OPTIONS)(self.fields.get("stream_options", NULL))
            body["stream_options"] = {**(options or {}), **dict.fromkeys(usage, True)}
        return msgspec.json.encode(body)


def decode_request(
    dialect: Dialect, body: bytes | SplitBody, headers: Mapping[str, str], allowed_fields: Collection[str]
) -> Request:
    fields, messages = body if isinstance(body, SplitBody) else SplitBody(split_fields(body))
    refuse_engine_fields(fields, allowed_fields)
    options = read_options(fields, _Options)
    usage = options.stream_options or _StreamOptions()
    session = next((headers[name] for name in _SESSION_HEADERS if headers.get(name)), None)
    # Headers are read as Latin-1, and the operator will search for what the client meant.
    session = session and session.encode("latin-1").decode(errors="replace")
    chat = dialect == "chat"
    if chat and options.max_tokens == 0:
        raise invalid("max_tokens", "`max_tokens` must be at least 1.")
    tools = _field(fields, "tools", _TOOLS) if chat and "tools" in fields else None
    if chat and "documents" in fields:
        _field(fields, "documents", list[Raw] | None)
    if chat and not messages:
        messages = _field(fields, "messages", _MESSAGES)
    check_count("messages", len(messages))
    check_count("tools", len(tools or ()))
    tool_names = [tool.function.name for tool in tools or ()]
    if chat:
        fields = with_checked_choice(fields, tool_names)
    prompts = 1 if chat else _count_prompts(fields)
    if (sequences := prompts * (options.n or 1)) > MAX_SEQUENCES:
        message = f"The prompts times `n` come to {sequences:,} answers, over the limit of {MAX_SEQUENCES:,}."
        raise too_large(message, "prompt")
    return Request(
        dialect=dialect,
        fields=fields,
        model=options.model,
        stream=bool(options.stream),
        final_usage=bool(usage.include_usage),
        running_usage=bool(usage.include_usage and usage.continuous_usage_stats),
        truncation=options.truncation,
        batch=_is_batch(options, headers),
        policy=headers.get("x-warmline-policy"),
        session=session and safe_name(session),
        name=safe_name(given) if (given := session or options.prompt_cache_key) else None,
        comparison_id=(options.prompt_cache_options or _CacheOptions()).comparison_response_id,
        size_bytes=sum(map(len, fields.values())),
        messages=messages,
        tools=fields["tools"] if tools else None,
        tool_names=tool_names,
        prompt=b"" if chat else bytes(fields["prompt"])[:-1],
        prompts=prompts,
        sequences=sequences,
        max_output_tokens=_output_limit(options, chat),
    )


_TOOLS = list[NamedTool] | None
_STREAM_OPTIONS = dict[str, Raw] | None
_MESSAGES = Annotated[list[Raw], Meta(min_length=1)]


def split_fields(body: bytes) -> dict[str, Raw]:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        if not body.isascii():
            body.decode()
        try:
            fields = decode_fields(body)
        except msgspec.DecodeError:
            fields = decode_fields(mend_surrogates(body))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(
            400, f"The body must be a JSON object in UTF-8: {error}", code="invalid_json"
        ) from None
    if len(fields) > MAX_FIELDS:
        raise too_large(f"The body has {len(fields):,} fields, over the limit of {MAX_FIELDS:,}.")
    return fields


def refuse_engine_fields(fields: Mapping[str, Raw], allowed_fields: Collection[str]) -> None:
    for name in ENGINE_FIELDS:
        if fields.get(name, NULL) != NULL and name not in allowed_fields:
            message = f"`{name}` steers the engine itself. The operator can allow it with `allow_fields`."
            raise ApiError(400, message, code="unsupported_parameter", param=name)


def check_count(name: str, count: int) -> None:
    if count > MAX_COUNTS[name]:
        raise too_large(f"`{name}` has {count:,} entries, over the limit of {MAX_COUNTS[name]:,}.", name)


def _field(fields: Mapping[str, Raw], name: str, kind: Any) -> Any:
    if name not in fields:
        raise missing(name)
    return read(fields[name], kind, name)


def _is_batch(options: _Options, headers: Mapping[str, str]) -> bool:
    priority = headers.get(_PRIORITY_HEADER, "batch" if options.service_tier == "flex" else "interactive")
    if priority.lower() not in ("interactive", "batch"):
        raise invalid(_PRIORITY_HEADER, f"`{_PRIORITY_HEADER}` must be interactive or batch.")
    return priority.lower() == "batch"


def _output_limit(options: _Options, chat: bool) -> int | None:
    if chat:
        return options.max_completion_tokens or options.max_tokens
    return _COMPLETIONS_MAX_TOKENS if options.max_tokens is None else options.max_tokens


def _count_prompts(fields: Mapping[str, Raw]) -> int:
    """A list of numbers is one prompt, in token ids."""
    if not (prompt := _field(fields, "prompt", str | list[Raw])):
        raise invalid("prompt", "`prompt` must not be empty.")
    return len(prompt) if isinstance(prompt, list) and memoryview(prompt[0])[0] in b'"[' else 1

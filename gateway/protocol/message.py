"""One chat message: its wire form, what it means, and the facts about it that are worth keeping."""

from hashlib import blake2b
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_digest

from gateway.protocol.jsontext import (
    canonical,
    decode_fields,
    has_lone_surrogate,
    has_too_many_values,
    mend_surrogates,
    respell,
)

Part = dict[str, Any]
Content = str | list[Part]
Role = Literal["system", "user", "assistant", "tool"]

BLANK_USER = Raw(b'{"role":"user"}')

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# The kinds of part that vLLM renders as text, and the field that holds it. Any other kind counts as media.
TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}


class BadMessage(ValueError):
    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(f"messages[{index}] is invalid: {cause}")
        self.index = index


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def spelled(self) -> str:
        arguments = self.arguments or "{}"
        return self.name + (respell(arguments) if isinstance(arguments, str) else canonical(arguments))

    def parsed(self) -> Any:
        """The arguments as an engine hands them to its template."""
        if isinstance(self.arguments, str) and has_too_many_values(self.arguments):
            return None
        try:
            return msgspec.json.decode(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except (msgspec.DecodeError, RecursionError):
            return None


class ToolCall(Struct):
    function: Function
    id: str | None = None


class WireMessage(Struct):
    """The fields of a message that the gateway reads. The rest travel on in the raw bytes."""

    role: str
    content: Content | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise ValueError(f"`role` must be one of {', '.join(_ROLES)}")
        for index, part in enumerate(self.content if isinstance(self.content, list) else ()):
            if not isinstance(part.get("type"), str):
                raise ValueError(f"`content[{index}]` needs a `type`")
            if (name := TEXT_FIELDS.get(part["type"])) and not isinstance(part.get(name), str):
                raise ValueError(f"`content[{index}].{name}` must be a string")

    @property
    def kind(self) -> Role:
        return _ROLES[self.role]

    @property
    def parts(self) -> list[Part]:
        return as_parts(self.content or [])

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        # Joined as vLLM joins them.
        return "\n".join(part[name] for part in self.parts if (name := TEXT_FIELDS.get(part["type"])))

    @property
    def media(self) -> list[Part]:
        if isinstance(self.content, str):
            return []
        return [part for part in self.parts if part["type"] not in TEXT_FIELDS]

    @property
    def inline_media(self) -> list[Part]:
        """Those whose bytes are in the message. What is behind a URL can change."""
        return [part for part in self.media if _is_inline(part.get(part["type"]))]

    @property
    def thought(self) -> str:
        return self.reasoning or self.reasoning_content or ""

    @property
    def calls(self) -> list[ToolCall]:
        return self.tool_calls or ([ToolCall(self.function_call)] if self.function_call else [])

    @property
    def needs_mending(self) -> bool:
        """Whether it has what `mended` replaces, and an engine would refuse."""
        if self.role == "tool":
            return self.content is None
        # Arguments are JSON inside a string, so the body's own mending does not reach their escapes.
        arguments = (call.function.arguments for call in self.calls)
        return any(isinstance(text, str) and has_lone_surrogate(text) for text in arguments)

    def digest(self) -> bytes:
        """A hash of what the message means. It leaves out what SDKs add, drop or respell on the way back."""
        name = None if self.kind == "tool" else self.name or None
        meaning = (self.kind, name, self.text.strip(), self.media, [c.function.spelled() for c in self.calls])
        return blake2b(msgspec.json.encode(meaning, order="sorted"), digest_size=16).digest()

    def spelling(self) -> bytes:
        """A hash of all that a template may render of the message, but for the order of its arguments."""
        name = None if self.kind == "tool" else self.name or None
        calls = [(call.function.name, call.function.parsed() or {}) for call in self.calls]
        rendered = (self.role, name, self.text, self.media, calls, self.thought)
        return xxh3_64_digest(msgspec.json.encode(rendered, order="sorted"))


class Message(Struct, frozen=True, gc=False):
    """What decisions need to know of a message. It holds no content, so it is cheap to remember."""

    role: Role
    digest: bytes
    chars: int
    # All that the message costs in a prompt, and the part of that which a cap can shorten.
    tokens: int
    text_tokens: int
    call_ids: tuple[str | None, ...] = ()
    answers: str | None = None
    spelling: bytes = b""
    argument_order: bytes = b""
    # The same for the same calls in any order.
    calls_digest: bytes = b""
    has_thought: bool = False
    # Whether its text could pass for the gateway's closing note.
    has_fence: bool = False
    # A hash of each image or clip that it holds.
    inline_media: tuple[bytes, ...] = ()
    call_names: tuple[str, ...] = ()
    needs_mending: bool = False
    # The kinds of what it holds beside text, such as `image`.
    media: frozenset[str] = frozenset()

    def tokens_within(self, text_allowance: int) -> int:
        return self.tokens - max(0, self.text_tokens - text_allowance)


class _Speaker(Struct):
    role: str


parse_message = msgspec.json.Decoder(WireMessage).decode
_parse_speaker = msgspec.json.Decoder(_Speaker).decode


def role_of(message: Raw) -> Role | None:
    """Without building the message. None if it is not one."""
    try:
        return _ROLES.get(_parse_speaker(message).role)
    except msgspec.DecodeError:
        return None


def _is_inline(source: Any) -> bool:
    if isinstance(source, dict):
        return _is_inline(source["url"]) if isinstance(source.get("url"), str) else "data" in source
    return isinstance(source, str) and source.startswith("data:")


def as_parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def system_message(text: str) -> Raw:
    return Raw(msgspec.json.encode({"role": "system", "content": text}))


def with_content(message: Raw, content: Content) -> Raw:
    """The message with other content, and every other field as the client wrote it."""
    fields = decode_fields(message)
    return Raw(msgspec.json.encode({**fields, "content": content}))


def mended(message: Raw) -> Raw:
    """A result with empty text in the place of none, or calls with U+FFFD for each lone surrogate."""
    if parse_message(message).role == "tool":
        return with_content(message, "")

    def mend(function: Raw) -> Raw | dict[str, Any]:
        fields = decode_fields(function)
        if not bytes(fields.get("arguments", b"")).startswith(b'"'):
            return function
        arguments = msgspec.json.decode(fields["arguments"])
        return {**fields, "arguments": mend_surrogates(arguments.encode()).decode()}

    fields: dict[str, Any] = decode_fields(message)
    if calls := msgspec.json.decode(fields.get("tool_calls", b"null"), type=list[dict[str, Raw]] | None):
        fields["tool_calls"] = [{**call, "function": mend(call["function"])} for call in calls]
    else:
        fields["function_call"] = mend(fields["function_call"])
    return Raw(msgspec.json.encode(fields))

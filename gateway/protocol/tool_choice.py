"""A chat request's `tools` and `tool_choice`, in a form that every engine takes, whichever API it came in."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.errors import ApiError, invalid
from gateway.protocol.jsontext import NULL
from gateway.protocol.reading import Fields, read

_PARAM = "tool_choice"
_TOOL_FIELDS = frozenset(("tools", _PARAM, "parallel_tool_calls"))


class _Function(Struct):
    name: str


class NamedTool(Struct):
    function: _Function


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class _Choice(Struct):
    type: str = "function"
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


def with_checked_choice(fields: Fields, names: Sequence[str]) -> Fields:
    """Without the fields that ask for nothing, which engines refuse. `names` are the tools'."""
    if _TOOL_FIELDS.isdisjoint(fields):
        return fields
    choice = _read_choice(fields)
    requires_call, chosen = _demands(choice)
    if (requires_call and not names) or (chosen and not set(chosen) <= set(names)):
        raise not_offered()
    if not names:
        return _without(fields, _TOOL_FIELDS)
    # With a null choice vLLM 0.32 shows the tools, and then parses no call.
    return _without(fields, frozenset([_PARAM])) if choice is None and _PARAM in fields else fields


def with_allowed_tools(fields: Fields, names: Sequence[str]) -> tuple[Fields, Sequence[str]]:
    """The fields and the tools' names, for a server that has no `allowed_tools` choice."""
    choice = _read_choice(fields)
    if not (isinstance(choice, _Choice) and (allowed := choice.allowed_tools)):
        return fields, names
    chosen = {tool.function.name for tool in allowed.tools}
    if not chosen:
        return _without(fields, _TOOL_FIELDS), ()
    if allowed.mode == "required" and len(chosen) == 1:
        named = {"type": "function", "function": {"name": chosen.pop()}}
        return {**fields, _PARAM: Raw(msgspec.json.encode(named))}, names
    # An engine cannot be held to some of the tools that it shows, so this costs a cache miss.
    tools = zip(read(fields["tools"], list[Raw], "tools"), names, strict=True)
    changes = {"tools": [tool for tool, name in tools if name in chosen], _PARAM: allowed.mode}
    narrowed = {**fields, **{name: Raw(msgspec.json.encode(value)) for name, value in changes.items()}}
    return narrowed, [name for name in names if name in chosen]


def _read_choice(fields: Fields) -> str | _Choice | None:
    if (raw := fields.get(_PARAM, NULL)) == NULL:
        return None
    return read(raw, str, _PARAM) if bytes(raw).startswith(b'"') else read(raw, _Choice, _PARAM)


def _demands(choice: str | _Choice | None) -> tuple[bool, list[str]]:
    """Whether the model must call a tool, and the tools that the choice names."""
    if not isinstance(choice, _Choice):
        if choice not in (None, "auto", "none", "required"):
            raise invalid(_PARAM, "`tool_choice` must be auto, required, none or an object.")
        return choice == "required", []
    if not (allowed := choice.allowed_tools):
        return True, [choice.function.name] if choice.function else []
    if allowed.mode == "required" and not allowed.tools:
        raise not_offered()
    return allowed.mode == "required", [tool.function.name for tool in allowed.tools]


def not_offered() -> ApiError:
    return invalid(_PARAM, "`tool_choice` asks for a tool that `tools` does not have.")


def _without(fields: Fields, names: frozenset[str]) -> Fields:
    return {name: raw for name, raw in fields.items() if name not in names}

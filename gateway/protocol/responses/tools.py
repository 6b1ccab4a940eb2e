"""A Responses request's tools, as chat functions."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh32_hexdigest

from gateway.protocol.chat import Json, function_tool, named_choice
from gateway.protocol.errors import invalid
from gateway.protocol.hosted_tools import hosted_kind, is_required
from gateway.protocol.reading import read, type_of, unknown_kind
from gateway.protocol.request import check_count
from gateway.protocol.tool_choice import not_offered
from gateway.protocol.tools import Hosted, Offer, Reference, Tool, ToolChange, ToolState

# A custom tool takes free text, and a model is offered it as a function of one string.
INPUT = "input"
_INPUT_SCHEMA = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
# The type of the tool that finds others, and the name that the model knows it by.
SEARCH = "tool_search"
# Mistral's tokenizer refuses a longer name, as the hosted providers do.
_MAX_NAME_CHARS = 64
_ADVICE = "Of the tools that a client runs, it serves `function`, `custom`, `namespace` and `tool_search`."


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Raw] | None = None
    strict: bool | None = None
    format: _Format | None = None
    defer_loading: bool | None = None
    output_schema: dict[str, Raw] | None = None


class _Namespace(Struct):
    name: str
    tools: list[Raw]
    description: str | None = None


class _Named(Struct):
    name: str
    namespace: str | None = None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Raw]


class _Search(Struct):
    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: dict[str, Raw] | None = None


class _Shell(Struct):
    environment: dict[str, Raw] | None = None


class _Entry(Struct):
    reference: Raw = Raw()


class ToolUpdate(Struct):
    add: list[Raw] = []
    remove: list[Raw] = []
    replace: list[Raw] | None = None


def flat_name(name: str, namespace: str | None) -> str:
    # OpenAI keeps there the tools that have no namespace, and their calls may name it or not.
    if not namespace or namespace == "functions":
        return name
    flat = f"{namespace}__{name}"
    if len(flat) <= _MAX_NAME_CHARS:
        return flat
    return f"t{xxh32_hexdigest(flat.encode())}_{flat[10 - _MAX_NAME_CHARS :]}"


def read_tools(raw_tools: Sequence[Raw], param: str) -> list[Tool | Hosted]:
    tools = [tool for index, raw in enumerate(raw_tools) for tool in _entry(raw, f"{param}[{index}]")]
    check_count("tools", len(tools))
    names: set[str] = set()
    for tool in tools:
        if isinstance(tool, Tool):
            if tool.name in names:
                raise invalid(tool.place, f"`{tool.place}` has the name of an earlier tool.")
            names.add(tool.name)
    return tools


def can_load(tools: Sequence[Tool | Hosted]) -> bool:
    """Whether deferred tools can be loaded."""
    return any(isinstance(tool, Tool) and tool.kind == "tool_search" for tool in tools)


def read_update(update: ToolUpdate, param: str) -> ToolChange:
    name, entries = ("add", update.add) if update.replace is None else ("replace", update.replace)
    check_count("tools", len(entries) + len(update.remove))
    added: list[Tool | Hosted | Reference] = []
    for index, raw in enumerate(entries):
        place = f"{param}.{name}[{index}]"
        reference = read(raw, _Entry, place).reference
        added += [_reference(reference, f"{place}.reference")] if reference else _entry(raw, place)
    removed = [_reference(raw, f"{param}.remove[{index}]") for index, raw in enumerate(update.remove)]
    return ToolChange(added, removed, update.replace is not None)


def choose(tools: ToolState, choice: Raw) -> tuple[Offer, str | Json | None]:
    """The tools that `tool_choice` leaves, and chat's form of it."""
    param = "tool_choice"
    if not choice or bytes(choice).startswith(b'"'):
        return tools.offer(), read(choice, str, param) if choice else None
    is_list = type_of(choice, param) == "allowed_tools"
    allowed = read(choice, _Allowed, param) if is_list else _Allowed("required", [choice])
    references = [_reference(raw, param) for raw in allowed.tools]
    if references and all(reference.to == "hosted" for reference in references):
        raise is_required(references[0].name)
    selected = [reference.select(tools.known) for reference in references if reference.to != "hosted"]
    names = dict.fromkeys(tool.name for some in selected for tool in some)
    offer = tools.offer(names)
    is_offered = all(selected) and names.keys() <= {tool.name for tool in offer.callable}
    if not is_offered or (allowed.mode == "required" and not names):
        raise not_offered()
    if allowed.mode == "required" and len(names) == 1:
        return offer, named_choice(*names)
    # An engine cannot be held to some of the tools that it shows, so this costs a cache miss.
    return offer.only(names), allowed.mode


def _reference(raw: Raw, place: str) -> Reference:
    if (kind := type_of(raw, place)) in (None, "function", "custom", "namespace"):
        named = read(raw, _Named, place)
        if kind == "namespace":
            return Reference(named.name, "namespace")
        return Reference(flat_name(named.name, named.namespace))
    if kind == SEARCH:
        return Reference(SEARCH)
    if hosted := hosted_kind(kind):
        return Reference(hosted, "hosted")
    raise unknown_kind(place, "tools", kind, _ADVICE)


def _entry(raw: Raw, place: str) -> list[Tool | Hosted]:
    if (kind := type_of(raw, place)) == "namespace":
        namespace = read(raw, _Namespace, place)
        # A namespace is described once, with its first tool.
        return [
            _function(member, f"{place}.tools[{n}]", namespace.name, None if n else namespace.description)
            for n, member in enumerate(namespace.tools)
        ]
    if kind == SEARCH:
        search = read(raw, _Search, place)
        if search.execution == "server":
            return [Hosted(SEARCH, place)]
        definition = function_tool(SEARCH, search.description, search.parameters, None)
        return [Tool(SEARCH, definition, place, raw, kind="tool_search")]
    if kind == "shell" and b"container" in bytes(
        (read(raw, _Shell, place).environment or {}).get("type", b"")
    ):
        return [Hosted(kind, place)]
    return [Hosted(hosted, place) if (hosted := hosted_kind(kind)) else _function(raw, place)]


def _function(raw: Raw, place: str, namespace: str | None = None, preface: str | None = None) -> Tool:
    if (kind := type_of(raw, place)) not in ("function", "custom"):
        raise unknown_kind(place, "tools", kind, _ADVICE)
    tool, grammar, output = read(raw, _Tool, place), None, None
    if tool.format and tool.format.definition:
        grammar = f"`{INPUT}` must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    if tool.output_schema:
        schema = msgspec.json.format(msgspec.json.encode(tool.output_schema), indent=0).decode()
        output = f"Its result follows this JSON schema: {schema}"
    description = "\n\n".join(filter(None, (preface, tool.description, grammar, output))) or tool.description
    name, parameters = flat_name(tool.name, namespace), _INPUT_SCHEMA if kind == "custom" else tool.parameters
    return Tool(
        name=name,
        definition=function_tool(name, description, parameters, tool.strict),
        place=place,
        written=raw,
        is_deferred=bool(tool.defer_loading),
        kind="custom" if kind == "custom" else "function",
        own_name=tool.name,
        namespace=namespace,
    )

"""A Responses request's tools, as chat functions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh32_hexdigest

from gateway.protocol.chat import Json, function_tool, named_choice
from gateway.protocol.errors import invalid
from gateway.protocol.reading import read, type_of, unknown_kind
from gateway.protocol.tools import Tool

# A custom tool takes free text, and a model is offered it as a function of one string.
INPUT = "input"
_INPUT_SCHEMA = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
# Mistral's tokenizer refuses a longer name, as the hosted providers do.
_MAX_NAME_CHARS = 64
_ADVICE = "Only tools that the client defines and runs can be offered: `function`, `custom` and `namespace`."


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
    tools: list[_Named]


class Offered(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    if not namespace:
        return name
    flat = f"{namespace}__{name}"
    if len(flat) <= _MAX_NAME_CHARS:
        return flat
    return f"t{xxh32_hexdigest(flat.encode())}_{flat[10 - _MAX_NAME_CHARS :]}"


class Tools:
    def __init__(self, raw_tools: Sequence[Raw], ignored: set[str]) -> None:
        self._ignored = ignored
        # Both by the name that the model sees.
        self._functions: dict[str, Tool] = {}
        # Those that the model is shown, once `chat_fields` has applied the choice.
        self.shown: list[Tool] = []
        self._offered: dict[str, Offered] = {}
        for index, raw in enumerate(raw_tools):
            param = f"tools[{index}]"
            if type_of(raw, param) != "namespace":
                self._add(raw, param)
                continue
            namespace = read(raw, _Namespace, param)
            for inner, member in enumerate(namespace.tools):
                self._add(member, f"{param}.tools[{inner}]", namespace.name, namespace.description)

    def behind(self, name: str) -> Offered:
        return self._offered.get(name) or Offered(name)

    def chat_fields(self, choice: Raw | None, parallel: bool | None) -> Json:
        functions, chosen = self._choose(choice) if choice else (list(self._functions.values()), None)
        if not functions and chosen == "required":
            raise invalid("tool_choice", "`tool_choice` asks for a tool that `tools` does not have.")
        self.shown, tools = functions, [tool.definition for tool in functions]
        return {"tools": tools, "tool_choice": chosen, "parallel_tool_calls": parallel} if tools else {}

    def _choose(self, choice: Raw) -> tuple[list[Tool], str | Json]:
        functions, param = list(self._functions.values()), "tool_choice"
        if bytes(choice).startswith(b'"'):
            if (mode := read(choice, str, param)) not in ("auto", "required", "none"):
                raise invalid(param, "`tool_choice` must be auto, required, none or an object.")
            return functions, mode
        kind = type_of(choice, param)
        if kind in ("function", "custom"):
            return functions, named_choice(self._known(read(choice, _Named, param)))
        if kind != "allowed_tools":
            raise unknown_kind(param, "tools", kind, _ADVICE)
        allowed = read(choice, _Allowed, param)
        names = set(map(self._known, allowed.tools))
        if allowed.mode == "required" and len(names) == 1:
            return functions, named_choice(*names)
        # An engine cannot be held to some of the tools that it shows, so this costs a cache miss.
        return [tool for name, tool in self._functions.items() if name in names], allowed.mode

    def _known(self, named: _Named) -> str:
        if (name := flat_name(named.name, named.namespace)) not in self._functions:
            raise invalid("tool_choice", "`tool_choice` asks for a tool that `tools` does not have.")
        return name

    def _add(self, raw: Raw, param: str, namespace: str | None = None, preface: str | None = None) -> None:
        if (kind := type_of(raw, param)) not in ("function", "custom"):
            raise unknown_kind(param, "tools", kind, _ADVICE)
        tool = read(raw, _Tool, param)
        if (name := flat_name(tool.name, namespace)) in self._offered:
            raise invalid(param, f"`{param}` has the name of an earlier tool.")
        grammar = None
        if tool.format and tool.format.definition:
            grammar = f"`{INPUT}` must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
        output = None
        if tool.output_schema:
            schema = msgspec.json.format(msgspec.json.encode(tool.output_schema), indent=0).decode()
            output = f"Its result follows this JSON schema: {schema}"
        if tool.defer_loading:
            self._ignored.add("tools.defer_loading")
        # A namespace is described once, with its first tool.
        is_first = not self._offered or next(reversed(self._offered.values())).namespace != namespace
        texts = (preface if is_first else None, tool.description, grammar, output)
        description = "\n\n".join(filter(None, texts)) or tool.description
        parameters = _INPUT_SCHEMA if kind == "custom" else tool.parameters
        self._functions[name] = Tool(function_tool(name, description, parameters, tool.strict), param, raw)
        self._offered[name] = Offered(tool.name, namespace, kind == "custom")

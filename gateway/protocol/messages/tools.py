"""A Messages request's tools, and the blocks that change them."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.chat import function_tool
from gateway.protocol.hosted_tools import hosted_kind
from gateway.protocol.reading import read, type_of, unknown_kind
from gateway.protocol.tools import Hosted, Reference, Tool, ToolChange


class _Tool(Struct):
    name: str
    input_schema: dict[str, Raw]
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Raw] | None = None
    defer_loading: bool | None = None


class _HostedTool(Struct):
    name: str | None = None


class _Change(Struct):
    tool: Raw


class _Reference(Struct):
    name: str


class _Definition(Struct):
    definition: Raw


def read_tools(raw_tools: Sequence[Raw]) -> list[Tool | Hosted]:
    return [_tool(raw, f"tools[{index}]") for index, raw in enumerate(raw_tools)]


def can_load(tools: Sequence[Tool | Hosted]) -> bool:
    """Whether deferred tools can be loaded. Any of the client's tools may be its search."""
    if any(isinstance(tool, Hosted) and tool.kind == "tool_search" for tool in tools):
        return False
    return any(isinstance(tool, Tool) and not tool.is_deferred for tool in tools)


def read_change(is_addition: bool, block: Raw, place: str) -> ToolChange:
    """Of a `tool_addition` or a `tool_removal`."""
    raw, place = read(block, _Change, place).tool, f"{place}.tool"
    if (kind := type_of(raw, place)) == "tool_definition" and is_addition:
        return ToolChange([_tool(read(raw, _Definition, place).definition, f"{place}.definition")])
    if kind == "tool_reference":
        reference = Reference(read(raw, _Reference, place).name)
    elif kind in ("mcp_tool_reference", "mcp_toolset_reference"):
        reference = Reference("mcp", "hosted")
    else:
        raise unknown_kind(place, "tool changes", kind)
    return ToolChange([reference]) if is_addition else ToolChange(removed=[reference])


def _tool(raw: Raw, place: str) -> Tool | Hosted:
    if (kind := type_of(raw, place)) not in (None, "custom"):
        if hosted := hosted_kind(kind):
            return Hosted(hosted, place, read(raw, _HostedTool, place).name)
        raise unknown_kind(place, "tools", kind, "Only a tool with an `input_schema` can be offered.")
    tool = read(raw, _Tool, place)
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.format(msgspec.json.encode(tool.input_examples), indent=0).decode()
        description = f"{description or ''}\n\nExamples of input: {examples}".lstrip()
    definition = function_tool(tool.name, description, tool.input_schema, tool.strict)
    return Tool(tool.name, definition, place, raw, bool(tool.defer_loading))

"""The tools of a Messages or Responses request, which its history can add to and take from.

Templates write `tools` at the prompt's front, so a change to it costs the whole cache. A later tool is
therefore defined where the history adds it, if the engine can parse calls of a tool that the front lacks.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from gateway.protocol.hosted_tools import stands_alone, tools_notice


class Tool(NamedTuple):
    # The name that the model sees, and the tool as chat has it.
    name: str
    definition: dict[str, Any]
    # Where the client defined it, and how.
    place: str
    written: Raw
    is_deferred: bool = False
    # What the client knows its calls by.
    kind: Literal["function", "custom", "tool_search"] = "function"
    own_name: str = ""
    namespace: str | None = None


class Hosted(NamedTuple):
    kind: str
    place: str
    # In `tool_choice`.
    name: str | None = None


class Reference(NamedTuple):
    """To a tool by the name that the model sees, or to all of a namespace or of a hosted kind."""

    name: str
    to: Literal["tool", "namespace", "hosted"] = "tool"

    def select(self, tools: Mapping[str, Tool]) -> list[Tool]:
        if self.to == "namespace":
            return [tool for tool in tools.values() if tool.namespace == self.name]
        return [tools[self.name]] if self.to == "tool" and self.name in tools else []


class ToolChange(NamedTuple):
    added: Sequence[Tool | Hosted | Reference] = ()
    removed: Sequence[Reference] = ()
    # Whether all others go.
    replaces: bool = False
    # Whether only system messages come before it, so that it is part of the front.
    is_leading: bool = False

    def told(self, deferred: Mapping[str, Tool], defines: bool) -> str:
        """What the model reads in its place. `defines` is false if the front will have the definitions."""
        lines = ["The earlier tools are no longer available."] if self.replaces else []
        lines += [f"The {_noun(each)} `{each.name}` is no longer available." for each in self.removed]
        for each in self.added:
            if isinstance(each, Hosted):
                lines.append(tools_notice([each.kind]))
            elif tools := [each] if isinstance(each, Tool) else each.select(deferred):
                lines += [_available(tool, defines) for tool in tools]
            elif isinstance(each, Reference) and each.to != "hosted":
                lines.append(f"The {_noun(each)} `{each.name}` is available.")
        return "\n".join(lines)


class Offer(NamedTuple):
    # Those that the template writes, and those that the model may call now.
    front: list[Tool]
    callable: list[Tool]
    # Those that the front says are not available, and all that are left out.
    front_hosted: list[Hosted]
    hosted: list[Hosted]

    def only(self, names: Collection[str]) -> "Offer":
        tools = [tool for tool in self.callable if tool.name in names]
        return self._replace(front=tools, callable=tools)


def deferred_among(tools: Sequence[Tool | Hosted], can_load: bool, ignored: set[str]) -> dict[str, Tool]:
    """Those that the model is not shown until the history loads them. None if nothing could load them."""
    deferred = {tool.name: tool for tool in tools if isinstance(tool, Tool) and tool.is_deferred}
    if deferred and not can_load:
        ignored.add("tools.defer_loading")
    return deferred if can_load else {}


class ToolState:
    """The tools at one point of a history."""

    def __init__(self, tools: Sequence[Tool | Hosted], deferred: Mapping[str, Tool]) -> None:
        self.known = {tool.name: tool for tool in tools if isinstance(tool, Tool)}
        self._active = {name: tool for name, tool in self.known.items() if name not in deferred}
        self._hosted = [tool for tool in tools if isinstance(tool, Hosted)]
        self._front_hosted = list(self._hosted)
        # None for as long as it follows the changes.
        self._front: dict[str, Tool] | None = None

    def apply(self, change: ToolChange, keeps_front: bool) -> None:
        # A front without tools would not tell the model how a call is written.
        if self._front is None and keeps_front and self._active and not change.is_leading:
            self._front = dict(self._active)
        if change.replaces:
            self._active, self._hosted = {}, []
        for reference in change.removed:
            for tool in reference.select(self.known):
                self._active.pop(tool.name, None)
            self._hosted = [each for each in self._hosted if (each.kind, "hosted") != reference]
        self._hosted += [each for each in change.added if isinstance(each, Hosted)]
        for tool in self._tools(change.added):
            self.known[tool.name] = self._active[tool.name] = tool
        if change.is_leading:
            self._front_hosted = list(self._hosted)

    def offer(self, chosen: Collection[str] = ()) -> Offer:
        """A tool that is `chosen` must be shown, even if it was never loaded."""
        unloaded = {name: self.known[name] for name in chosen if self._is_unloaded(name)}
        tools = list((self._active | unloaded).values())
        if self._hosted and not tools:
            raise stands_alone(self._hosted[0].kind, self._hosted[0].place)
        front = list((self._front | unloaded).values()) if self._front and tools else tools
        return Offer(front, tools, self._front_hosted, self._hosted)

    def _is_unloaded(self, name: str) -> bool:
        return name in self.known and self.known[name].is_deferred and name not in self._active

    def _tools(self, added: Iterable[Tool | Hosted | Reference]) -> Iterator[Tool]:
        for each in added:
            if isinstance(each, Tool):
                yield each
            elif isinstance(each, Reference):
                yield from each.select(self.known)


def _noun(reference: Reference) -> str:
    return "namespace" if reference.to == "namespace" else "tool"


def _available(tool: Tool, defines: bool) -> str:
    if not defines:
        return f"The tool `{tool.name}` is available."
    definition = msgspec.json.format(msgspec.json.encode(tool.definition), indent=0).decode()
    return f"The tool `{tool.name}` is available. Call it as you call the others: {definition}"

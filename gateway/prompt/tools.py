"""A request's tools, as a set and an order."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_digest, xxh3_128_digest

from gateway.conversation.order import in_order, order_of
from gateway.protocol.jsontext import canonical, decode_verbatim


class ToolSet(Struct, frozen=True):
    # The same for the same tools, in whatever order they and their keys come.
    digest: bytes
    order: bytes
    # Of each tool: exactly as it stands, and whatever the order within it.
    marks: tuple[bytes, ...]
    meanings: tuple[bytes, ...]
    tokens: int = 0
    chars: int = 0


class _Members(dict[str, Any]):
    """A list whose order means nothing, as an object, so that its order is kept as key order is."""


def read_tools(raw: Raw) -> tuple[ToolSet, str]:
    """Also their JSON in one fixed order, to be counted: a count that varied would move the cuts."""
    tools = decode_verbatim(raw)
    members = _members([_with_sets(tool) for tool in tools])
    spelled = canonical(_with_lists(members, sort=True))
    marks = tuple(xxh3_64_digest(msgspec.json.encode(tool)) for tool in tools)
    meanings = tuple(xxh3_64_digest(member.encode()) for member in members)
    return ToolSet(xxh3_128_digest(spelled.encode()), order_of(members), marks, meanings), spelled


def tools_in_order(raw: Raw, order: bytes) -> Raw:
    """`order` must come from a set with the same digest."""
    members = _members([_with_sets(tool) for tool in decode_verbatim(raw)])
    return Raw(msgspec.json.encode(_with_lists(in_order(members, order))))


def _members(items: list[Any]) -> _Members:
    members, repeats = _Members(), Counter[str]()
    for item in items:
        spelled = msgspec.json.encode(_with_lists(item, sort=True), order="sorted").decode()
        repeats[spelled] += 1
        members[f"{spelled} {repeats[spelled]}"] = item
    return members


def _with_sets(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_sets(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _with_sets(child) for key, child in value.items()}
    # Schema builders write `required` from the same unordered map as `properties`.
    if isinstance(value.get("required"), list) and isinstance(value.get("properties"), dict):
        fields["required"] = _members(fields["required"])
    return fields


def _with_lists(value: Any, sort: bool = False) -> Any:
    if isinstance(value, _Members):
        return [_with_lists(value[key], sort) for key in (sorted(value) if sort else value)]
    if isinstance(value, dict):
        return {key: _with_lists(child, sort) for key, child in value.items()}
    return [_with_lists(item, sort) for item in value] if isinstance(value, list) else value

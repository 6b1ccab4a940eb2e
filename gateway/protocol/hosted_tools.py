"""Tools that a provider runs itself, such as web search. No one here would, so they are left out."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

import msgspec
from msgspec import Raw

from gateway.protocol.errors import ApiError
from gateway.protocol.jsontext import NULL
from gateway.protocol.message import parse_message, role_of, system_message, with_content
from gateway.protocol.reading import read_optional, type_of, unsupported
from gateway.protocol.removal import LeftOut
from gateway.protocol.request import SplitBody, check_count

# The types of OpenAI's and Anthropic's, with a version or without.
_HOSTED = re.compile(
    r"(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|video_read|clock"
    r"|advisor|programmatic_tool_calling|mcp|tool_search(?=_tool_))(?:_\w{1,40})?",
    re.ASCII,
)
# How chat asks for a web search.
SEARCH_FIELD = "web_search_options"


def hosted_kind(tool_type: str | None) -> str | None:
    """What to call it, such as `web_search`. None if it is no hosted tool."""
    match = _HOSTED.fullmatch(tool_type or "")
    return match[1] if match else None


def stands_alone(kind: str, place: str) -> ApiError:
    return _refusal(kind, place, "It is left out only beside tools that the client runs.")


def is_required(kind: str) -> ApiError:
    return _refusal(kind, "tool_choice", "It cannot be required.")


def tools_notice(kinds: Collection[str]) -> str:
    names = ", ".join(f"`{kind}`" for kind in sorted(set(kinds)))
    return (
        f"[These built-in tools are not available here: {names}. Do not call them or make up their results.]"
    )


def with_tools_notice(messages: Sequence[Raw], kinds: Collection[str]) -> tuple[list[Raw], bool]:
    """It ends the leading system messages. Also gives whether there was none, so that one was added."""
    text = tools_notice(kinds)
    leading = len(list(takewhile(lambda raw: role_of(raw) == "system", messages)))
    if not leading:
        return [system_message(text), *messages], True
    try:
        content = parse_message(last := messages[leading - 1]).content or ""
    except msgspec.DecodeError:
        # The request will be refused for that message.
        return list(messages), False
    noted = f"{content}\n\n{text}" if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*messages[: leading - 1], with_content(last, noted), *messages[leading:]], False


def without_hosted_tools(fields: dict[str, Raw], searches: bool) -> tuple[SplitBody, LeftOut]:
    """Of a chat request. `searches` is whether its model's server may know `web_search_options`."""
    tools = read_optional(fields.get("tools"), list[Raw], "tools") or []
    check_count("tools", len(tools))
    kinds = [hosted_kind(type_of(raw, f"tools[{index}]")) for index, raw in enumerate(tools)]
    hosted = {f"tools[{index}]": kind for index, kind in enumerate(kinds) if kind}
    if not searches and fields.get(SEARCH_FIELD, NULL) != NULL:
        hosted[SEARCH_FIELD] = "web_search"
        fields = {name: raw for name, raw in fields.items() if name != SEARCH_FIELD}
    if not hosted or not (messages := read_optional(fields.get("messages"), list[Raw], "messages")):
        return SplitBody(fields), LeftOut()
    choice = fields.get("tool_choice", NULL)
    if bytes(choice).startswith(b"{") and (chosen := hosted_kind(type_of(choice, "tool_choice"))):
        raise is_required(chosen)
    if not (positions := tuple(index for index, kind in enumerate(kinds) if not kind)):
        place, kind = next(iter(hosted.items()))
        raise stands_alone(kind, place)
    messages, has_added_message = with_tools_notice(messages, hosted.values())
    changes = {"messages": messages, "tools": [tools[index] for index in positions]}
    fields = fields | {name: Raw(msgspec.json.encode(value)) for name, value in changes.items()}
    return SplitBody(fields, messages), LeftOut(0, tuple(hosted.values()), has_added_message, positions)


def _refusal(kind: str, place: str, rule: str) -> ApiError:
    return unsupported(place, f"the hosted tool `{kind}`", f"{rule} The model would make up its result.")

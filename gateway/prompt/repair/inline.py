"""Keep later system and developer messages where they stand, whatever the template would do with them."""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from gateway.prompt.template import TemplateCapabilities
from gateway.protocol.jsontext import decode_fields
from gateway.protocol.message import BLANK_USER, Content, as_parts, parse_message, with_content

LABEL = "system_message"
LOOKALIKE = re.compile(rf"<(?=/?{LABEL})")
_find_label = re.compile(LABEL.encode()).search


def place_instructions(
    messages: Sequence[Raw], roles: Sequence[str], template: TemplateCapabilities
) -> tuple[Sequence[Raw], int]:
    """The messages in a form that the template renders in order, and how many instructions were rewritten.

    What becomes of a message depends on nothing after the next assistant message, so a longer request
    changes nothing that the model has answered.
    """
    if (template.system_in_place and template.developer_in_place) or "system" not in roles[1:]:
        return messages, 0
    leading = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    head, merged = list(messages[:leading]), 0
    if leading > 1 and not template.system_in_place:
        head, merged = [with_content(head[0], joined([_content(raw) for raw in head]))], leading - 1
    history, roles = messages[leading:], roles[leading:]
    if "system" not in roles:
        placed, count = history, 0
    elif template.developer_in_place:
        placed, count = _renamed(history, roles, "developer")
    # With a developer message anywhere, vLLM would merge the system messages at the front too.
    elif template.system_in_place and all(parse_message(raw).role == "system" for raw in head):
        placed, count = _renamed(history, roles, "system")
    else:
        placed, count = _folded(history, roles), roles.count("system")
    return ([*head, *placed], merged + count) if merged or count else (messages, 0)


def _renamed(history: Sequence[Raw], roles: Sequence[str], name: str) -> tuple[Sequence[Raw], int]:
    renamed, count = list(history), 0
    for index, role in enumerate(roles):
        if role == "system" and parse_message(history[index]).role != name:
            renamed[index] = Raw(msgspec.json.encode({**decode_fields(history[index]), "role": name}))
            count += 1
    return renamed, count


def _folded(history: Sequence[Raw], roles: Sequence[str]) -> list[Raw]:
    """Instructions become labelled blocks within the user or tool message beside them."""
    start = roles.index("system") - 1
    placed = list(history[:start])
    for group in _groups(roles, start):
        spoken = [index for index in group if roles[index] != "system"]
        target = history[spoken[0]] if spoken else BLANK_USER
        if spoken == group and (roles[group[0]] == "assistant" or not _find_label(target)):
            placed.append(target)
            continue
        contents = [
            (_block if roles[index] == "system" else _escaped)(_content(history[index])) for index in group
        ]
        placed.append(with_content(target, joined(contents)))
    return placed


def _groups(roles: Sequence[str], start: int) -> list[list[int]]:
    """The messages that become one. An instruction joins the message before it, or else the one after."""
    groups, speaker = [[start]], roles[start]
    for index in range(start + 1, len(roles)):
        role = roles[index]
        if role == "system":
            joins = speaker != "assistant"
        else:
            # Between two user messages it joins both, since many templates refuse two in a row.
            wanted = role != "assistant" if speaker == "system" else role == speaker == "user"
            joins = wanted and roles[index - 1] == "system"
        if not joins:
            groups.append([])
        groups[-1].append(index)
        if role != "system" or not joins:
            speaker = role
    return groups


def _block(content: Content) -> Content:
    return joined([f"<{LABEL}>", content, f"</{LABEL}>"], "\n")


def _escaped(content: Content) -> Content:
    """Once the model has seen a real block, a tool's result or a user's text must not pass for one."""
    if isinstance(content, str):
        return LOOKALIKE.sub("&lt;", content)
    return [
        part | {"text": _escaped(part["text"])} if isinstance(part.get("text"), str) else part
        for part in content
    ]


def _content(message: Raw) -> Content:
    # Text in parts becomes a string, since clients flip between the two.
    wire = parse_message(message)
    return wire.parts if wire.media else wire.text


def joined(contents: Sequence[Content], gap: str = "\n\n") -> Content:
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return gap.join(filter(None, texts))
    return [part for content in contents if content for part in as_parts(content)]

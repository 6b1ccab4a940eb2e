"""The names that a recorded tool call took from an earlier result, and whether a prompt still holds them.

These definitions judge the gateway, so they share nothing with its own idea of what is worth keeping.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bench.workloads.model import Message, Tool, text_of

_LONG_WORD = re.compile(r"\w{6,}")
_NOT_PROSE = re.compile(r"[_\d]|[a-z][A-Z]")
_SLASHED = re.compile(r"(?<![\w.-])[\w.-]+(?:/[\w.-]+)+")
_EXTENSION = re.compile(r"\w\.[A-Za-z]\w{0,7}$")
# The most parts of a path that are compared, from its end.
_PATH_PARTS = 16


def _identifiers(text: str) -> set[str]:
    return set(filter(_NOT_PROSE.search, set(_LONG_WORD.findall(text))))


def _paths(text: str) -> set[str]:
    found = (each.rstrip(".").split("/")[-_PATH_PARTS:] for each in set(_SLASHED.findall(text)))
    named = ([part for part in parts if part.strip(".")] for parts in found if _EXTENSION.search(parts[-1]))
    return {"/".join(parts) for parts in named if len(parts) > 1}


def _path_endings(text: str) -> set[str]:
    """A text with `/repo/src/app.py` also gives the model `src/app.py`."""
    paths = (path.split("/") for path in _paths(text))
    return {"/".join(parts[start:]) for parts in paths for start in range(len(parts) - 1)}


class Definition(NamedTuple):
    used_in: Callable[[str], set[str]]
    held_by: Callable[[str], set[str]]


DEFINITIONS = {
    "identifiers": Definition(_identifiers, _identifiers),
    "paths": Definition(_paths, _path_endings),
}


def names_taken(
    messages: Sequence[Message], tools: Sequence[Tool], definition: Definition
) -> dict[int, set[str]]:
    """By the position of each assistant message, the names in its calls that only results had held."""
    in_results, elsewhere, taken = set[str](), definition.held_by("\n".join(_values(tools))), {}
    for position, message in enumerate(messages):
        arguments = _arguments(message)
        if names := (definition.used_in(arguments) & in_results) - elsewhere:
            taken[position] = names
        holder = in_results if message["role"] == "tool" else elsewhere
        holder |= definition.held_by(f"{text_of(message)}\n{arguments}")
    return taken


def names_lost(names: set[str], prompt: Sequence[Message], definition: Definition) -> set[str]:
    texts = [f"{text_of(message)}\n{_arguments(message)}" for message in prompt]
    # The plain search spares the patterns nearly all of a long prompt.
    return {
        name for name in names if not any(name in definition.held_by(text) for text in texts if name in text)
    }


def _arguments(message: Message) -> str:
    """Decoded, since in JSON a name after a line break would seem to start with an `n`."""
    texts = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        try:
            texts += list(_values(json.loads(arguments) if isinstance(arguments, str) else arguments))
        except (ValueError, RecursionError):
            texts.append(str(arguments))
    return "\n".join(texts)


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values(each)
    else:
        yield str(value)

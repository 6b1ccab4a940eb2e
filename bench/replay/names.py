"""The names that a recorded tool call took from an earlier result, and whether a prompt still holds them.

These definitions judge the gateway, so they share nothing with its own idea of what is worth keeping.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bench.workloads.model import Call, Message, text_of

_LONG_WORD = re.compile(r"\w{6,}")
_NOT_PROSE = re.compile(r"[_\d]|[a-z][A-Z]")
_SLASHED = re.compile(r"(?<![\w.-])[\w.-]+(?:/[\w.-]+)+")
_EXTENSION = re.compile(r"\w\.[A-Za-z]\w{0,7}$")
# The most parts of a path that are compared, from its end.
_PATH_PARTS = 16
_VALUE_CHARS = range(3, 65)


def _identifiers(texts: Sequence[str]) -> set[str]:
    return {word for text in texts for word in _LONG_WORD.findall(text) if _NOT_PROSE.search(word)}


def _paths(texts: Sequence[str]) -> set[str]:
    found = (each.rstrip(".").split("/")[-_PATH_PARTS:] for text in texts for each in _SLASHED.findall(text))
    named = ([part for part in parts if part.strip(".")] for parts in found if _EXTENSION.search(parts[-1]))
    return {"/".join(parts) for parts in named if len(parts) > 1}


def _plain_words(texts: Sequence[str]) -> set[str]:
    return {word for text in texts for word in _LONG_WORD.findall(text) if not _NOT_PROSE.search(word)}


def _short_values(texts: Sequence[str]) -> set[str]:
    return {text for text in map(str.strip, texts) if len(text) in _VALUE_CHARS and "\n" not in text}


def _has_words(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _has_path(text: str, name: str) -> bool:
    """A text with `/repo/src/app.py` also gives the model `src/app.py`."""
    return any(f"/{path}".endswith(f"/{name}") for path in _paths([text]))


class Definition(NamedTuple):
    # From the values of a message's arguments.
    used_in: Callable[[Sequence[str]], set[str]]
    has: Callable[[str, str], bool]

    def is_held(self, name: str, texts: Sequence[str]) -> bool:
        # The plain search spares the patterns nearly all of a long prompt.
        return any(self.has(text, name) for text in texts if name in text)


DEFINITIONS = {
    "identifiers": Definition(_identifiers, _has_words),
    "paths": Definition(_paths, _has_path),
    "values": Definition(_short_values, _has_words),
    "words": Definition(_plain_words, _has_words),
}


def names_taken(call: Call, definition: Definition) -> set[str]:
    """The names in the recorded reply's calls that only results had held until then."""
    if not (names := definition.used_in(_arguments(call.reply or {}))):
        return names
    results, others = list[str](), list(_values(call.tools))
    for message in call.messages:
        (results if message["role"] == "tool" else others).extend([text_of(message), *_arguments(message)])
    return {
        name for name in names if not definition.is_held(name, others) and definition.is_held(name, results)
    }


def names_lost(names: set[str], prompt: Sequence[Message], definition: Definition) -> set[str]:
    texts = [text for message in prompt for text in (text_of(message), *_arguments(message))] if names else []
    return {name for name in names if not definition.is_held(name, texts)}


def _arguments(message: Message) -> list[str]:
    """Decoded, since in JSON a name after a line break would seem to start with an `n`."""
    texts = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        try:
            texts += list(_values(json.loads(arguments) if isinstance(arguments, str) else arguments))
        except (ValueError, RecursionError):
            texts.append(str(arguments))
    return texts


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)

"""A run of messages as one text, and those messages again with stretches of that text replaced."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Raw

from gateway.prompt.effort import spend
from gateway.protocol.message import TEXT_FIELDS, Content, parse_message, with_content


class Replacement(NamedTuple):
    start: int
    end: int
    text: str


class _TextPart(NamedTuple):
    message: int
    part: int
    start: int
    text: str


class Joined:
    def __init__(self, messages: Sequence[Raw]) -> None:
        self._messages = messages
        self.parts: list[_TextPart] = []
        start = 0
        for message, raw in enumerate(messages):
            for index, part in enumerate(parse_message(raw).parts):
                if name := TEXT_FIELDS.get(part["type"]):
                    self.parts.append(_TextPart(message, index, start, part[name]))
                    start += len(part[name]) + 1
        self.text = "\n".join(part.text for part in self.parts)

    def replaced(self, replacements: Iterable[Replacement]) -> list[Raw]:
        """They must not overlap. A part or a message that they leave blank is left out."""
        waiting, done = deque(sorted(replacements)), 0
        texts: dict[int, dict[int, str]] = {}
        for part in self.parts:
            pieces, done, part_end = list[str](), max(done, part.start), part.start + len(part.text)
            while waiting and waiting[0].start <= part_end:
                start, end, text = waiting.popleft()
                pieces += self.text[done:start], text
                done = end
            if (text := "".join([*pieces, self.text[done:part_end]])) != part.text:
                texts.setdefault(part.message, {})[part.part] = text
        return list(self._rewritten(texts))

    def _rewritten(self, texts: dict[int, dict[int, str]]) -> Iterator[Raw]:
        for index, raw in enumerate(self._messages):
            if index not in texts:
                yield raw
            elif content := _content_with(raw, texts[index]):
                yield with_content(raw, content)


def shared_chars(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect_left(ends, True, key=lambda end: not one.startswith(other[:end]))


def shared_end_chars(one: str, other: str) -> int:
    return shared_chars(one[::-1], other[::-1])


def joined_with_effort(messages: Sequence[Raw]) -> Joined:
    # Splicing is several times quicker than tokenizing.
    spend(sum(map(len, messages)) // 8)
    return Joined(messages)


def _content_with(raw: Raw, texts: dict[int, str]) -> Content:
    wire = parse_message(raw)
    if isinstance(wire.content, str):
        return texts[0] if texts[0].strip() else ""
    return [
        {**part, TEXT_FIELDS[part["type"]]: texts[index]} if index in texts else part
        for index, part in enumerate(wire.parts)
        if index not in texts or texts[index].strip()
    ]

"""Leave a fixed pointer in place of each value that moves, and quote the value with the client's label."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gateway.prompt.note import TAG
from gateway.prompt.repair.scan import Declared, Scan
from gateway.prompt.repair.splice import Joined, Replacement
from gateway.prompt.repair.values import HIDDEN, Value, ValueKind, hidden

_BEFORE_CHARS, _AFTER_CHARS, _HEADING_CHARS = 80, 48, 40
# Between sentences, cells, JSON fields and elements. A full stop before a small letter ends an abbreviation.
_BREAK = r"""[\n\0。]|(?<=[.!?;])\s(?![a-z])|\s\|\s|(?<=,)\s?(?=["'])|(?=\})"""
_OPENING = re.compile(rf"""{_BREAK}|(?<!:)(?<!: )\{{(?=")|</[\w:-]+>|/>""")
_CLOSING = re.compile(rf"{_BREAK}|(?<=>)(?=<[^/])")
_LAST_WORDS = re.compile(r"(?:\S{1,24}\s){0,3}\S{0,12}$")
HEADING = re.compile(r"(?m)^(?:#.*|.*[:：>\]*])\s*\Z")
_LETTER = re.compile(r"[^\W\d_]")
# Where a client adds its own text to a user's.
_MAX_ATTACHMENT_CHARS = 256
_BRACKETED = r"<(?P<tag>[\w-]+)[^<>]*>.*?</(?P=tag)>|\[[^\[\]]*\]|\([^()]*\)"
_LINE, _RULE = r"[^\n]{1,96}", r"(?:[-=*_]{3,}|--) ?"
_TRAILING = [
    re.compile(rf"(?s)\s*(?:{form})\s*\Z") for form in (_BRACKETED, rf"\n(?:#+ |{_RULE}\n).*", rf"\n{_LINE}")
]
_LEADING = [re.compile(rf"(?s)\s*(?:{form})\s*") for form in (_BRACKETED, rf".*?\n{_RULE}\n", rf"{_LINE}\n")]


class Moved(NamedTuple):
    replacements: Sequence[Replacement] = ()
    lines: Sequence[str] = ()


class Pointers:
    """For one prompt, so that no two of its pointers have one name."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def name(self, word: str) -> str:
        # It says nothing of what the value means: only the client's own words do.
        self._counts[word] += 1
        return f"{word} {self._counts[word]}"

    def to_note(self, text: str, scan: Scan, values: Sequence[Value]) -> Moved:
        """These values, and all that is declared."""
        replacements, lines = [], {}
        for each in scan.declared:
            if each.inner:
                name = self.name("value")
                replacements.append(Replacement(each.start, each.end, in_note(name)))
                lines[each.start] = f"{name}: {text[slice(*each.inner)]}"
        names = [self.name("time" if value.reading.kind is ValueKind.TIME else "value") for value in values]
        replacements += (Replacement(v.start, v.end, in_note(n)) for v, n in zip(values, names, strict=True))
        lines |= _quoted(text, scan.declared, values, names)
        return Moved(replacements, [lines[start] for start in sorted(lines)])

    def to_end(self, text: str, scan: Scan, values: Sequence[Value]) -> Moved:
        names = [self.name("item") for _ in values]
        lines = [line for _, line in _quoted(text, scan.declared, values, names)]
        if not any(line.startswith(tuple(names)) for line in lines):
            names = ["see"] * len(names)
        return Moved(
            [Replacement(v.start, v.end, f"[{n} below]") for v, n in zip(values, names, strict=True)], lines
        )


def detached(question: Joined, values: Sequence[Value]) -> Moved | None:
    """The whole attachment that holds the values. A client that takes it off later then changes nothing."""
    text, last = question.text, question.parts[-1]
    for start, end in attachments(text):
        # No message may be left blank, and the other messages keep their roles.
        is_within_one = last.message == 0 or (start > last.start and end == len(text))
        holds_all = start <= values[0].start and values[-1].end <= end
        if is_within_one and holds_all and (text[:start] + text[end:]).strip():
            return Moved([Replacement(start, end, "")], [text[start:end].strip()])
    return None


def in_note(name: str) -> str:
    return f"[{name} in {TAG}]"


def with_anchors(scan: Scan, anchors: Collection[int]) -> list[Value]:
    return [value for value in scan.values if value.anchor in anchors] if anchors else []


def attachments(text: str) -> Iterator[tuple[int, int]]:
    """A short element, bracket, section or line at either end of a longer text, with its spaces."""
    for trailing, leading in zip(_TRAILING, _LEADING, strict=True):
        last = trailing.search(text, max(0, len(text) - _MAX_ATTACHMENT_CHARS))
        first = leading.match(text, 0, _MAX_ATTACHMENT_CHARS)
        yield from (match.span() for match in (last, first) if match and len(match[0]) < len(text))


def _quoted(
    text: str, declared: Sequence[Declared], values: Sequence[Value], names: Sequence[str]
) -> Iterator[tuple[int, str]]:
    """By where it starts, each sentence that holds any of the values. A lone, labelled one has no name."""
    text = hidden(text, [each[:2] for each in declared])
    groups: list[list[int]] = []
    spans: list[tuple[int, int, bool]] = []
    for index, value in enumerate(values):
        start, end, is_cut = _sentence(text, value)
        if spans and start < spans[-1][1]:
            spans[-1] = min(start, spans[-1][0]), max(end, spans[-1][1]), spans[-1][2]
            groups[-1].append(index)
        else:
            spans.append((start, end, is_cut))
            groups.append([index])
    for (start, end, is_cut), group in zip(spans, groups, strict=True):
        line = "… " * is_cut + text[start:end].strip().removesuffix(",")
        is_clear = len(spans) == 1 and _LETTER.search(text, start, values[group[0]].start)
        yield start, line if is_clear else f"{', '.join(names[n] for n in group)}: {line}"


def _sentence(text: str, value: Value) -> tuple[int, int, bool]:
    """Of a long one only the nearest words, since a part of a rule can say the opposite of the whole."""
    floor, ceiling = max(0, value.start - _BEFORE_CHARS), value.end + _AFTER_CHARS
    starts = [
        opening.end()
        for opening in _OPENING.finditer(text, floor, value.start)
        # Within a line, the label may stand before a break, as in "no. 5" or a table's row.
        if opening[0] in ("\n", HIDDEN) or _LETTER.search(text, opening.end(), value.start)
    ]
    start, is_cut = max(starts, default=floor), not starts and floor > 0
    if is_cut and (words := _LAST_WORDS.search(text, floor, value.start)):
        start = words.start()
    elif not text[start : value.start].strip():
        heading = HEADING.search(text, max(0, start - _HEADING_CHARS), start)
        start = heading.start() if heading and HIDDEN not in heading[0] else start
    closing = _CLOSING.search(text, value.end, ceiling)
    return start, closing.start() if closing else len(text) if len(text) <= ceiling else value.end, is_cut

"""Lines of the head that keep changing. Shuffled ones get their first order back, and others move."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace
from xxhash import xxh32_intdigest

from gateway.conversation.outline import latest_reply
from gateway.prompt.repair.lessons import PROOF, LessonsByAnchor, Vote, adopted
from gateway.prompt.repair.pointers import HEADING, Moved, Pointers, in_note
from gateway.prompt.repair.scan import Scan, without
from gateway.prompt.repair.shuffles import is_one_list, sources_in_order
from gateway.prompt.repair.splice import Replacement
from gateway.prompt.repair.values import hidden
from gateway.prompt.repair.watch import Succession
from gateway.protocol.message import Message

_MAX_LINES, _MAX_BLOCKS = 2000, 16
# Less text than this between two changes, such as tags or a source's name, is part of one block.
_GAP_CHARS = 80
_HEADING_CHARS = 60
# A block that has not changed when this turn opens is fixed.
_STILL_BY_TURN = 4
# The marks of the text's two ends.
_START, _END = 0, 1
# The anchor of the lesson that a prompt's lists come shuffled.
_SHUFFLES = 0xFFFFFFFF

# From the first line to the one after the last.
_Span = tuple[int, int]


class BlockWatch(Struct, frozen=True, omit_defaults=True):
    # For each line as it was sent: a mark without its times and ids, and one without its numbers too.
    marks: list[int] = field(name="marks", default_factory=list)
    word_marks: list[int] = field(name="word_marks", default_factory=list)
    # A block's anchor is made of the lines before and after it. These move, and these have changed once.
    moved: list[int] = field(name="moved", default_factory=list)
    suspected: list[int] = field(name="suspected", default_factory=list)
    changes: int = field(name="changes", default=0)
    turn: int = field(name="turn", default=1)
    # A hash of the blocks that moved, and how many messages follow their note.
    noted: int = field(name="noted", default=0)
    later_messages: int = field(name="later_messages", default=0)
    has_shuffled: bool = field(name="has_shuffled", default=False)

    @property
    def size_bytes(self) -> int:
        return 400 + 80 * len(self.marks)


class Blocks(NamedTuple):
    watch: BlockWatch | None = None
    moved: Moved = Moved()
    reordered_lines: int = 0
    votes: Sequence[Vote] = ()


class _Lines:
    """Those that are not blank, between a mark for the start and one for the end."""

    def __init__(self, text: str, scan: Scan) -> None:
        self.text = text
        lines = hidden(text, [each[:2] for each in scan.declared]).split("\n")
        starts = accumulate((len(line) + 1 for line in lines), initial=0)
        spans = [
            (start, start + len(line)) for start, line in zip(starts, lines, strict=False) if line.strip()
        ]
        self.spans = [(0, 0), *spans, (len(text), len(text))]
        opaque = [value for value in scan.values if value.reading.is_opaque]
        self.marks = _marks(without(text, opaque, scan.declared))
        self.word_marks = _marks(without(text, scan.values, scan.declared))
        # A repeated line is counted from the top to open a block, and from the bottom to end one.
        self._openers, self._closers = _ranked(self.word_marks), _ranked(self.word_marks[::-1])[::-1]

    def chars(self, first: int, stop: int) -> int:
        return self.spans[stop - 1][1] - self.spans[first][0] if first < stop else 0

    def between(self, first: int, stop: int) -> str:
        return self.text[self.spans[first][0] : self.spans[stop - 1][1]]

    def line(self, index: int) -> str:
        return self.text[slice(*self.spans[index])]

    def anchor(self, span: _Span) -> int:
        return self._openers[span[0] - 1] << 32 | self._closers[span[1]]

    def find(self, anchors: Iterable[int]) -> list[_Span]:
        firsts = {opener: index + 1 for index, opener in enumerate(self._openers)}
        stops = {closer: index for index, closer in enumerate(self._closers)}
        spans = ((firsts.get(anchor >> 32), stops.get(anchor & 0xFFFFFFFF)) for anchor in anchors)
        return [(first, stop) for first, stop in spans if first and stop and first <= stop]

    def merged(self, spans: Iterable[_Span]) -> list[_Span]:
        merged: list[_Span] = []
        for first, stop in sorted(spans):
            if merged and self.chars(merged[-1][1], first) < _GAP_CHARS:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            else:
                merged.append((first, stop))
        return merged


def watch_blocks(
    previous: BlockWatch | None,
    text: str,
    scan: Scan,
    step: Succession,
    known: LessonsByAnchor,
    later_chars: int,
    has_reversed_number: bool,
    pointers: Pointers,
) -> Blocks:
    """Lines that differ only in numbers are left to the repair of values, until a number reverses."""
    if text.count("\n") > _MAX_LINES:
        return Blocks()
    lines = _Lines(text, scan)

    def worthwhile(spans: Iterable[_Span]) -> list[_Span]:
        merged = lines.merged(spans)
        return [s for s in merged if lines.chars(*s) < len(text) - lines.spans[s[1]][0] + later_chars]

    if previous is None:
        moved = worthwhile(lines.find(adopted(known)))
        watch = BlockWatch(lines.marks, lines.word_marks, list(map(lines.anchor, moved)))
        return Blocks(watch, _moved(lines, moved, pointers))
    turn, moved, suspected = previous.turn + step.opens_turn, lines.find(previous.moved), previous.suspected
    is_shuffled = lines.marks != previous.marks and sorted(lines.marks) == sorted(previous.marks)
    sources = sources_in_order(lines.marks, previous.marks) if is_shuffled else {}
    shuffled = [(min(sources), max(sources) + 1)] if sources else []
    if shuffled and not previous.moved and is_one_list(lines.between(*shuffled[0])):
        watch = replace(previous, turn=turn, has_shuffled=True)
        # One new order may be an edit.
        if not (previous.has_shuffled or _SHUFFLES in adopted(known)):
            return Blocks(replace(watch, marks=lines.marks, word_marks=lines.word_marks))
        replacements = [Replacement(*lines.spans[n], lines.line(source)) for n, source in sources.items()]
        proof = [] if _SHUFFLES in adopted(known) or not step.goes_on else [Vote("block", _SHUFFLES, PROOF)]
        return Blocks(watch, Moved(replacements), len(replacements), proof)
    is_strict = has_reversed_number or previous.moved or previous.suspected
    # Records of several lines can change places while each line still follows the same one.
    changed = shuffled or _changed(
        lines, *((previous.marks, lines.marks) if is_strict else (previous.word_marks, lines.word_marks))
    )
    fresh = [span for span in changed if not any(a <= span[0] and span[1] <= b for a, b in moved)]
    votes = []
    if 0 < len(fresh) <= _MAX_BLOCKS - len(moved):
        suspects = lines.find(suspected)
        earlier = [*moved, *suspects, *lines.find(adopted(known))]
        # A line that seemed to border a block may have been part of it, and now be gone.
        has_lost_one = len(moved) + len(suspects) < len(previous.moved) + len(suspected)
        again = [s for s in fresh if has_lost_one or any(len(lines.merged([s, e])) == 1 for e in earlier)]
        grown = [
            s for s in lines.merged([*earlier, *again]) if any(s[0] <= a and b <= s[1] for a, b in again)
        ]
        votes = [Vote("block", lines.anchor(span), PROOF) for span in grown]
        moved = lines.merged([*moved, *worthwhile(grown)])
        once = [*suspects, *fresh]
        suspected = [lines.anchor(s) for s in lines.merged(once) if not any(a <= s[0] <= b for a, b in moved)]
        del suspected[_MAX_BLOCKS:]
    changes = previous.changes + bool(changed)
    if step.opens_turn and turn == _STILL_BY_TURN and not changes:
        votes = [Vote("block", anchor, -PROOF) for anchor in adopted(known) if moved and lines.find([anchor])]
    watch = BlockWatch(
        lines.marks,
        lines.word_marks,
        list(map(lines.anchor, moved)),
        suspected,
        changes,
        turn,
        has_shuffled=previous.has_shuffled,
    )
    return Blocks(watch, _moved(lines, moved, pointers), votes=votes)


def with_note_placed(
    watch: BlockWatch,
    previous: BlockWatch | None,
    lines: Sequence[str],
    history: Sequence[Message],
    step: Succession,
    count: Callable[[str], int],
) -> BlockWatch:
    """What follows the note is prefilled again when the turn ends. So it stays ahead of a smaller round."""
    note, news = "".join(lines), history[latest_reply(history) :]
    noted = xxh32_intdigest(note.encode())
    stays = note and previous and previous.noted == noted and not step.opens_turn
    if not (previous and stays and sum([m.tokens for m in news]) < count(note)):
        return replace(watch, noted=noted)
    return replace(watch, noted=noted, later_messages=previous.later_messages + len(news) * step.goes_on)


def _marks(text: str) -> list[int]:
    return [_START, *(xxh32_intdigest(line.encode()) for line in text.split("\n") if line.strip()), _END]


def _ranked(marks: Sequence[int]) -> list[int]:
    seen, ranked = Counter[int](), []
    for mark in marks:
        ranked.append((mark + seen[mark] * 0x9E3779B1) & 0xFFFFFFFF)
        seen[mark] += 1
    return ranked


def _changed(lines: _Lines, before: Sequence[int], marks: Sequence[int]) -> list[_Span]:
    """Where a line does not follow the one that it did, and all new lines."""
    followed, old = set(pairwise(before)), set(before)
    spans = [
        (n, n + (pair[1] not in old)) for n, pair in enumerate(pairwise(marks), 1) if pair not in followed
    ]
    return lines.merged(spans)


def _moved(lines: _Lines, spans: Sequence[_Span], pointers: Pointers) -> Moved:
    replacements, quoted = [], []
    for first, stop in spans:
        # The blank lines around a block come and go with it.
        start, end, name = lines.spans[first - 1][1], lines.spans[stop][0], pointers.name("text")
        pointer = "\n" * (first > 1) + in_note(name) + "\n" * (stop < len(lines.spans) - 1)
        replacements.append(Replacement(start, end, pointer))
        heading, closing = lines.line(first - 1), lines.line(stop)
        block = [
            f"{name}:",
            heading if len(heading) <= _HEADING_CHARS and HEADING.match(heading) else "",
            lines.text[start:end].strip("\r\n"),
            closing if closing.startswith("</") else "",
        ]
        quoted.append("\n".join(filter(None, block)))
    return Moved(replacements, quoted)

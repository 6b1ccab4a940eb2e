"""Time stamps in a prompt's text, in any language: where they are and what time they show."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice, pairwise

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh32_intdigest

from gateway.prompt.repair.calendar_words import vocabulary
from gateway.prompt.repair.stamp_extent import BIDI, Extent, extent_of
from gateway.prompt.repair.stamp_labels import (
    SENTENCE_BREAK,
    clause_before,
    names_a_time,
    names_something_else,
    names_the_present,
)

# Of a prompt with more times than twice this, the first and last so many are read.
MAX_TIMES_AT_EACH_END = 128

_DAY_S = 86_400
_MARKS = f"[{BIDI}]?"
_COLON = f"{_MARKS}[:：∶]{_MARKS}"
# Each form follows the first digit, which stands alone so that the scan can skip to digits.
_TIME = re.compile(
    rf"""\d (?<![\da-su-z#$€£¥]\d) (?:(?<!\d[.:]\d)|(?<=\d{{4}}:\d)) (?:
        (?P<colon>\d?{_COLON}\d\d?(?:{_COLON}\d\d?(?:[.,٫]\d{{1,9}}|:\d{{3}})?)?)(?!\d|[:.]\d)
      | (?P<dotted>\d?\.\d\d(?:\.\d\d(?:[.,]\d{{3}})?)?)(?!\d|[.:]\d|\s?(?:[%$€£¥]|EUR|USD|GBP))
      | (?P<units>\d?\s?(?:h|[時时点點시]|นาฬิกา|ໂມງ|Uhr)\s?\d\d?(?!\d)
            (?:\s?(?:min|m|[分분]|นาที|ນາທີ)(?![a-z])(?:\s?\d\d?\s?(?:s(?![a-z])|[秒초]|วินาที|ວິນາທີ))?)?)
      | (?P<compact>\d{{7}}T\d{{4}}(?:\d\d(?:\.\d{{1,9}})?)?)(?!\d)
      | (?<![\w/\\-]\d) (?:
            (?P<dashed>\d{{3}}[-_]\d\d[-_]\d\d[-_T\ ]\d\d[-_]\d\d[-_]\d\d(?:[-_.]\d{{3,6}})?)
          | (?P<packed>(?<=2)0\d\d(?:0[1-9]|1[0-2])[0-3]\d[-_]?\d{{6}}(?:\.?\d{{3}}){{0,2}})
        ) (?=Z?(?![\w/\\]|[-.]\w))
      | (?P<military>\d{{3}}\s?(?:hours|hrs)\b)
      | (?P<python>(?<=datetime\(\d)\d{{3}}(?:,\ \d{{1,6}}){{4,6}})(?!\d)
      | (?P<epoch>(?<=[12])\d{{9}}(?:\d{{3}}){{0,3}}(?:\.\d{{1,9}})?)(?!\w)
    )""".replace("\\s?", "[ \u00a0\u202f]?"),
    re.VERBOSE,
)
_NUMBERS = re.compile(r"\d+")
_ANOTHER_TIME = re.compile(r"\.?[^\S\n]?,? ?(?:[^\W\d]{1,5}\.?,? ){0,2}\d\d?[.:]\d\d(?!\.\d{4})")
_SURE_TIME = re.compile(r"[T, ]{1,2}\d\d?:\d\d")
_PYTHON_OPENING = re.compile(r"(?:datetime\.)?datetime\($")
# The rest of the call, whose `tzinfo` may hold calls two deep.
_PYTHON_CLOSING = re.compile(r"(?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)")
_PYTHON_CHARS = 200
_LETTERS = re.compile(r"[^\W\d_]+")
_CONTEXT_CHARS = 40


class Stamp(Struct, frozen=True, gc=False):
    start: int
    end: int
    # Seconds since midnight as written: "8:15 PM" reads as 8:15.
    time_s: float
    # A digest of the words that name the day, which only tells whether they changed. 0 without any.
    date: int
    # The words before it say that it is not the present.
    is_named_otherwise: bool
    # The same for the same stamp in another call's prompt, whatever it shows.
    anchor: bytes = b""


def find_stamps(text: str) -> list[Stamp]:
    stamps: list[Stamp] = []
    for match in _times(text):
        floor = stamps[-1].end if stamps else 0
        if match.start() >= floor and (stamp := _stamp(match, floor)):
            stamps.append(stamp)
    edges = [0, *(edge for stamp in stamps for edge in (stamp.start, stamp.end)), len(text)]
    between = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    contexts = [_context(before, after) for before, after in pairwise(between)]
    # The count is part of the anchor, or a stamp inserted above a clock would take over its ordinal.
    alike, seen = Counter(contexts), Counter[str]()
    anchored = []
    for stamp, context in zip(stamps, contexts, strict=True):
        seen[context] += 1
        anchor = xxh3_64_digest(f"{context}|{seen[context]}/{alike[context]}".encode())
        anchored.append(replace(stamp, anchor=anchor))
    return anchored


def _times(text: str) -> Iterator[re.Match[str]]:
    matches = _TIME.finditer(text)
    yield from islice(matches, MAX_TIMES_AT_EACH_END)
    yield from deque(matches, MAX_TIMES_AT_EACH_END)


def _stamp(match: re.Match[str], floor: int) -> Stamp | None:
    text, form = match.string, match.lastgroup
    start, end = match.span()
    if form == "epoch":
        digits, _, fraction = match[0].partition(".")
        day, since_s = divmod(float(f"{digits[:10]}.{digits[10:]}{fraction}"), _DAY_S)
        clause = clause_before(text, start, floor)
        is_other = names_something_else(clause, match[0])
        return Stamp(start, end, since_s, int(day), is_other) if names_a_time(clause) else None

    date, numbers = _fields(match)
    hours, minutes, seconds, fraction = [*numbers, "0", "0"][:4]
    if int(hours) > 24 or int(minutes) > 59 or int(seconds) > 60:
        return None
    # In "02.03.26, 08.15" the first is the date.
    if form == "dotted" and len(numbers) == 3 and _ANOTHER_TIME.match(text, end):
        return None
    extent = _python_extent(match, floor) if form == "python" else extent_of(text, start, end, floor)
    clause = clause_before(text, extent.start, floor)
    is_labelled = names_a_time(clause + text[extent.start : start])
    # 12.50 may be a price, 20260302081540 an order and 1200 hours a duration.
    if form == "dotted" or (form == "colon" and len(numbers) == 2 and len(minutes) == 1):
        # In "12.50, 2026-03-02 08:15" the date belongs to the second.
        is_time = is_labelled or (extent.is_vouched_for and not _SURE_TIME.match(text, extent.end))
    else:
        is_time = names_the_present(clause) if form == "military" else is_labelled or form != "packed"
    if not is_time:
        return None
    time_s = int(hours) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction}")
    date += extent.day
    is_other = names_something_else(clause, text[extent.start : extent.end])
    return Stamp(extent.start, extent.end, time_s, xxh32_intdigest(date.encode()) if date else 0, is_other)


def _fields(match: re.Match[str]) -> tuple[str, list[str]]:
    """The date that the match itself holds, and as many as it has of hours, minutes, seconds and fraction."""
    numbers = _NUMBERS.findall(match[0])
    if match.lastgroup == "python":
        return "-".join(numbers[:3]), [*numbers[3:6], *(micros.zfill(6) for micros in numbers[6:])]
    if match.lastgroup not in ("compact", "dashed", "packed", "military"):
        return "", numbers
    digits = "".join(numbers)
    date, time = ("", digits) if match.lastgroup == "military" else (digits[:8], digits[8:])
    return date, [field for field in (time[:2], time[2:4], time[4:6], time[6:]) if field]


def _python_extent(match: re.Match[str], floor: int) -> Extent:
    text, (start, end) = match.string, match.span()
    opening = _PYTHON_OPENING.search(text, max(floor, start - _PYTHON_CHARS), start)
    closing = _PYTHON_CLOSING.match(text, end, end + _PYTHON_CHARS)
    if opening and closing:
        start, end = opening.start(), closing.end()
    return Extent(start, end, "", is_vouched_for=True)


def _context(before: str, after: str) -> str:
    """The nearest words of a stamp's own sentence, or the line above it if it stands alone."""
    before = before[-_CONTEXT_CHARS:]
    left = _plain_words(SENTENCE_BREAK.split(before)[-1])
    right = _plain_words(SENTENCE_BREAK.split(after[:_CONTEXT_CHARS])[0])
    if not left and not right:
        left = _plain_words(before.rstrip().rpartition("\n")[2])
    return f"{' '.join(left[-3:])}|{' '.join(right[:2])}"


def _plain_words(text: str) -> list[str]:
    """The words of a text, less those that change with the day or at noon."""
    kinds = vocabulary().kinds
    return [word for word in _LETTERS.findall(text.casefold()) if not set(kinds.get(word, "")) & set("WMP")]

"""Time stamps in a prompt's text, in any language: where they are and what time they show."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_digest, xxh32_intdigest

from gateway.prompt.calendar_words import vocabulary
from gateway.prompt.stamp_extent import BIDI, extent_of

# Of a prompt with more times than twice this, the first and last so many are read.
MAX_TIMES_AT_EACH_END = 128

_DAY_S = 86_400
_MARKS = f"[{BIDI}]?"
_COLON = f"{_MARKS}[:：∶]{_MARKS}"
# Each form follows the first digit, which stands alone so that the scan can skip to digits.
_TIME = re.compile(
    rf"""\d (?<![\da-su-z#$€£¥]\d) (?:(?<!\d[.:]\d)|(?<=\d{{4}}:\d)) (?:
        (?P<colon>\d?{_COLON}\d\d?(?:{_COLON}\d\d?(?:[.,٫]\d{{1,9}}|:\d{{3}})?)?)(?!\d|[:.]\d)
      | (?P<dotted>\d?\.\d\d(?:\.\d\d(?:[.,]\d{{3}})?)?)(?!\d|[.:]\d|\s?%)
      | (?P<units>\d?\s?(?:h|[時时点點시]|นาฬิกา|ໂມງ|Uhr)\s?\d\d?(?!\d)
            (?:\s?(?:min|m|[分분]|นาที|ນາທີ)(?![a-z])(?:\s?\d\d?\s?(?:s(?![a-z])|[秒초]|วินาที|ວິນາທີ))?)?)
      | (?P<compact>\d{{7}}T\d{{4}}(?:\d\d(?:\.\d{{1,9}})?)?)(?!\d)
      | (?P<epoch>(?<=[12])\d{{9}}(?:\d{{3}}){{0,3}}(?:\.\d{{1,9}})?)(?!\w)
    )""".replace("\\s?", "[ \u00a0\u202f]?"),
    re.VERBOSE,
)
_NUMBERS = re.compile(r"\d+")
_ANOTHER_TIME = re.compile(r"\.?[^\S\n]?,? ?(?:[^\W\d]{1,5}\.?,? ){0,2}\d\d?[.:]\d\d(?!\.\d{4})")
# 12.50 may be a price, and 1772439340 an account. Alone, such a number needs a label that makes it a time.
_TIME_LABEL = re.compile(
    r"time|clock|\bnow|unix|epoch|stamp|\bts\b|zeit|uhr|heure|\bh?ora\b|tijd|\btid|klokk|klock|kello|"
    r"\bklo?\b|aika|pukul|waktu|\bjam\b|время|时间|時間|時刻|시간|시각",
    re.IGNORECASE,
)
_SENTENCE_BREAK = re.compile(r"\n|[.!?;|]\s|[。；]")
_LETTERS = re.compile(r"[^\W\d_]+")
_CONTEXT_CHARS = 40


class Stamp(Struct, frozen=True, gc=False):
    start: int
    end: int
    # Seconds since midnight as written: "8:15 PM" reads as 8:15.
    time_s: float
    # A digest of the words that name the day, which only tells whether they changed.
    date: int
    # The same for the same stamp in another call's prompt, whatever it shows.
    anchor: bytes = b""


def find_stamps(text: str) -> list[Stamp]:
    stamps: list[Stamp] = []
    for match in _times(text):
        floor = stamps[-1].end if stamps else 0
        if match.start() >= floor and (stamp := _stamp(match, floor)):
            stamps.append(stamp)
    contexts = [
        _context(
            text[stamps[index - 1].end if index else 0 : stamp.start],
            text[stamp.end : stamps[index + 1].start if index + 1 < len(stamps) else None],
        )
        for index, stamp in enumerate(stamps)
    ]
    # The count is part of the anchor, or a stamp inserted above a clock would take over its ordinal.
    alike, seen = Counter(contexts), Counter[str]()
    anchored = []
    for stamp, context in zip(stamps, contexts, strict=True):
        seen[context] += 1
        anchor = xxh3_64_digest(f"{context}|{seen[context]}/{alike[context]}".encode())
        anchored.append(Stamp(stamp.start, stamp.end, stamp.time_s, stamp.date, anchor))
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
        day, time_s = divmod(float(f"{digits[:10]}.{digits[10:]}{fraction}"), _DAY_S)
        return Stamp(start, end, time_s, int(day)) if _is_labelled(text, start) else None

    numbers = _NUMBERS.findall(match[0])
    date = ""
    if form == "compact":
        date, time, *fractions = numbers
        numbers = [time[:2], time[2:4], time[4:] or "0", *fractions]
    hours, minutes, seconds, fraction = [*numbers, "0", "0"][:4]
    if int(hours) > 24 or int(minutes) > 59 or int(seconds) > 60:
        return None
    # In "02.03.26, 08.15" the first is the date.
    if form == "dotted" and len(numbers) == 3 and _ANOTHER_TIME.match(text, end):
        return None
    extent = extent_of(text, start, end, floor)
    is_doubtful = form == "dotted" or (form == "colon" and len(numbers) == 2 and len(minutes) == 1)
    if is_doubtful and not extent.is_vouched_for and not _is_labelled(text, start):
        return None
    time_s = int(hours) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction}")
    return Stamp(extent.start, extent.end, time_s, xxh32_intdigest((date + extent.day).encode()))


def _is_labelled(text: str, start: int) -> bool:
    before = text[max(0, start - _CONTEXT_CHARS) : start].rstrip()
    return _TIME_LABEL.search(before.rpartition("\n")[2]) is not None


def _context(before: str, after: str) -> str:
    """The nearest words of a stamp's own sentence, or the line above it if it stands alone."""
    before = before[-_CONTEXT_CHARS:]
    left = _plain_words(_SENTENCE_BREAK.split(before)[-1])
    right = _plain_words(_SENTENCE_BREAK.split(after[:_CONTEXT_CHARS])[0])
    if not left and not right:
        left = _plain_words(before.rstrip().rpartition("\n")[2])
    return f"{' '.join(left[-3:])}|{' '.join(right[:2])}"


def _plain_words(text: str) -> list[str]:
    """The words of a text, less those that change with the day or at noon."""
    kinds = vocabulary().kinds
    return [word for word in _LETTERS.findall(text.casefold()) if not set(kinds.get(word, "")) & set("WMP")]

"""Time stamps in a prompt's text, in any language: where they are and what time they show."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gateway.prompt.repair.stamp_extent import BIDI, Extent, extent_of

# Of a text with more matches than twice this, the first and last so many are read.
MAX_AT_EACH_END = 128

_MARKS = f"[{BIDI}]?"
_COLON = f"{_MARKS}[:：∶]{_MARKS}"
# Each form follows the first digit, which stands alone so that the scan can skip to digits.
_TIME = re.compile(
    rf"""\d (?<![\da-su-z#$€£¥]\d) (?:(?<!\d[.:]\d)|(?<=\d{{4}}:\d)) (?:
        (?P<colon>\d?{_COLON}\d\d?(?:{_COLON}\d\d?(?:[.,٫]\d{{1,9}}|:\d{{3}})?)?)(?!\d|[:.]\d)
      | (?P<dotted>\d?\.\d\d(?:\.\d\d(?:[.,]\d{{3}})?)?)(?!\d|[.:]\d|\s?(?:[%$€£¥]|EUR|USD|GBP))
      | (?P<units>\d?\s?(?:h|[時时点點시]|นาฬิกา|ໂມງ|Uhr)\s?\d\d?
            (?:\s?(?:min|m|[分분]|นาที|ນາທີ)(?![a-z])(?:\s?\d\d?\s?(?:s(?![a-z])|[秒초]|วินาที|ວິນາທີ))?)?
            (?![A-Za-z\d]))
      | (?P<python>(?<=datetime\(\d)\d{{3}}(?:,\ \d{{1,6}}){{4,6}})(?!\d)
    )""".replace("\\s?", "[ \u00a0\u202f]?"),
    re.VERBOSE,
)
_NUMBERS = re.compile(r"\d+")
_ANOTHER_TIME = re.compile(r"\.?[^\S\n]?,? ?(?:[^\W\d]{1,5}\.?,? ){0,2}\d\d?[.:]\d\d(?!\.\d{4})")
_SURE_TIME = re.compile(r"[T, ]{1,2}\d\d?:\d\d")
# In the languages that write a time with a dot.
_TIME_LABEL = re.compile(
    r"(?:time|clock|zeit|\b(?:ora|tijd|tid|klokk\w*|klock\w*|kello|klo?|aika|pukul|waktu|jam))"
    r"(?: \w{1,8})?[^\w\n]{1,4}$",
    re.IGNORECASE,
)
_LABEL_CHARS = 32
_ID_BEFORE = re.compile(r"(?<=[A-Za-z_-])")
_PYTHON_OPENING = re.compile(r"(?:datetime\.)?datetime\($")
# The rest of the call, whose `tzinfo` may hold calls two deep.
_PYTHON_CLOSING = re.compile(r"(?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)")
_PYTHON_CHARS = 200


class Stamp(NamedTuple):
    start: int
    end: int
    # Seconds since midnight as written: "8:15 PM" reads as 8:15.
    time_s: float


def find_stamps(text: str) -> list[Stamp]:
    stamps: list[Stamp] = []
    for match in at_each_end(_TIME.finditer(text)):
        floor = stamps[-1].end if stamps else 0
        if match.start() >= floor and (stamp := _stamp(match, floor)):
            stamps.append(stamp)
    return stamps


def at_each_end(matches: Iterator[re.Match[str]]) -> Iterator[re.Match[str]]:
    yield from islice(matches, MAX_AT_EACH_END)
    yield from deque(matches, MAX_AT_EACH_END)


def _stamp(match: re.Match[str], floor: int) -> Stamp | None:
    text, form = match.string, match.lastgroup
    start, end = match.span()
    numbers = _NUMBERS.findall(match[0])[3 if form == "python" else 0 :]
    hours, minutes, seconds = map(int, [*numbers, "0"][:3])
    if hours > 24 or minutes > 59 or seconds > 60:
        return None
    # In "02.03.26, 08.15" the first is the date, and "k8h15" is the end of an id.
    if form == "dotted" and len(numbers) == 3 and _ANOTHER_TIME.match(text, end):
        return None
    if form == "units" and _ID_BEFORE.match(text, start):
        return None
    extent = _python_extent(match, floor) if form == "python" else extent_of(text, start, end, floor)
    # 12.50 may be a price, and 3:1 odds. In "12.50, 2026-03-02 08:15" the date belongs to the second.
    if form == "dotted" or (form == "colon" and len(numbers) == 2 and len(numbers[1]) == 1):
        is_vouched_for = extent.is_vouched_for and not _SURE_TIME.match(text, extent.end)
        if not (is_vouched_for or _TIME_LABEL.search(text, max(floor, start - _LABEL_CHARS), extent.start)):
            return None
    return Stamp(extent.start, extent.end, hours * 3600 + minutes * 60 + seconds)


def _python_extent(match: re.Match[str], floor: int) -> Extent:
    text, (start, end) = match.string, match.span()
    opening = _PYTHON_OPENING.search(text, max(floor, start - _PYTHON_CHARS), start)
    closing = _PYTHON_CLOSING.match(text, end, end + _PYTHON_CHARS)
    if opening and closing:
        start, end = opening.start(), closing.end()
    return Extent(start, end, is_vouched_for=True)

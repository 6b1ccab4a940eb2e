"""Values in a text: times, ids and numbers. Each has an anchor, by which a later call finds it again."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from string import ascii_letters

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh32_intdigest

from gateway.prompt.repair.calendar_words import vocabulary
from gateway.prompt.repair.stamps import at_each_end, find_stamps

# It stands for text that is not to be read.
HIDDEN = "\0"

_MAX_CHARS = 200
_LEFT_OF_A_DIGIT = ascii_letters + "_-"
_RUN = re.compile(
    r"""\d (?: (?<![\w.-]\d) \d{0,2} (?:[,'\u00a0\u202f\ ]\d{3}){1,6}+ (?:[.,]\d+)? (?![\w-])
             | \d*+[dhm] (?:\ \d\d?[hms]){1,3} (?!\w)
             | [A-Za-z\d_-]*+ (?:\.[A-Za-z\d_-]*\d[A-Za-z\d_-]*+ | ,\d\d?(?![\d,]))*+ )""",
    re.VERBOSE,
)
# Base64, a path or a URL is one value, however many of its pieces happen to have a digit.
_BASE64_CHARS = ascii_letters + "_-+/"
_BASE64_REST = re.compile(r"[A-Za-z\d_+/-]*+(?:={1,2}(?!\w))?")
_MIN_BASE64_CHARS = 12
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d{4}|\d\d)")
# A range or a size.
_PAIR = re.compile(r"\d{1,5}[-x]\d{1,5}[A-Za-z]{0,3}")
_DIGITS = re.compile(r"\d+")
_NUMBER = re.compile(r"(\D*)(\d[\d.,'\u00a0\u202f ]*)(\D*)")
_DECIMALS = re.compile(r"(?:^0[.,]|[.,](?!\d{3}$))(\d+)$")
# Letters and digits that change places more often than in "level2" or "30min".
_MIXED = re.compile(r"[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d|(?<![A-Za-z\d])(?=\d*[a-f])[\da-f]{6}")
_NAMES_AN_ID = re.compile(r"(?:(?i:(?<![a-z])(?:uu|gu)?id)|[a-z]I[Dd])[\W_]*$|#$")
_CURRENCIES = "$€£¥₹"
_MIN_ID_DIGITS, _MIN_PREFIXED_ID_DIGITS, _MIN_ID_CHARS = 6, 4, 4
_LONG_DIGITS = 9
_ORDINAL_ENDINGS = ("st", "nd", "rd", "th")

_LABEL_CHARS = 48
_CLAUSE = re.compile(r"(?s).*(?:[\n\0,;|({\[。；，、（]|[.!?]\s|</\w+>)")
_WORD = re.compile(r"[^\W\d_]+")
_UNIT = re.compile(r" ?[^\W\d_]{0,4}")
_WORD_CHARS = 6


class ValueKind(IntEnum):
    TIME = 0
    ID = 1
    NUMBER = 2
    # A date alone, a range, or what stands in an id's place and has no digit.
    OTHER = 3


class Reading(Struct, frozen=True, array_like=True, gc=False):
    """What is remembered of a value."""

    anchor: int
    kind: ValueKind
    digest: int
    # A time's seconds since midnight. A number is offset by a hash of its label, so that it is not stored.
    number: float = 0
    # A hash of the letters joined to a number.
    affix: int = 0
    # As "1.125" may, which is read as 1,125.
    may_be_decimal: bool = False

    @property
    def is_opaque(self) -> bool:
        """Whether any change of it counts, and not only one that goes on in one direction."""
        return self.kind in (ValueKind.TIME, ValueKind.ID)


class Value(Struct, frozen=True, gc=False):
    start: int
    end: int
    reading: Reading
    # What its reading adds to its number.
    offset: int = 0

    @property
    def anchor(self) -> int:
        return self.reading.anchor

    @property
    def chars(self) -> int:
        return self.end - self.start


def label_of(anchor: int) -> int:
    return anchor >> 32


def find_values(text: str, label_words: int, sought: Collection[tuple[int, int]] = ()) -> list[Value]:
    """An anchor is made of the `label_words` before a value, and its rank among those with that label.

    A random id can lack a digit. `sought` has the label and the length of each id that was expected.
    """
    stamps = find_stamps(text)
    rest = hidden(text, [stamp[:2] for stamp in stamps])
    spans: list[tuple[int, int, float | None]] = [*stamps, *((*run, None) for run in _runs(rest))]
    if sought:
        rest = hidden(text, sorted(span[:2] for span in spans))
        spans += ((*run, None) for run in _digitless(rest, label_words, sought))
    spans.sort()
    rest = hidden(text, [span[:2] for span in spans])
    labels = [_label(rest, start, end, time_s is not None, label_words) for start, end, time_s in spans]
    # The count is part of the anchor, or a value inserted above another would take over its rank.
    counts, ranks, values = Counter(labels), Counter[str](), []
    for (start, end, time_s), label in zip(spans, labels, strict=True):
        ranks[label] += 1
        anchor = _hash(label) << 32 | ranks[label] << 16 | counts[label]
        values.append(_value(text, start, end, time_s, anchor, label))
    return values


def values_at_each_end(
    text: str, chars: int, label_words: int, sought: Collection[tuple[int, int]]
) -> list[Value]:
    """Those in the first and last so many characters, so that a huge text takes no longer."""
    if (skipped := len(text) - 2 * chars) <= 0:
        return find_values(text, label_words, sought)
    values = find_values(text[:chars] + text[-chars:], label_words, sought)
    return [
        *(value for value in values if value.end < chars - _MAX_CHARS),
        *(
            replace(v, start=v.start + skipped, end=v.end + skipped)
            for v in values
            if v.start > chars + _MAX_CHARS
        ),
    ]


def hidden(text: str, spans: Sequence[tuple[int, int]], keeps_length: bool = True) -> str:
    """`spans` are in order, and apart."""
    pieces, done = list[str](), 0
    for start, end in spans:
        pieces += text[done:start], HIDDEN * (end - start if keeps_length else 1)
        done = end
    return "".join([*pieces, text[done:]]) if spans else text


def _runs(text: str) -> Iterator[tuple[int, int]]:
    done = 0
    for match in at_each_end(_RUN.finditer(text)):
        first, end = match.span()
        if first < done:
            continue
        floor = max(done, first - _MAX_CHARS)
        before = text[floor:first]
        start = floor + len(before.rstrip(_LEFT_OF_A_DIGIT))
        wide_start = floor + len(before.rstrip(_BASE64_CHARS))
        wide_end = rest.end() if (rest := _BASE64_REST.match(text, end)) else end
        if wide_end - wide_start >= _MIN_BASE64_CHARS:
            start, end = wide_start, wide_end
        elif date := _DATE.match(text, start):
            end = max(end, date.end())
        done = end
        if end - start <= _MAX_CHARS:
            yield start, end


def _digitless(text: str, label_words: int, sought: Collection[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for chars in {chars for _, chars in sought}:
        for match in re.finditer(rf"(?<![A-Za-z_-])(?!=)[A-Za-z_+/=-]{{{chars}}}(?![A-Za-z_-])", text):
            if (_hash(_label(text, *match.span(), False, label_words)), chars) in sought:
                yield match.span()


def _label(text: str, start: int, end: int, is_time: bool, label_words: int) -> str:
    """The nearest words of a value's own clause. Others, such as a user's name, must not count."""
    before = text[max(0, start - _LABEL_CHARS) : start]
    clause = before[opening.end() :] if (opening := _CLAUSE.match(before)) else before
    words = _WORD.findall(clause.casefold())
    if is_time:
        # A weekday that may be an ordinary word stays outside its stamp, and changes with it.
        kinds = vocabulary().kinds
        words = [word for word in words if set(kinds.get(word, "")).isdisjoint("WMP")]
        return " ".join(["time", *(word[-_WORD_CHARS:] for word in words[-label_words:])]) + (
            "" if words else before[-1:].strip()
        )
    if words:
        return " ".join(word[-_WORD_CHARS:] for word in words[-label_words:]) + clause[-2:]
    unit = _UNIT.match(text, end)
    return before[-1:].strip() + (unit[0] if unit else "")


def _value(text: str, start: int, end: int, time_s: float | None, anchor: int, label: str) -> Value:
    run = text[start:end]
    digest = _hash(run)
    if time_s is not None:
        return Value(start, end, Reading(anchor, ValueKind.TIME, digest, time_s))
    before = text[max(0, start - _LABEL_CHARS) : start]
    is_pair = _PAIR.fullmatch(run) and not _NAMES_AN_ID.search(before)
    if is_pair or _DATE.fullmatch(run) or not _DIGITS.search(run):
        return Value(start, end, Reading(anchor, ValueKind.OTHER, digest))
    parts = _NUMBER.fullmatch(run)
    if parts is None or (len(run) >= _MIN_ID_CHARS and _MIXED.search(run)):
        return Value(start, end, Reading(anchor, ValueKind.ID, digest))
    prefix, written, suffix = parts.groups()
    suffix = "" if suffix in _ORDINAL_ENDINGS else suffix
    decimals = match[1] if (match := _DECIMALS.search(written)) and written.count(".") < 2 else ""
    digits = "".join(_DIGITS.findall(written))
    number = float(digits) / 10 ** len(decimals)
    kind = ValueKind.ID if _is_id(before, prefix, written) else ValueKind.NUMBER
    offset = xxh32_intdigest(label.encode(), 1)
    reading = Reading(
        anchor, kind, digest, number + offset, _hash(prefix + suffix) & 0xFFFF, written[-4:-3] == "."
    )
    return Value(start, end, reading, offset)


def _is_id(before: str, prefix: str, written: str) -> bool:
    """Whether digits name something, and do not count or limit it."""
    if _NAMES_AN_ID.search(before) or (prefix and _NAMES_AN_ID.search(prefix)):
        return True
    digits = written.partition(".")[0]
    if not digits.isdecimal() or before.endswith(tuple(_CURRENCIES)):
        return False
    # People choose round limits.
    number, is_short = int(digits), len(digits) < _LONG_DIGITS and not prefix
    is_round = number % 100 in (0, 99) or number % 1024 == 0 or (is_short and number % 5 == 0)
    return not is_round and len(digits) >= (_MIN_PREFIXED_ID_DIGITS if prefix else _MIN_ID_DIGITS)


def _hash(text: str) -> int:
    return xxh32_intdigest(text.encode())

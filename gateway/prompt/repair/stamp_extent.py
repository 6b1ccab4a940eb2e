"""How far a stamp reaches on each side of its time of day: over its date, weekday, "PM" and zone.

The words next to the time are looked up in a vocabulary, and only a run that reads as a date is taken.
When in doubt a word stays in the prompt: that costs a cache miss when it changes, and never any meaning.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import regex

from gateway.prompt.repair.calendar_words import ATOM, vocabulary

_MAX_ATOMS = 64
_MAX_WORDS = 18
_MAX_CHARS = 160

BIDI = "\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069"
_COMMAS = ",，،、၊⹁፣፥፡·"
_GAP = rf"[\p{{Zs}}\p{{Cf}}{_COMMAS}.\-–—/()（）\[\]'’׳״@_་།॰]{{0,5}}"
_NUMERIC_DATE = (
    rf"(?<!\d)(?:\d{{4}}|\d\d?)[{BIDI}]?(?:[-/]|\. ?)\d\d?[{BIDI}]?(?:[-/]|\. ?)(?:\d{{4}}|\d\d?)(?!\d)"
    r"|(?<!\d)20\d\d[01]\d[0-3]\d(?!\d)"
)
_PLACE = (
    r"(?:Africa|America|Antarctica|Arctic|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US)"
    r"(?:/[A-Z][A-Za-z_\-]+){1,2}"
)
_OFFSET = r"[+−\-](?:1[0-4]|0?\d)(?:[:.]?\d\d)?(?!\d|[:./\-]\d)"
_LONE_OFFSET = r"(?<![\p{L}\d])[+−\-](?:0\d|1[0-4]):?[034][05](?!\d|:\d)"
_NAMED_OFFSET = rf"(?:GMT|UTC)[ {BIDI}]{{0,2}}{_OFFSET}"
# Date.toString() ends on the zone's name, in the user's language.
_SCRIPT_ZONE = r"GMT[+\-]\d{4} \([^()\d\n]{1,60}\)"
_ITEM = (
    rf"(?P<item>(?P<Z>{_SCRIPT_ZONE}|{_NAMED_OFFSET}|{_LONE_OFFSET}|{_PLACE})|(?P<N>{_NUMERIC_DATE})|{ATOM})"
)
_BEFORE = regex.compile(rf"(?r){_ITEM}(?:{_GAP}|(?<=\d{{4}}):)", regex.V1)
_AFTER = regex.compile(rf"[\p{{Zs}}{BIDI}]{{0,2}}(?P<item>(?P<Z>{_OFFSET}))|{_GAP}?{_ITEM}", regex.V1)
_SENTENCE_END = re.compile(r"\.\s")
_COMMA = re.compile(f"[{_COMMAS}]")
_RUNS_ON = regex.compile(r" ?[\p{L}\d:：]")
_RUNS_INTO = regex.compile(r"(?r)[\p{L}\p{M}\d] ?")
_ENGLISH = frozenset(
    ["mon", "tue", "tues", "wed", "thu", "thur", "fri", "sat", "sun", "am", "pm", "a m", "p m"]
)
_BRACKETS = {"(": ")", "[": "]", "（": "）"}


def _grammar(pattern: str) -> re.Pattern[str]:
    """Compile a pattern in which a letter stands for one word of that kind, written as `<its kinds>`."""
    return re.compile(re.sub(r"[A-Za-z]|,(?![0-9])", r"(?:<[^>]*\g<0>[^>]*>)", pattern), re.VERBOSE)


# N numeric date, y year, d other small number, M month, W weekday, P "PM", Z zone, u unit, g glue.
_JOIN = "(?:g|,){0,4}"
_DATE = f"""(?: N | y ,? g{{0,2}} (?:M|d) ,? g{{0,2}} d | y ,? g{{0,2}} d g{{0,2}} M
    | d g{{0,3}} (?: ,? M | d ) {_JOIN} y | M g? d {_JOIN} y )"""
_YEARLESS = "(?: d g{0,2} M d? | M g? d )"
_LEFT = _grammar(
    f"""(?: (?:W {_JOIN})? ( {_DATE} | {_YEARLESS} ) u? (?:{_JOIN} W)? {_JOIN} | W {_JOIN} )?
    (?:Z {_JOIN})? (?:P g?)? $"""
)
_TAIL = "u{0,2} P? u? (?:,? Z){0,3} P?"
_RIGHT_OF_DATE = _grammar(f"{_TAIL} (?:{_JOIN} W)?")
# As ctime and `date` write it.
_RIGHT_OF_YEARLESS = _grammar(f"{_TAIL} (?:y Z?)?")
_RIGHT = _grammar(
    f"{_TAIL} (?: {_JOIN} (?:W {_JOIN})? ( {_DATE} | {_YEARLESS} ) u? (?:{_JOIN} W)? Z? | {_JOIN} W )?"
)
_HAS_YEAR = _grammar("N|y")


class _Word(NamedTuple):
    start: int
    end: int
    # Its atoms, as the vocabulary spells them.
    key: str
    kinds: str


class Extent(NamedTuple):
    start: int
    end: int
    # It has a year, a zone or a sure "PM" or "o'clock", so even a number like 12.50 is a time here.
    is_vouched_for: bool


def extent_of(text: str, start: int, end: int, floor: int) -> Extent:
    """The whole stamp around the time of day at `start:end`. It begins no earlier than `floor`."""
    before = _words(text, list(islice(_atoms_before(text, start, floor), _MAX_ATOMS))[::-1])
    after = _words(text, list(islice(_atoms_after(text, end), _MAX_ATOMS)))
    time = _Word(start, end, "", "")
    left, date = _take_left(text, _punctuate(text, [*before[-_MAX_WORDS:], time])[:-1])
    grammar = _RIGHT if not date else _RIGHT_OF_DATE if _HAS_YEAR.search(date) else _RIGHT_OF_YEARLESS
    right = _take_right(text, _punctuate(text, [time, *after[:_MAX_WORDS]])[1:], grammar)
    words = [*left, time, *right]
    start, end = words[0].start, words[-1].end
    if text.startswith(".", end) and "." in text[words[-1].start : end] and "P" in words[-1].kinds:
        end += 1
    for opening, closing in _BRACKETS.items():
        unclosed = text.count(opening, start, end) - text.count(closing, start, end)
        end += unclosed > 0 and text.startswith(closing, end)
        start -= unclosed < 0 and start > floor and text[start - 1] == opening
    return Extent(start, end, any(map(_vouches, words)))


def _vouches(word: _Word) -> bool:
    if set(word.kinds) & set("NyZ") or word.key in ("am", "pm"):
        return True
    return bool(set(word.kinds) & set("Pu")) and (len(word.key) > 2 or not word.key.isascii())


def _atoms_before(text: str, position: int, floor: int) -> Iterator[_Word]:
    floor = max(floor, position - _MAX_CHARS)
    while (match := _BEFORE.match(text, floor, position)) and (atom := _atom(match)):
        yield atom
        position = atom.start


def _atoms_after(text: str, position: int) -> Iterator[_Word]:
    ceiling = position + _MAX_CHARS
    while (match := _AFTER.match(text, position, ceiling)) and (atom := _atom(match)):
        yield atom
        position = atom.end


def _atom(match: regex.Match[str]) -> _Word | None:
    """The atom that was matched, or None if no date is written with it."""
    key = match["item"].casefold()
    if match["Z"] or match["N"]:
        kinds = "Z" if match["Z"] else "N"
    elif key.isdecimal():
        # Years of the Persian, Islamic and Buddhist calendars too.
        kinds = "d" if len(key) <= 2 else "y" if len(key) == 4 and 1300 <= int(key) < 2700 else ""
    else:
        kinds = "?" if key in vocabulary().atoms else ""
    return _Word(match.start("item"), match.end("item"), key, kinds) if kinds else None


def _words(text: str, run: Sequence[_Word]) -> list[_Word]:
    """Join atoms into the longest phrases that the vocabulary knows."""
    known, reach = vocabulary().kinds, vocabulary().reach
    keys = [atom.key for atom in run]
    words, first = [], 0
    while first < len(run):
        word, step = run[first], 1
        longest = reach.get(" ".join(keys[first : first + 2]), 1)
        for length in range(min(longest, len(run) - first), 0, -1):
            key = " ".join(keys[first : first + length])
            if kinds := known.get(key):
                word, step = _Word(word.start, run[first + length - 1].end, key, kinds), length
                break
        # "WEST" and "CAT" are zones; "west" and "cat" are not.
        if word.key.isalpha() and word.key.isascii() and not text[word.start : word.end].isupper():
            word = word._replace(kinds=word.kinds.replace("Z", ""))
        words.append(word)
        first += step
    return words


def _punctuate(text: str, words: Sequence[_Word]) -> list[_Word]:
    """Add the commas between the words, and a word that fits no grammar where a sentence ends."""
    marked = list(words[:1])
    for word in words[1:]:
        last = marked[-1]
        gap = text[last.end : word.start]
        if _SENTENCE_END.match(gap) and not _may_end_in_dot(last):
            marked.append(_Word(last.end, word.start, "", "."))
        elif _COMMA.search(gap):
            marked.append(_Word(last.end, word.start, "", ","))
        marked.append(word)
    return marked


def _may_end_in_dot(word: _Word) -> bool:
    if word.kinds in ("", "Z") or word.key in ("am", "pm"):
        return False
    return word.kinds != "W" or len(word.key) < 6 or not word.key.isalpha()


def _spell(words: Sequence[_Word]) -> str:
    return "".join(f"<{word.kinds}>" for word in words)


def _take_left(text: str, words: Sequence[_Word]) -> tuple[Sequence[_Word], str]:
    """The words before the time that belong to it, and the kinds of those that are its date."""
    while words and (match := _LEFT.search(_spell(words))) and match[0]:
        words = words[-match[0].count("<") :]
        first = words[0]
        is_set_off = text[first.end] in ".," or not _RUNS_INTO.match(text, 0, first.start)
        if not _is_doubtful(text, words, first) or (is_set_off and (match[1] or "P" in first.kinds)):
            return words, match[1] or ""
        words = words[1:]
    return [], ""


def _take_right(text: str, words: Sequence[_Word], grammar: re.Pattern[str]) -> Sequence[_Word]:
    while words and (match := grammar.match(_spell(words))) and match[0]:
        words = words[: match[0].count("<")]
        last = words[-1]
        # "08:15, Monday is a holiday" and "08:15 (1 May is the deadline)" go on to other things.
        new_subject = set(last.kinds) & set("WMd") and not set(last.kinds) & set("PZu")
        if not ((new_subject or _is_doubtful(text, words, last)) and _RUNS_ON.match(text, last.end)):
            return words
        words = words[:-1]
    return []


def _is_doubtful(text: str, words: Sequence[_Word], edge: _Word) -> bool:
    """Whether the outermost word may well be ordinary text: "do" is Thursday in Dutch, "to" in Finnish."""
    if "Z" in edge.kinds:
        # "08:15 -10 points"
        return edge.key[0] in "+-" and len(edge.key) <= 3 and text[edge.start - 1] == " "
    if edge.kinds in ("N", "y", "d") or edge.key in _ENGLISH:
        return False
    if set(edge.kinds) & set("Mu") and any(word.kinds in "yd" for word in words):
        return False
    written = text[edge.start : edge.end]
    if "P" in edge.kinds and (text.startswith(".", edge.end) or not written.isascii()):
        return False
    return " " not in edge.key and len(written) < (5 if written.isascii() else 3)

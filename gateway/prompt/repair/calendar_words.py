"""The words that dates and times are written with, in every language that Unicode's CLDR covers."""

from functools import cache
from pathlib import Path

import msgspec
import regex

TABLE = Path(__file__).with_suffix(".json")

# Scripts that put no spaces between words are read a character at a time.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}"
_LETTER = r"[\p{L}\p{M}]"
ATOM = rf"\d+|[{_LETTER}&&[{_UNSPACED}]]|[{_LETTER}--[{_UNSPACED}]]+"
_find_atoms = regex.compile(ATOM, regex.V1).findall

# The letter that stands for each kind of word in the grammar of a stamp.
_KINDS = {"month": "M", "weekday": "W", "period": "P", "zone": "Z", "glue": "g", "unit": "u"}
# What people and libraries write beyond the table: ordinal endings, "at", "o'clock", Persian months, zones.
_MORE = {
    "month": "sept|فروردین|اردیبهشت|خرداد|تیر|مرداد|شهریور|مهر|آبان|آذر|دی|بهمن|اسفند",
    "weekday": "tues|thur|thurs|周天|星期天",
    "glue": "t|st|nd|rd|th|er|º|of|the|at|on|um|am|den|à|le|a las|a la|a les|el|às|alle|ore|il|om|op|o|v|ve|"
    "ob|la|ag|në|g|klo|kello|kl|kell|plkst|pukul|pada|jam|saat|lúc|ngày|nang|в|во|о|у|στις|في|الساعة|"
    "ساعت|کو|בשעה|को|बजे|रोजी|এ|ರಂದು|அன்று|දින|เวลา|พ.ศ.|នៅម៉ោង",
    "unit": "uhr|uur|h|hrs|hs|horas|heures|o'clock|hod|ч|बजे|号|號",
    "zone": "z|utc|gmt|cet|cest|eet|eest|wet|west|bst|ist|idt|msk|jst|kst|hkt|sgt|pkt|pht|ict|npt|trt|wib|"
    "wita|wit|eat|cat|wat|sast",
}


def spell(text: str) -> str:
    """A phrase as the vocabulary holds it: its atoms, in lower case, with spaces between them."""
    return " ".join(_find_atoms(text.casefold()))


class Vocabulary:
    def __init__(self) -> None:
        table = msgspec.json.decode(TABLE.read_bytes(), type=dict[str, str])
        # By phrase: all the kinds that it has in some language.
        self.kinds: dict[str, str] = {}
        for name, letter in _KINDS.items():
            more = map(spell, _MORE[name].split("|")) if name in _MORE else ()
            for phrase in {*table[name].split("|"), *more}:
                self.kinds[phrase] = self.kinds.get(phrase, "") + letter
        self.atoms = frozenset(" ".join(self.kinds).split())
        # By its first two atoms: how many the longest phrase has.
        self.reach: dict[str, int] = {}
        for phrase in self.kinds:
            atoms = phrase.split()
            if len(atoms) > self.reach.get(opening := " ".join(atoms[:2]), 1):
                self.reach[opening] = len(atoms)


vocabulary = cache(Vocabulary)

"""The words that dates and times are written with, in every language that Unicode's CLDR covers."""

from collections import defaultdict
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
# What people and libraries write beyond the table: ordinal endings, "at", "o'clock", tzdata's abbreviations.
_MORE = {
    "month": "sept",
    "weekday": "tues|thur|thurs|周 天|星 期 天",
    "glue": "t|st|nd|rd|th|er|º|of|the|at|on|um|am|den|à|le|a las|a la|a les|el|às|alle|ore|alle ore|il|om|"
    "op|o|v|ve|ob|la|klo|kello|kl|kell|plkst|pukul|pada|jam|saat|lúc|ngày|nang|в|во|о|у|στις|في|الساعة|"
    "ساعت|בשעה|को|बजे|এ|เ ว ล า",
    "unit": "uhr|uur|h|hrs|hs|horas|heures|o clock|hod|ч|बजे|日|号|號",
    "zone": "z|utc|gmt|cet|cest|eet|eest|wet|west|bst|ist|idt|msk|jst|kst|hkt|sgt|pkt|pht|ict|npt|trt|wib|"
    "wita|wit|eat|cat|wat|sast",
}


def atoms(text: str) -> list[str]:
    return _find_atoms(text.casefold())


class Vocabulary:
    def __init__(self) -> None:
        table = msgspec.json.decode(TABLE.read_bytes(), type=dict[str, str])
        kinds: defaultdict[str, str] = defaultdict(str)
        for name, letter in _KINDS.items():
            for phrase in {*table[name].split("|"), *_MORE.get(name, "").split("|")} - {""}:
                kinds[phrase] += letter
        # By phrase, its atoms joined with spaces: all the kinds that it has in some language.
        self.kinds = dict(kinds)
        self.atoms = frozenset(" ".join(kinds).split())


vocabulary = cache(Vocabulary)

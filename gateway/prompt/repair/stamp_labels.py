"""What the words just before a stamp say that it is."""

import re

SENTENCE_BREAK = re.compile(r"\n|[.!?;|]\s|[。；]")

_CLAUSE_CHARS = 40
_NEAREST_WORDS = 5
# A label that has had its number, as in "Now 3 PM, bid 12.30", speaks for no other.
_CLAUSE_BREAK = re.compile(rf"{SENTENCE_BREAK.pattern}|\d\D{{0,4}},\s")
_TIME = re.compile(
    r"time|clock|\bnow|unix|epoch|stamp|\bts\b|zeit|uhr|heure|\bh?ora\b|tijd|\btid|klokk|klock|kello|"
    r"\bklo?\b|aika|pukul|waktu|\bjam\b|время|时间|時間|時刻|시간|시각",
    re.IGNORECASE,
)
# "The appointment is now 14:30" is no statement of the present.
_PRESENT = re.compile(
    r"(?:^\W*(?:now|it is|it's|the time)|[,:]\W*(?:now|it is|it's)"
    r"|(?:current|local)[ _]?(?:date\W*(?:and )?)?time)"
    r"(?: is)?(?: now)?\W*$",
    re.IGNORECASE,
)
_SOMETHING_ELSE = re.compile(
    r"\b(?:appointment|meeting|deadline|depart(?:s|ure)|arriv|expir|(?:re)?scheduled|"
    r"(?:due|until|after|before|eta|opens|closes|starts|ends|verse)\b)",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[^\W\d_]+")
_NAME_IN_A_SENTENCE = re.compile(r"[a-z] [A-Z][a-z]+ $")
_CHAPTER_AND_VERSE = re.compile(r"[1-9]:[1-9]\d?")


def clause_before(text: str, start: int, floor: int) -> str:
    """A stamp's own lead-in: from its sentence, or the line above if it opens one, and from `floor` on."""
    before = text[max(floor, start - _CLAUSE_CHARS) : start]
    words = before.rstrip()
    *earlier, clause = _CLAUSE_BREAK.split(words)
    if not earlier and floor and start - floor <= _CLAUSE_CHARS:
        # In "08:15 local time, bid 12.30" the label is the earlier stamp's.
        clause = clause.partition(",")[2] or clause.rpartition(" ")[2]
    return clause + before[len(words) :]


def names_a_time(clause: str) -> bool:
    return _TIME.search(clause) is not None


def names_the_present(clause: str) -> bool:
    return _PRESENT.search(clause) is not None


def names_something_else(clause: str, stamp: str) -> bool:
    # The line above, or a sentence that has ended, may be about anything.
    clause = SENTENCE_BREAK.split(clause)[-1]
    if names_the_present(clause):
        return False
    if (
        _NAME_IN_A_SENTENCE.search(clause)
        and _CHAPTER_AND_VERSE.fullmatch(stamp)
        and not names_a_time(clause)
    ):
        return True
    return _SOMETHING_ELSE.search(" ".join(_WORDS.findall(clause)[-_NEAREST_WORDS:])) is not None

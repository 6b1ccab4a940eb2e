"""Seeded filler text of a chosen length."""

import random

# Common enough to be one token each in most vocabularies.
_VOCABULARY = (
    "account add after again answer area bank before between book build call change check child city close "
    "code cost count country data day door early end field file find first follow form group hand help home "
    "house idea keep large last late learn letter level light line list long market money month move name "
    "near next night note number office open order page paper part people place plan point price read record "
    "report result right river road room run school second send service set small start state step story "
    "system table team test time town train value water week word work world write year"
)
_WORDS = _VOCABULARY.split()
_MARKER_WORDS = [word for word in _WORDS if len(word) == 4]


class Filler:
    def __init__(self, seed: str, tokens_per_word: float = 1.0) -> None:
        self._random = random.Random(seed)
        self._tokens_per_word = tokens_per_word

    def text(self, tokens: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=max(1, round(tokens / self._tokens_per_word))))


def marker() -> str:
    """A line that no earlier prompt began with, of the same length each time."""
    return f"Run {' '.join(random.SystemRandom().choices(_MARKER_WORDS, k=6))}."

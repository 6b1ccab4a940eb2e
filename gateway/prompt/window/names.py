"""Find the names and ids in a text: what a model can only copy, and so cannot use once the text is gone."""

from collections import Counter
from collections.abc import Callable, Iterable

import regex

# Past this, a result's names would not fit any budget.
_SCANNED_CHARS = 2**17
_MIN_CHARS, _MAX_CHARS = 5, 120
# Scripts without case write no spaces either, so their letters end a word.
_LETTER = r"[\w--\p{Lo}]"
_DELIMITED_FILE = r"(?<![\w./@-])/?\w++(?:[-/]\w++)*+\.[a-z]{1,4}+(?![\w./@-])"
_WORD = regex.compile(rf"({_DELIMITED_FILE}|/?{_LETTER}++(?:(?:[-./@]|://){_LETTER}++)*+)(\(?)", regex.V1)
_ESCAPE = regex.compile(r"\\(?:u(?![dD][89a-fA-F])([0-9a-fA-F]{4})|(/)|u[0-9a-fA-F]{4}|[nrt\\])")
_MEMBER = regex.compile(r'"(\w{1,40}+)": ?"?([^\s",\]}]++)')
_UNUSUAL = regex.compile(r"[\d_]|\p{Ll}\p{Lu}|^\p{Lu}+$")
_QUANTITY = regex.compile(r"\d+\.\d+")
_FILE = regex.compile(r"(?!self\.)[^.]{3,}\.[a-z]{1,4}")


def names_in(text: str) -> list[str]:
    """Identifiers, ids, paths and addresses, those that the text has most often first.

    A value of a JSON object comes as `key=value`, since a bare id does not say what it is the id of.
    """
    text = _ESCAPE.sub(_unescaped, text[:_SCANNED_CHARS])
    counts: Counter[str] = Counter()
    for (word, bracket), count in Counter(_WORD.findall(text)).items():
        if len(word) >= _MIN_CHARS:
            for name in _names_of(word, is_called=bool(bracket)):
                counts[name] += count
    members = reversed(_MEMBER.findall(text))
    keys = {value: key for key, value in members if value in counts}
    for key in keys.values():
        counts.pop(key, None)
    names = (name for name, _ in counts.most_common() if _MIN_CHARS <= len(name) <= _MAX_CHARS)
    return [f"{keys[name]}={name}" if name in keys else name for name in names]


def without_key(name: str) -> str:
    return name.rpartition("=")[2]


def _unescaped(escape: regex.Match[str]) -> str:
    """JSON's escapes, as far as names can hold what they stand for."""
    return chr(int(escape[1], 16)) if escape[1] else escape[2] or " "


def _names_of(word: str, is_called: bool) -> list[str]:
    is_path = "/" in word and ("." in word or word.count("/") > 1 or _UNUSUAL.search(word))
    if is_path or "@" in word or (_FILE.fullmatch(word) and not is_called):
        return [word]
    if _QUANTITY.fullmatch(word):
        return []
    # A version or an address is one name, and `a.b_c.d_e` in code is several.
    return [part for part in ([word] if word[0].isdigit() else word.split(".")) if _UNUSUAL.search(part)]


def first_that_fit(pieces: Iterable[str], max_tokens: int, count: Callable[[str], int]) -> list[str]:
    """Each is counted with a separator."""
    kept = []
    for piece in pieces:
        if (max_tokens := max_tokens - count(" " + piece)) < 0:
            break
        kept.append(piece)
    return kept

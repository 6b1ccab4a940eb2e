"""Shorten a text to a number of tokens, and say in it what is missing."""

from collections.abc import Callable
from functools import partial

from gateway.prompt.window.shorten_json import JsonShortener, compact_json

Count = Callable[[str], int]

_ADVICE = " Ask more narrowly to see them."
_TRIES = 6


def shorten_result(text: str, max_tokens: int, count: Count) -> str:
    if compact := compact_json(text):
        notice = f"Too long: parts of this result of {len(text):,} characters were left out.{_ADVICE}"
        return _fit(JsonShortener(compact, notice).shortened, len(compact), max_tokens, count)
    return _fit(partial(_start_and_end, text, _ADVICE), len(text), max_tokens, count)


def shorten_request(text: str, max_tokens: int, count: Count) -> str:
    return _fit(partial(_start_and_end, text, ""), len(text), max_tokens, count)


def _fit(shortened: Callable[[int], str], whole_size: int, max_tokens: int, count: Count) -> str:
    """Search for the largest size that fits. Tokens are near enough linear in size to guess each step."""
    best, fits, too_big = shortened(0), 0, whole_size + 1
    size = min(whole_size, max_tokens * 3)
    for _ in range(_TRIES):
        text = shortened(size)
        tokens = count(text)
        if tokens > max_tokens:
            too_big = size
        else:
            best, fits = text, size
            if size == whole_size or tokens > 0.9 * max_tokens:
                break
        size = min(whole_size, int(size * 0.95 * max_tokens / max(1, tokens)))
        if not fits < size < too_big:
            size = (fits + too_big) // 2
    return best


def _start_and_end(text: str, advice: str, chars: int) -> str:
    start, end = text[: chars - chars // 2], text[len(text) - chars // 2 :]
    # Cut at a line, unless that gives up more than half of the piece.
    if (line_end := start.rfind("\n")) >= len(start) // 2:
        start = start[:line_end]
    if 0 <= (line_end := end.find("\n")) <= len(end) // 2:
        end = end[line_end + 1 :]
    missing = len(text) - len(start) - len(end)
    return f"{start}\n[Too long: {missing:,} of {len(text):,} characters were left out here.{advice}]\n{end}"

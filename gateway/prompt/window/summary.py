"""What the model is told of the history that a cut removed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import msgspec

from gateway.prompt.window.names import first_that_fit, without_key

# What the block takes around a written summary.
FRAME_TOKENS = 48
_MAX_DRAFTS = 3
_EXTRACT_CHARS = 120
_LIST_HEADING = " The latest user requests among them began:"
_CALLS_HEADING = "\nTheir latest tool calls, which you can make again:"
_NAMES_HEADING = "\nNames in their results:"


@dataclass(frozen=True, slots=True)
class Written:
    """The summaries that a model has written for this history, by how many messages each covers."""

    texts: Mapping[int, str] = field(default_factory=dict)
    # Of the previous call: what its summary stood for, what a written one covered, and later drafts.
    summarised: bytes = b""
    covered: int = 0
    drafts: tuple[int, ...] = ()

    def choose(self, summarised: bytes, start: int) -> int:
        """Which to use, or 0. Between two cuts the choice stands, however late a better one arrives."""
        if summarised == self.summarised:
            return self.covered if self.covered in self.texts else 0
        return max((covered for covered in self.texts if covered <= start), default=0)

    def drafts_after(self, covered: int, start: int, next_start: int) -> tuple[int, ...]:
        """One draft is asked for each cut. One that missed its cut may still be the best at the next."""
        drafts = [draft for draft in self.drafts if draft > covered]
        if next_start > start and all(draft <= start for draft in drafts):
            drafts.append(next_start)
        return tuple(drafts[-_MAX_DRAFTS:])


def summary_block(
    removed_messages: int,
    written: str | None,
    requests_newest_first: Iterable[str],
    max_tokens: int,
    count: Callable[[str], int],
    calls: str = "",
) -> str:
    """The written summary if there is one, and the start of each other removed request that fits.

    It quotes no assistant text: alone, that would pass for fact. `calls` has a budget of its own.
    """
    opening = f"<removed_history>\n{removed_messages:,} earlier messages were removed here to make room."
    if written:
        opening += f" A model summarised them, perhaps with mistakes: {_fenced_in(written)}"
    closing = "\n</removed_history>"
    lines: list[str] = []
    tokens = count(opening + _LIST_HEADING + closing)
    for request in requests_newest_first:
        line = f"\n- {_fenced_in(_start_of(request))}"
        tokens += count(line)
        if tokens > max_tokens:
            break
        lines.append(line)
    return opening + (_LIST_HEADING if lines else "") + "".join(reversed(lines)) + calls + closing


def calls_section(
    calls_newest_first: Iterable[str],
    names_newest_first: Sequence[Sequence[str]],
    max_tokens: int,
    count: Callable[[str], int],
) -> str:
    """The dropped calls, and the names that each of their results introduced, as far as they fit."""
    if not max_tokens:
        return ""
    max_tokens -= count(_CALLS_HEADING + _NAMES_HEADING)
    lines = ("\n- " + _start_of(call).replace("<", "\\u003c") for call in calls_newest_first)
    listed = "".join(reversed(first_that_fit(lines, max_tokens // 2, count)))
    # A long result must not crowd out the others, so each gives its first name, then its second.
    interleaved = (name for names in zip_longest(*names_newest_first) for name in names if name)
    names = first_that_fit(
        (n for n in interleaved if without_key(n) not in listed), max_tokens - count(listed), count
    )
    return (listed and _CALLS_HEADING + listed) + (" ".join([_NAMES_HEADING, *names]) if names else "")


def _start_of(whole: str) -> str:
    text = " ".join(whole.strip()[: 8 * _EXTRACT_CHARS].split())
    return text if len(text) <= _EXTRACT_CHARS else text[:_EXTRACT_CHARS] + "..."


def _fenced_in(text: str) -> str:
    # Quoted and escaped, so that the text cannot close the block.
    return msgspec.json.encode(text).decode().replace("</", "<\\/")


def placeholder(chars: int, names: Sequence[str]) -> str:
    notice = f"[{chars:,} characters were removed to make room. Call the tool again to see them."
    return " ".join([notice, "Names in them:", *names]) + "]" if names else notice + "]"

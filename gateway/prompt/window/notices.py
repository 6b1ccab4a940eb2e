"""What stands in for the messages that a cut removed. Each text depends on the history up to them alone."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from gateway.prompt.memo import Memo
from gateway.prompt.transcript import Transcript
from gateway.prompt.window.fold import Window
from gateway.prompt.window.limits import Limits
from gateway.prompt.window.names import first_that_fit, names_in, without_key
from gateway.prompt.window.shorten import Count
from gateway.prompt.window.summary import calls_section, placeholder, summary_block
from gateway.protocol.message import parse_message

# A text, and its tokens.
Counted = tuple[str, int]


def notice_memo(max_bytes: int) -> Memo[Counted]:
    return Memo(max_bytes, lambda kept: sys.getsizeof(kept[0]))


class Notices:
    """For one request."""

    def __init__(self, transcript: Transcript, limits: Limits, count: Count, memo: Memo[Counted]) -> None:
        self._transcript, self._limits, self._count, self._memo = transcript, limits, count, memo
        # For each message so far, the names that no earlier one had.
        self._introduced: list[list[str]] = []
        self._seen: set[str] = set()

    def placeholder(self, index: int) -> Counted:
        message = self._transcript.history[index]
        max_tokens = self._limits.names_tokens(message.text_tokens)

        def write() -> Counted:
            text = placeholder(message.chars, first_that_fit(self._names(index), max_tokens, self._count))
            return text, self._count(text)

        return self._memo.get(
            (self._transcript.chain[index], message.chars, max_tokens), write, message.chars
        )

    def summary(self, key: bytes, window: Window, written: str | None, covered: int) -> Counted:
        """`key` stands for the dropped messages, and `written` covers the history's first `covered`."""
        dropped = [index for index in range(window.start) if index not in window.pinned]
        summary_tokens, calls_tokens = window.summary_tokens, window.calls_tokens
        history, raws = self._transcript.history, self._transcript.raw_history

        def write() -> Counted:
            requests = (
                parse_message(raws[index]).text
                for index in reversed(dropped)
                if history[index].role == "user" and index >= covered
            )
            section = calls_section(self._calls(dropped), self._found(dropped), calls_tokens, self._count)
            text = summary_block(len(dropped), written, requests, summary_tokens, self._count, section)
            return text, self._count(text)

        terms = (key, written, summary_tokens, calls_tokens)
        return self._memo.get(terms, write, sum([len(raws[index]) for index in dropped]))

    def _calls(self, dropped: Sequence[int]) -> Iterator[str]:
        for index in reversed(dropped):
            if self._transcript.history[index].call_ids:
                calls = parse_message(self._transcript.raw_history[index]).calls
                yield from (call.function.spelled() for call in reversed(calls))

    def _found(self, dropped: Iterable[int]) -> list[list[str]]:
        results = [index for index in dropped if self._transcript.history[index].role == "tool"]
        return [self._names(index) for index in reversed(results)]

    def _names(self, index: int) -> list[str]:
        transcript = self._transcript
        for position in range(len(self._introduced), index + 1):
            message, names = transcript.history[position], []
            if message.role == "tool":
                key, find = (transcript.prefix_keys.seed, message.digest), partial(self._find, position)
                names = self._memo.get(key, find, message.chars)[0].split()
            self._introduced.append([name for name in names if without_key(name) not in self._seen])
            self._seen.update(map(without_key, names))
        return self._introduced[index]

    def _find(self, index: int) -> Counted:
        return " ".join(names_in(parse_message(self._transcript.raw_history[index]).text.strip())), 0

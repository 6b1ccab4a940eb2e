"""Translate a history in runs of entries, and remember each run, since a client sends it on every call."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway.prompt.effort import spend
from gateway.prompt.memo import Memo
from gateway.protocol.chat import HistoryWriter
from gateway.protocol.places import Origin

# Adds a dialect's entries to a history. It takes the first one's place in the request, for its errors.
Writer = Callable[[HistoryWriter, Sequence[Raw], int], None]

# Those after the last whole run are translated on every call.
RUN_ENTRIES = 24


class _Run(NamedTuple):
    entries: int
    messages: list[Raw]
    ignored: set[str]


# The encoder leaves up to half as much again unused.
_runs: Memo[_Run] = Memo(64 * 2**20, lambda run: sum(100 + len(raw) * 3 // 2 for raw in run.messages))


class _Span(NamedTuple):
    """The entries that a run was translated from, and the position of its first message."""

    start: int
    stop: int
    message: int


class TranslatedHistory:
    def __init__(self, tenant: str, write: Writer, entries: Sequence[Raw], first: int) -> None:
        self._write, self._entries, self._first = write, entries, first
        self.messages: list[Raw] = []
        self.ignored: set[str] = set()
        self._spans: list[_Span] = []
        start, length = 0, RUN_ENTRIES
        while start + length < len(entries):
            text = b",".join(some := entries[start : start + length])
            # With the tenant, so that none can time what another has sent.
            key = tenant, write, xxh3_128_digest(text)
            run = _runs.get(key, partial(_settled, write, some, first + start), len(text))
            self._add(run, start, start + length)
            # One message can be made of more entries than a run has.
            start, length = start + run.entries, RUN_ENTRIES if run.entries else 2 * length
        spend(sum(map(len, entries[start:])))
        write(history := HistoryWriter(), entries[start:], first + start)
        self._add(_Run(len(entries) - start, history.messages(), history.ignored), start, len(entries))

    def origin(self, message: int) -> Origin:
        """Origins are not remembered, so this translates the message's run again."""
        span = self._spans[bisect_right(self._spans, message, key=lambda span: span.message) - 1]
        self._write(
            history := HistoryWriter(), self._entries[span.start : span.stop], self._first + span.start
        )
        return history.origins()[message - span.message]

    def _add(self, run: _Run, start: int, stop: int) -> None:
        self._spans.append(_Span(start, stop, len(self.messages)))
        self.messages += run.messages
        self.ignored |= run.ignored


def _settled(write: Writer, entries: Sequence[Raw], first: int) -> _Run:
    write(history := HistoryWriter(), entries, first)
    return _Run(history.settled_entries, history.messages()[: history.settled_messages], history.ignored)

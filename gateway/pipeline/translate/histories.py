"""Translate a history in runs of entries, and remember each run, since a client sends it on every call."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway.prompt.effort import spend
from gateway.prompt.memo import Memo
from gateway.protocol.chat import HistoryWriter, ModelSupport, Setting
from gateway.protocol.places import Origin
from gateway.protocol.tools import Tool, ToolChange

# Adds a dialect's entries to a history. It takes the first one's place in the request, for its errors.
Writer = Callable[[HistoryWriter, Sequence[Raw], int], None]

# Those after the last whole run are translated on every call.
RUN_ENTRIES = 24


class _Run(NamedTuple):
    entries: int
    messages: list[Raw]
    ignored: set[str]
    # Their places are those of the request that first had the run.
    changes: list[ToolChange | Setting]
    unreadable_parts: int
    # What the changes keep in memory.
    held_bytes: int


# The encoder leaves up to half as much again unused.
_runs: Memo[_Run] = Memo(
    64 * 2**20, lambda run: run.held_bytes + sum(100 + len(raw) * 3 // 2 for raw in run.messages)
)


class _Span(NamedTuple):
    """The entries that a run was translated from, and the position of its first message."""

    start: int
    stop: int
    message: int
    run: _Run


class TranslatedHistory:
    def __init__(
        self,
        tenant: str,
        write: Writer,
        entries: Sequence[Raw],
        first: int,
        support: ModelSupport,
        deferred: Mapping[str, Tool],
    ) -> None:
        self._write, self._entries, self._first = write, entries, first
        self._support, self._deferred = support, deferred
        self.messages: list[Raw] = []
        self.ignored: set[str] = set()
        self.changes: list[ToolChange | Setting] = []
        self.unreadable_parts = 0
        self._spans: list[_Span] = []
        # With the tenant, so that none can time what another has sent.
        terms = (
            tenant,
            write,
            support,
            xxh3_128_digest(b"".join([tool.written for tool in deferred.values()])),
        )
        start, length = 0, RUN_ENTRIES
        while (stop := start + length) < len(entries):
            text = b",".join(entries[start:stop])
            run = _runs.get((terms, xxh3_128_digest(text)), partial(self._settled, start, stop), len(text))
            self._add(run, start, stop)
            # One message can be made of more entries than a run has.
            start, length = start + run.entries, RUN_ENTRIES if run.entries else 2 * length
        spend(sum(map(len, entries[start:])))
        end = self._written(start, len(entries))
        if refusal := end.refusal():
            raise refusal
        messages = end.messages()
        run = _Run(0, messages, end.ignored, end.changes, end.unreadable_parts(len(messages)), 0)
        self._add(run, start, len(entries))

    def origin(self, message: int) -> Origin:
        """Origins are not remembered, so this translates the message's run again."""
        span = self._spans[bisect_right(self._spans, message, key=lambda span: span.message) - 1]
        return self._written(span.start, span.stop).origins()[message - span.message]

    def placed(self, tool: Tool) -> Tool:
        """With its place in this request, if a remembered run defined it."""
        for span in self._spans:
            for index, each in enumerate(_defined(span.run.changes)):
                if each is tool:
                    return list(_defined(self._written(span.start, span.stop).changes))[index]
        return tool

    def _add(self, run: _Run, start: int, stop: int) -> None:
        self._spans.append(_Span(start, stop, len(self.messages), run))
        self.messages += run.messages
        self.ignored |= run.ignored
        self.changes += run.changes
        self.unreadable_parts += run.unreadable_parts

    def _written(self, start: int, stop: int, entries: Sequence[Raw] = ()) -> HistoryWriter:
        history = HistoryWriter(self._support, self._deferred)
        self._write(history, entries or self._entries[start:stop], self._first + start)
        return history

    def _settled(self, start: int, stop: int) -> _Run:
        history, held_bytes = self._written(start, stop), 0
        if history.settled_changes:
            # A change refers to the bytes that it was read from, and must not keep the whole request.
            entries = [entry.copy() for entry in self._entries[start:stop]]
            history, held_bytes = self._written(start, stop, entries), 3 * sum(map(len, entries))
        count = history.settled_messages
        return _Run(
            entries=history.settled_entries,
            messages=history.messages()[:count],
            ignored=history.ignored,
            changes=history.changes[: history.settled_changes],
            unreadable_parts=history.unreadable_parts(count),
            held_bytes=held_bytes,
        )


def _defined(changes: Sequence[ToolChange | Setting]) -> Iterator[Tool]:
    added = (each for change in changes if isinstance(change, ToolChange) for each in change.added)
    return (each for each in added if isinstance(each, Tool))

"""Translate a history in runs of entries, and remember each run, since a client sends it on every call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway.prompt.effort import spend
from gateway.prompt.memo import Memo
from gateway.protocol.chat import HistoryWriter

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


def translate(tenant: str, write: Writer, entries: Sequence[Raw], first: int, ignored: set[str]) -> list[Raw]:
    messages: list[Raw] = []
    start, length = 0, RUN_ENTRIES
    while start + length < len(entries):
        text = b",".join(some := entries[start : start + length])
        # With the tenant, so that none can time what another has sent.
        key = tenant, write, xxh3_128_digest(text)
        run = _runs.get(key, partial(_settled, write, some, first + start), len(text))
        messages += run.messages
        ignored |= run.ignored
        # One message can be made of more entries than a run has.
        start, length = start + run.entries, RUN_ENTRIES if run.entries else 2 * length
    spend(sum(map(len, entries[start:])))
    write(history := HistoryWriter(), entries[start:], first + start)
    ignored |= history.ignored
    return messages + history.messages()


def _settled(write: Writer, entries: Sequence[Raw], first: int) -> _Run:
    write(history := HistoryWriter(), entries, first)
    return _Run(history.settled_entries, history.messages()[: history.settled_messages], history.ignored)

"""Store calls, and add them to every rollup in the same transaction, so that the two always agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import add, attrgetter
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, Table, bindparam, select

from gateway.store import ledger_tables as tables
from gateway.store.entry import Entry
from gateway.store.ledger_tables import BRIEF_MEASURES, DAY_S, FIELDS, HOUR_S, MEASURES
from gateway.store.sql import chunks, put

K = TypeVar("K")
Sums = list[float]

_row = attrgetter(*FIELDS)
_measures = attrgetter(*MEASURES[1:])
_brief_measures = attrgetter(*BRIEF_MEASURES[1:])
_BRIEF_POSITIONS = [MEASURES.index(name) for name in BRIEF_MEASURES]
_METERED = BRIEF_MEASURES.index("metered_calls")
_traits = attrgetter(
    "tenant",
    "model",
    "kind",
    "outcome",
    "cause",
    "guard",
    "estimated",
    "policy",
    "is_shortened",
    "task",
    "key",
)
_time = attrgetter("at_s")


def add_calls(connection: Connection, entries: Sequence[Entry]) -> None:
    """The entries must be clean, and the transaction must be the only one that writes to the ledger."""
    entries = sorted(entries, key=_time)
    put(connection, tables.calls, map(_row, entries))
    _add_periods(connection, entries)
    _add_misses(connection, [e for e in entries if e.cause and e.cause != "cold"])
    _add_heads(connection, [e for e in entries if e.head and e.head_tokens and e.input_tokens])
    _add_turns(connection, [e for e in entries if e.conversation and e.turn and e.kind == "client"])
    _add_conversations(connection, [e for e in entries if e.conversation])


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], K]) -> dict[K, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def _sums(entries: Sequence[Entry], measures: Callable[[Entry], Any] = _brief_measures) -> Sums:
    if len(entries) == 1:
        return [1, *[value or 0 for value in measures(entries[0])]]
    return [
        len(entries),
        *(sum(filter(None, column)) for column in zip(*map(measures, entries), strict=True)),
    ]


def _plus(first: Sequence[float] | None, second: Sums) -> Sums:
    return list(map(add, first, second)) if first else second


def _cell(entry: Entry) -> tuple[int, str, str]:
    return int(entry.at_s // DAY_S), entry.tenant or "", entry.model or ""


def _facets(entry: Entry) -> Iterable[tuple[str, str]]:
    yield from (("all", ""), ("cause", entry.cause or ""))
    if entry.kind != "client":
        yield "kind", entry.kind
    if entry.key:
        yield "key", entry.key
    if entry.task:
        yield "task", entry.task
    if entry.outcome != "ok":
        yield "outcome", entry.outcome
    if entry.guard:
        yield "guard", entry.guard
    if entry.estimated:
        yield "estimated", ""
    if entry.would_save_tokens is not None:
        yield "observed", ""
    if entry.is_shortened:
        yield "shortened", entry.policy or ""


def _add_periods(connection: Connection, entries: Sequence[Entry]) -> None:
    days: dict[tuple[Any, ...], Sums] = {}
    hours: dict[tuple[Any, ...], Sums] = {}
    alike = _grouped(entries, lambda e: (int(e.at_s // HOUR_S), e.would_save_tokens is None, _traits(e)))
    for (hour, *_), group in alike.items():
        sums, cell = _sums(group, _measures), _cell(group[0])
        key = (hour, *cell[1:])
        hours[key] = _plus(hours.get(key), [sums[position] for position in _BRIEF_POSITIONS])
        for facet, value in _facets(group[0]):
            days[facet, *cell, value] = _plus(days.get((facet, *cell, value)), sums)
    put(connection, tables.days, ((*key, *sums) for key, sums in days.items()), MEASURES)
    put(connection, tables.hours, ((*key, *sums) for key, sums in hours.items()), MEASURES)


def _add_misses(connection: Connection, entries: Sequence[Entry]) -> None:
    lost = attrgetter("lost_tokens", "lost_s")
    groups = _grouped(entries, lambda e: (e.cause, e.place or "", *_cell(e)))
    stored, rows = _stored_worst(connection, groups), []
    for key, group in groups.items():
        losses = [(e.lost_s or 0.0, e.lost_tokens, e.conversation) for e in group if e.conversation]
        worst = max([stored.get(key, (0.0, 0, "")), *losses])
        rows.append((*key, *_sums(group, lost), group[-1].conversation or "", *worst))
    put(connection, tables.misses, rows, MEASURES)


def _stored_worst(connection: Connection, keys: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], Any]:
    """By the key of a row of misses, its costliest call so far. It may give more rows than were asked for."""
    key, found = list(tables.misses.primary_key), dict[tuple[Any, ...], Any]()
    query = select(*key, *tables.misses.c["worst_s", "worst_tokens", "worst"])
    for chunk in chunks(list(keys)):
        # SQLite would read the whole table for a list of whole keys.
        among = (column.in_({each[n] for each in chunk}) for n, column in enumerate(key))
        found |= {row[: len(key)]: row[len(key) :] for row in connection.execute(query.where(*among))}
    return found


def _add_heads(connection: Connection, entries: Sequence[Entry]) -> None:
    groups = _grouped(entries, lambda e: (e.head, _cell(e)))
    rows = (
        (head, tenant, model, day, len(group), sum(min(e.head_tokens, e.input_tokens) for e in group))
        for (head, (day, tenant, model)), group in groups.items()
    )
    put(connection, tables.heads, rows, MEASURES)


def _add_turns(connection: Connection, entries: Sequence[Entry]) -> None:
    groups = _grouped(entries, lambda e: (e.conversation, e.tenant or "", e.turn))
    earliest = min((entry.turn or 0 for entry in entries), default=0)
    stored = _stored(connection, tables.turns, groups, tables.turns.c.turn >= earliest)
    rows, turns_by_rounds, metered = [], Counter[tuple[Any, ...]](), Counter[tuple[Any, ...]]()
    for key, group in groups.items():
        old, sums = stored.get(key), _sums(group)
        day, model, last_s = _filing(old, group[-1])
        # The highest round, since tries of one round are several rows.
        rounds = max(1, *(entry.round or 0 for entry in group))
        if old:
            rounds, sums = max(rounds, old.rounds), _plus(old[-len(sums) :], sums)
            turns_by_rounds[old.rounds, old.day, old.tenant, old.model] -= 1
            metered[old.rounds, old.day, old.tenant, old.model] -= bool(old.metered_calls)
        turns_by_rounds[rounds, day, key[1], model] += 1
        metered[rounds, day, key[1], model] += bool(sums[_METERED])
        rows.append((*key, day, model, last_s, rounds, *sums))
    put(connection, tables.turns, rows)
    changes = ((*key, n, metered[key]) for key, n in turns_by_rounds.items() if n or metered[key])
    put(connection, tables.rounds, changes, ["turns", "metered_turns"])


def _add_conversations(connection: Connection, entries: Sequence[Entry]) -> None:
    groups = _grouped(entries, lambda e: (e.conversation, e.tenant or ""))
    stored = _stored(connection, tables.conversations, groups)
    rows: list[tuple[Any, ...]] = []
    names: list[tuple[Any, ...]] = []
    for key, group in groups.items():
        old, sums = stored.get(key), _sums(group)
        day, model, last_s = _filing(old, group[-1])
        first_s, turns = group[0].at_s, max(entry.turn or 0 for entry in group)
        given = [entry.name for entry in group if entry.name]
        name = given[-1] if given else old.name if old else ""
        if old:
            first_s, turns = min(first_s, old.first_s), max(turns, old.turns)
            sums = _plus(old[-len(sums) :], sums)
        rows.append((*key, day, model, last_s, first_s, name, turns, *sums))
        names.extend((name, key[1], key[0], last_s) for name in set(given))
    put(connection, tables.conversations, rows)
    put(connection, tables.names, names)


def _filing(old: Row[Any] | None, latest: Entry) -> tuple[int, str, float]:
    if old and old.last_s > latest.at_s:
        return old.day, old.model, old.last_s
    return int(latest.at_s // DAY_S), latest.model or "", latest.at_s


def _stored(
    connection: Connection, table: Table, keys: Iterable[tuple[Any, ...]], *conditions: ColumnElement[bool]
) -> dict[tuple[Any, ...], Row[Any]]:
    """The rows of these keys' conversations, by key."""
    named = table.c.conversation.in_(bindparam("named", expanding=True))
    query, width = select(table).where(named, *conditions), len(table.primary_key)
    return {
        row[:width]: row
        for chunk in chunks(sorted({key[0] for key in keys}))
        for row in connection.execute(query, {"named": chunk}).all()
    }

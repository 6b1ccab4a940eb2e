"""Sum a rollup by any of tenant, key, model, day, month and cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, select

from gateway.ledger.reports.scope import Report, date_of, sums
from gateway.store.ledger_tables import is_fractional

Group = tuple[str, ...]

DIMENSIONS = ("tenant", "key", "model", "day", "month", "cause")
# These are values of a facet, and no column of their own, so two cannot be crossed.
FACETS = ("key", "cause")


def dimensions(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not set(names) <= set(DIMENSIONS):
        raise ValueError(f"`by` must be one of {', '.join(DIMENSIONS)}, or several with commas between")
    if set(FACETS) <= set(names):
        raise ValueError("`by` can have key or cause, but not both")
    return names


def zeros(measures: Iterable[str]) -> Report:
    return {name: 0.0 if is_fractional(name) else 0 for name in measures}


def summed(
    connection: Connection,
    table: Table,
    by: Sequence[str],
    measures: Sequence[str],
    conditions: Iterable[ColumnElement[bool]],
) -> dict[Group, Report]:
    """`by` may also name other columns of the table."""
    columns = [table.c["day" if name == "month" else "value" if name in FACETS else name] for name in by]
    query = select(*sums(table, measures), *(each.label(None) for each in columns)).where(*conditions)
    found: dict[Group, Report] = defaultdict(lambda: zeros(measures))
    for row in connection.execute(query.group_by(*columns)):
        group = found[tuple(_values(by, row[len(measures) :]))]
        for name, value in zip(measures, row, strict=False):
            group[name] += value or 0
    return dict(found)


def _values(by: Sequence[str], stored: Sequence[Any]) -> Iterator[Any]:
    for name, value in zip(by, stored, strict=True):
        yield date_of(value) if name == "day" else date_of(value)[:7] if name == "month" else value

"""Which calls a report covers, and the pieces that its queries share."""

import re
import time
from collections.abc import Iterable, Mapping
from datetime import date
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta, Struct
from sqlalchemy import BigInteger, ColumnElement, Connection, Row, Table, cast, func, select

from gateway.ledger.clean import clean_text
from gateway.store.ledger_tables import DAY_S, GPU_SECONDS, days, is_fractional

Report = dict[str, Any]
Limit = Annotated[int, Meta(ge=1, le=100)]

_EPOCH = date(1970, 1, 1).toordinal()
_NAMES = ("tenant", "model", "cause", "place", "name", "conversation", "key")


class Scope(Struct, forbid_unknown_fields=True, dict=True):
    tenant: str | None = None
    model: str | None = None
    # Days in UTC, both included: `2027-01-31`, or `7d` for seven days ago.
    since: str | None = None
    until: str | None = None

    def __post_init__(self) -> None:
        first, last = self.first_day, self.last_day
        if first is not None and last is not None and first > last:
            raise ValueError("`since` is later than `until`")

    @cached_property
    def first_day(self) -> int | None:
        return _day("since", self.since)

    @cached_property
    def last_day(self) -> int | None:
        return _day("until", self.until)

    def of(self, table: Table) -> list[ColumnElement[bool]]:
        """The conditions on a rollup's rows."""
        names = {"tenant": self.tenant, "model": self.model}
        conditions = [table.c[key] == clean_text(name) for key, name in names.items() if name is not None]
        period, per_day = (table.c.hour, 24) if "hour" in table.c else (table.c.day, 1)
        if self.first_day is not None:
            conditions.append(period >= self.first_day * per_day)
        if self.last_day is not None:
            conditions.append(period < (self.last_day + 1) * per_day)
        return conditions

    def shown(self) -> Report:
        since, until = (None if day is None else date_of(day) for day in (self.first_day, self.last_day))
        return {"tenant": self.tenant, "model": self.model, "since": since, "until": until}


def _day(parameter: str, text: str | None) -> int | None:
    if text is None:
        return None
    if re.fullmatch(r"[0-9]{1,5}d", text):
        return int(time.time() // DAY_S) - int(text[:-1])
    try:
        return date.fromisoformat(text).toordinal() - _EPOCH
    except ValueError:
        raise ValueError(f"`{parameter}` must be a day: 2027-01-31, or 7d for seven days ago") from None


def date_of(day: int) -> str:
    return date.fromordinal(day + _EPOCH).isoformat()


def sums(table: Table, names: Iterable[str]) -> list[ColumnElement[Any]]:
    # PostgreSQL sums integers as decimals.
    totals = {name: func.sum(table.c[name]) for name in names}
    return [
        (total if is_fractional(name) else cast(total, BigInteger)).label(name)
        for name, total in totals.items()
    ]


def shown(row: Row[*tuple[Any, ...]] | Mapping[str, Any]) -> Report:
    """A rollup's row as JSON has it. What is not known is None, and never 0."""
    values = row if isinstance(row, Mapping) else row._asdict()
    report = {name: _shown(name, value) for name, value in values.items()}
    if report.get("metered_calls") == 0 and report["calls"]:
        report |= dict.fromkeys((*GPU_SECONDS, "cost"))
    elif report.get("unpriced_gpu_s") and not values["cost"]:
        report["cost"] = None
    return report


def _shown(name: str, value: Any) -> Any:
    if name == "day" and isinstance(value, int):
        return date_of(value)
    if isinstance(value, float):
        # A short call costs millionths.
        return round(value, 9 if name == "cost" else 6)
    return (value or None) if name in _NAMES else value


def greatest(connection: Connection, table: Table, by: str, scope: Scope, limit: int) -> list[Report]:
    """The rows with the most of `by`, at the cost of an index lookup for each day, tenant and model.

    One index on `by` alone would be read to its end for a tenant whose rows are all small.
    """
    cell = ("day", "tenant", "model")
    best = select(func.max(table.c[by])).where(*(table.c[name] == days.c[name] for name in cell))
    cells = select(*days.c[cell], best.scalar_subquery().label("best"))
    ranked = cells.where(days.c.facet == "all", *scope.of(days)).order_by(
        cells.selected_columns.best.desc().nulls_last()
    )
    top = select(table).order_by(table.c[by].desc()).limit(limit)
    rows = [
        row
        for key in connection.execute(ranked.limit(limit)).all()
        for row in connection.execute(top.where(*(table.c[name] == getattr(key, name) for name in cell)))
    ]
    return [shown(row) for row in sorted(rows, key=lambda row: getattr(row, by), reverse=True)[:limit]]

"""The reports behind the console's first page."""

import time
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import ColumnCollection, ColumnElement, Connection, func, select

from gateway.ledger.clean import clean_text
from gateway.ledger.reports.scope import Limit, Report, Scope, greatest, shown, sums
from gateway.misses.causes import CAUSES, Cause
from gateway.store import ledger_tables as tables
from gateway.store.ledger_tables import BRIEF_MEASURES, DAY_S, HOUR_S, calls, days, hours, misses

# A client may leave, and after a try that is `retried` the next has a row of its own.
NOT_FAILED = ("ok", "stopped", "retried")
_EXAMPLES = 3
_LOSS = ("calls", "lost_tokens", "lost_s")


def explained(cause: Cause | None) -> Report:
    # A newer gateway on the same database may know more causes.
    return CAUSES[cause]._asdict() if cause in CAUSES else {"party": None, "remedy": None}


def failures(connection: Connection, scope: Scope) -> list[Report]:
    """Calls that ended in an error, by error and tenant, most first."""
    key = days.c.value.label("outcome"), days.c.tenant
    query = select(*key, *sums(days, ["calls"])).group_by(*key)
    query = query.where(days.c.facet == "outcome", days.c.value.not_in(NOT_FAILED), *scope.of(days))
    return [
        shown(row) for row in connection.execute(query.order_by(query.selected_columns.calls.desc(), *key))
    ]


class Series(Scope):
    step: Literal["hour", "day"] = "day"

    def answer(self, connection: Connection) -> Report:
        """A period without calls has no point."""
        table, step_s = (hours, HOUR_S) if self.step == "hour" else (days, DAY_S)
        period = table.c[self.step]
        query = select((period * step_s).label("at_s"), *sums(table, BRIEF_MEASURES)).where(*self.of(table))
        if table is days:
            query = query.where(days.c.facet == "all")
        points = [shown(row) for row in connection.execute(query.group_by(period).order_by(period))]
        return {"scope": self.shown(), "step_s": step_s, "points": points}


class Misses(Scope):
    limit: Limit = 10

    def answer(self, connection: Connection) -> Report:
        key = misses.c["cause", "place"]
        query = select(*key, *sums(misses, _LOSS)).where(*self.of(misses))
        order = *_costliest(query.selected_columns), *key
        ranked = [
            shown(row) | explained(row.cause) | self._culprits(connection, row.cause, row.place)
            for row in connection.execute(query.group_by(*key).order_by(*order).limit(self.limit)).all()
        ]
        return {"scope": self.shown(), "misses": ranked}

    def _culprits(self, connection: Connection, cause: str, place: str) -> Report:
        """The tenants that lost most, each with the conversation of its costliest call."""
        kind = misses.c.cause == cause, misses.c.place == place, *self.of(misses)
        query = select(misses.c.tenant, *sums(misses, _LOSS)).where(*kind).group_by(misses.c.tenant)
        tenants = connection.execute(
            query.order_by(*_costliest(query.selected_columns), misses.c.tenant)
        ).all()
        # A row that an older gateway wrote names only its latest conversation.
        example = func.coalesce(func.nullif(misses.c.worst, ""), misses.c.conversation)
        order = misses.c.worst_s.desc(), misses.c.worst_tokens.desc(), *_costliest(misses.c)
        worst = select(example).where(*kind, example != "").order_by(*order, misses.c.day.desc()).limit(1)
        examples = [
            shown(row) | {"conversation": connection.scalar(worst.where(misses.c.tenant == row.tenant))}
            for row in tenants[:_EXAMPLES]
        ]
        # The rollup names each day's latest conversation, whose calls have the time.
        last_day = select(func.max(misses.c.day)).where(*kind).correlate(None).scalar_subquery()
        latest = select(misses.c.conversation).where(*kind, misses.c.day == last_day)
        last_s = select(func.max(calls.c.at_s)).where(
            calls.c.conversation.in_(latest),
            calls.c.cause == cause,
            func.coalesce(calls.c.place, "") == place,
            calls.c.at_s < (last_day + 1) * DAY_S,
            *([] if self.tenant is None else [calls.c.tenant == clean_text(self.tenant)]),
        )
        return {"tenants": len(tenants), "examples": examples, "last_s": connection.scalar(last_s)}


def _costliest(columns: ColumnCollection[str, Any]) -> list[ColumnElement[Any]]:
    return [columns.lost_s.desc(), columns.lost_tokens.desc()]


class Conversations(Scope):
    order: Literal["recent", "heaviest"] = "recent"
    limit: Limit = 10

    def answer(self, connection: Connection) -> Report:
        by = "last_s" if self.order == "recent" else "input_tokens"
        rows = greatest(connection, tables.conversations, by, self, self.limit)
        return {"scope": self.shown(), "conversations": rows}


class ReplicaUsage(Struct, forbid_unknown_fields=True):
    def answer(self, connection: Connection) -> Report:
        """Of the last hour."""
        now_s = time.time()
        measures = func.count().label("calls"), *sums(calls, ["input_tokens", "cached_tokens"])
        is_recent = calls.c.at_s.between(now_s - HOUR_S, now_s + HOUR_S)
        query = select(calls.c.replica, *measures).where(is_recent, calls.c.replica.is_not(None))
        rows = connection.execute(query.group_by(calls.c.replica).order_by(calls.c.replica))
        return {"since_s": now_s - HOUR_S, "replicas": [shown(row) for row in rows]}

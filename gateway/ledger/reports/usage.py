"""Who read and wrote how much, and what it cost. Every figure comes from a rollup."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from sqlalchemy import Connection, select

from gateway.ledger.reports.scope import Limit, Report, Scope, greatest, shown, sums
from gateway.store import ledger_tables as tables
from gateway.store.ledger_tables import MEASURES, days, heads

# Calls that are counted apart in each group, by the facet that holds them.
_APART = {
    "kind": "own_calls",
    "estimated": "estimated_calls",
    "guard": "guarded_calls",
    "shortened": "shortened_calls",
}
_NOTHING = {name: 0.0 if name.endswith("_s") else 0 for name in MEASURES}


class UsageReport(Scope):
    by: Literal["tenant", "model", "day", "cause"] = "tenant"
    limit: Limit = 5

    def answer(self, connection: Connection) -> Report:
        facets = self._facets(connection)
        rounds = self._rounds(connection)
        total = facets["all"].get("", _NOTHING) | _round_figures(sum(rounds.values(), Counter()))
        total |= {
            name: sum(part["calls"] for part in facets[facet].values()) for facet, name in _APART.items()
        }
        return {
            "scope": self.shown(),
            "by": self.by,
            "total": total,
            "groups": self._causes(connection) if self.by == "cause" else self._groups(connection, rounds),
            "own_work": {kind: facets["kind"].get(kind, _NOTHING) for kind in ("summary", "warm")},
            "estimated": facets["estimated"].get("", _NOTHING),
            "observed": facets["observed"].get("", _NOTHING),
            "shortened": facets["shortened"],
            "tasks": facets["task"],
            "outcomes": {outcome: part["calls"] for outcome, part in facets["outcome"].items()},
            "guards": {guard: part["calls"] for guard, part in facets["guard"].items()},
            "heaviest_turns": greatest(connection, tables.turns, "input_tokens", self, self.limit),
            "largest_heads": self._heads(connection, total["input_tokens"]),
        }

    def _facets(self, connection: Connection) -> Mapping[str, dict[str, Report]]:
        """By facet and value, the sums."""
        query = select(days.c.facet, days.c.value, *sums(days, MEASURES)).group_by(days.c.facet, days.c.value)
        wanted = days.c.facet.in_(["all", "outcome", "observed", "task", *_APART])
        facets: dict[str, dict[str, Report]] = defaultdict(dict)
        for row in map(shown, connection.execute(query.where(wanted, *self.of(days)).order_by(days.c.value))):
            facets[row.pop("facet")][row.pop("value")] = row
        return facets

    def _rounds(self, connection: Connection) -> Mapping[Any, Counter[int]]:
        """By group, how many turns took each number of rounds."""
        table = tables.rounds
        keys = [table.c.rounds] if self.by == "cause" else [table.c.rounds, table.c[self.by]]
        query = select(*sums(table, ["turns"]), *keys).where(*self.of(table)).group_by(*keys)
        counts: dict[Any, Counter[int]] = defaultdict(Counter)
        for turns, rounds, *group in connection.execute(query):
            counts[tuple(group)][rounds] = turns
        return counts

    def _groups(self, connection: Connection, rounds: Mapping[Any, Counter[int]]) -> list[Report]:
        key = days.c[self.by]
        apart = select(days.c.facet, key, *sums(days, ["calls"])).group_by(days.c.facet, key)
        calls = {
            row[:2]: row.calls
            for row in connection.execute(apart.where(days.c.facet.in_(_APART), *self.of(days)))
        }
        query = select(key, *sums(days, MEASURES)).where(days.c.facet == "all", *self.of(days)).group_by(key)
        order = [key] if self.by == "day" else [query.selected_columns.input_tokens.desc(), key]
        return [
            shown(row)
            | _round_figures(rounds.get(row[:1], Counter()))
            | {name: calls.get((facet, row[0]), 0) for facet, name in _APART.items()}
            for row in connection.execute(query.order_by(*order))
        ]

    def _causes(self, connection: Connection) -> list[Report]:
        """A turn has no single cause, so these groups have no rounds."""
        query = select(days.c.value.label("cause"), *sums(days, MEASURES)).group_by(days.c.value)
        query = query.where(days.c.facet == "cause", *self.of(days))
        order = query.selected_columns.lost_s.desc(), query.selected_columns.lost_tokens.desc(), days.c.value
        return [shown(row) for row in connection.execute(query.order_by(*order))]

    def _heads(self, connection: Connection, input_tokens: int) -> list[Report]:
        # A clock in a system prompt makes a head of every call, far too many to sum. So the candidates
        # are those that were a hundredth of some day's head tokens, as any head with 1% of all input was.
        same_cell = [heads.c[name] == days.c[name] for name in ("day", "tenant", "model")]
        notable = heads.c.head_tokens >= days.c.head_tokens // 100
        key = heads.c["head", "tenant", "model"]
        candidates = (
            select(*key).where(days.c.facet == "all", *self.of(days), *same_cell, notable).group_by(*key)
        )
        ranked = candidates.order_by(sums(heads, ["head_tokens"])[0].desc()).limit(10 * self.limit).subquery()
        query = select(*key, *sums(heads, ["calls", "head_tokens"])).group_by(*key)
        query = query.where(*(heads.c[column.name] == column for column in ranked.c), *self.of(heads))
        largest = query.order_by(query.selected_columns.head_tokens.desc(), heads.c.head).limit(self.limit)
        return [
            shown(row)
            | {
                "size_tokens": round(row.head_tokens / row.calls),
                "share": row.head_tokens / (input_tokens or 1),
            }
            for row in connection.execute(largest)
        ]


def _round_figures(turns_by_rounds: Counter[int]) -> Report:
    return {
        "turns": turns_by_rounds.total(),
        "rounds_median": percentile(turns_by_rounds, 50),
        "rounds_p95": percentile(turns_by_rounds, 95),
    }


def percentile(counts: Counter[int], percent: int) -> int | None:
    """By nearest rank: the least value that this share of the counts is at or below."""
    needed = counts.total() * percent
    for value in sorted(+counts):
        if (needed := needed - counts[value] * 100) <= 0:
            return value
    return None

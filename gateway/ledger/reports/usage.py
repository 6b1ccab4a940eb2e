"""Who read and wrote how much, and what it cost. Every figure comes from a rollup."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated

from msgspec import Meta
from sqlalchemy import Connection, select

from gateway.ledger.reports.groups import Group, dimensions, summed, zeros
from gateway.ledger.reports.overview import failures
from gateway.ledger.reports.scope import Limit, Report, Scope, greatest, shown, sums
from gateway.store import ledger_tables as tables
from gateway.store.ledger_tables import HOUR_S, IDLE_MEASURES, MEASURES, days, heads

# Calls that are counted apart in each group, by the facet that holds them.
_APART = {
    "kind": "own_calls",
    "estimated": "estimated_calls",
    "guard": "guarded_calls",
    "shortened": "shortened_calls",
}
_NOTHING = zeros(MEASURES)


class UsageReport(Scope):
    by: str = "tenant"
    limit: Limit = 5
    # In place of the prices that were in force.
    gpu_hour_price: Annotated[float, Meta(ge=0, le=1e9)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        dimensions(self.by)

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        return dimensions(self.by)

    def answer(self, connection: Connection) -> Report:
        facets, nothing = self._facets(connection), self._priced(_NOTHING)
        total = self._with_turns(connection, ())[()]
        return {
            "scope": self.shown(),
            "by": ",".join(self.dimensions),
            "total": total,
            "groups": self._groups(connection),
            "idle": self._idle(connection),
            "own_work": {kind: facets["kind"].get(kind, nothing) for kind in ("summary", "warm")},
            "estimated": facets["estimated"].get("", nothing),
            "observed": facets["observed"].get("", nothing),
            "shortened": facets["shortened"],
            "tasks": facets["task"],
            "outcomes": {outcome: part["calls"] for outcome, part in facets["outcome"].items()},
            "failures": failures(connection, self),
            "guards": {guard: part["calls"] for guard, part in facets["guard"].items()},
            "heaviest_turns": list(
                map(self._priced, greatest(connection, tables.turns, "input_tokens", self, self.limit))
            ),
            "largest_heads": self._heads(connection, total["input_tokens"]),
        }

    def _summed(
        self, connection: Connection, by: Sequence[str], *facets: str, measures: Sequence[str] = MEASURES
    ) -> dict[Group, Report]:
        return summed(connection, days, by, measures, [days.c.facet.in_(facets), *self.of(days)])

    def _priced(self, sums: Report) -> Report:
        if self.gpu_hour_price is not None and sums["gpu_s"] is not None:
            sums = sums | {"cost": sums["gpu_s"] * self.gpu_hour_price / HOUR_S, "unpriced_gpu_s": 0.0}
        return shown(sums)

    def _facets(self, connection: Connection) -> Mapping[str, dict[str, Report]]:
        """By facet and value, the sums."""
        found = self._summed(connection, ("facet", "value"), "outcome", "observed", "task", *_APART)
        facets: dict[str, dict[str, Report]] = defaultdict(dict)
        for (facet, value), part in sorted(found.items()):
            facets[facet][value] = self._priced(part)
        return facets

    def _groups(self, connection: Connection) -> list[Report]:
        by = self.dimensions
        if "key" in by:
            groups = self._by_key(connection)
        elif "cause" in by:
            groups = {
                group: self._priced(part) for group, part in self._summed(connection, by, "cause").items()
            }
        else:
            groups = self._with_turns(connection, by)

        def rank(group: Group) -> tuple[object, ...]:
            periods = [value for name, value in zip(by, group, strict=True) if name in ("day", "month")]
            sizes = ("lost_s", "lost_tokens") if "cause" in by else ("input_tokens",)
            return *periods, *(-groups[group][name] for name in sizes), *group

        return [
            {name: value or None for name, value in zip(by, group, strict=True)} | groups[group]
            for group in sorted(groups, key=rank)
        ]

    def _by_key(self, connection: Connection) -> dict[Group, Report]:
        """What no key accounts for was sent with none, or was recorded by a release that kept none."""
        at = self.dimensions.index("key")
        keyed = self._summed(connection, self.dimensions, "key")
        rest = self._summed(connection, self.dimensions, "all")
        for group, part in keyed.items():
            whole = rest[*group[:at], "", *group[at + 1 :]]
            whole.update({name: round(whole[name] - part[name], 7) or _NOTHING[name] for name in MEASURES})
        return {group: self._priced(part) for group, part in (keyed | rest).items() if part["calls"]}

    def _with_turns(self, connection: Connection, by: Sequence[str]) -> dict[Group, Report]:
        """A turn has no single key or cause, so groups by those have only the sums."""
        apart = self._summed(connection, ("facet", *by), "task", *_APART, measures=("calls", "gpu_s"))
        rounds, metered_turns = defaultdict[Group, Counter[int]](Counter), Counter[Group]()
        counted = summed(
            connection, tables.rounds, ("rounds", *by), ("turns", "metered_turns"), self.of(tables.rounds)
        )
        for (number, *values), part in counted.items():
            rounds[tuple(values)][int(number)] = part["turns"]
            metered_turns[tuple(values)] += part["metered_turns"]
        groups = {}
        for group, part in self._summed(connection, by, "all").items():
            # Embeddings and the like belong to no turn.
            turns_gpu_s = part["gpu_s"] - apart.get(("task", *group), _NOTHING)["gpu_s"]
            turns, priced = metered_turns[group], self._priced(part)
            groups[group] = (
                priced
                | _round_figures(rounds[group])
                | {name: apart.get((facet, *group), _NOTHING)["calls"] for facet, name in _APART.items()}
                | _per_turn(turns_gpu_s / turns if turns else None, priced)
            )
        return groups

    def _idle(self, connection: Connection) -> Report | None:
        """It is the fleet's, so a report on one tenant has none."""
        if self.tenant is not None:
            return None
        by = [name for name in self.dimensions if name in ("model", "day", "month")]
        total, groups = (
            summed(connection, tables.idle, each, IDLE_MEASURES, self.of(tables.idle)) for each in ((), by)
        )
        rows = [dict(zip(by, group, strict=True)) | self._priced(groups[group]) for group in sorted(groups)]
        return self._priced(total[()]) | {"groups": [row for row in rows if row["gpu_s"]]}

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


def _per_turn(gpu_s: float | None, sums: Report) -> Report:
    """The cost is at the mean price of the GPU seconds that had one."""
    priced_s = sums["gpu_s"] - sums["unpriced_gpu_s"] if sums["cost"] is not None else 0
    return {
        "gpu_s_per_turn": None if gpu_s is None else round(gpu_s, 6),
        "cost_per_turn": round(gpu_s * sums["cost"] / priced_s, 9)
        if gpu_s is not None and priced_s
        else None,
    }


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

"""A tenant's budgets, and the refusal when one is spent. No I/O; the clock is an argument."""

import calendar
import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from gateway.config.tenant import Tenant
from gateway.protocol.errors import ApiError
from gateway.protocol.times import utc_time
from gateway.store.ledger_tables import DAY_S
from gateway.tenants.spending import Spending


class Budget(NamedTuple):
    # That of its setting, such as `tokens_per_day`.
    name: str
    limit: float
    used: float
    resets_s: float

    @property
    def is_spent(self) -> bool:
        return self.used >= self.limit

    def shown(self) -> dict[str, object]:
        return {
            "budget": self.name,
            "limit": self.limit,
            "used": round(self.used, 6),
            "left": round(max(0, self.limit - self.used), 6),
            "resets": utc_time(self.resets_s),
        }


def month_of(day: int) -> range:
    """Its days. Like the ledger's, they count from the epoch, in UTC."""
    date = datetime.fromtimestamp(day * DAY_S, UTC)
    first = day - date.day + 1
    return range(first, first + calendar.monthrange(date.year, date.month)[1])


def budgets_of(tenant: str, settings: Tenant, spending: Spending, now_s: float) -> list[Budget]:
    today, budgets = int(now_s // DAY_S), []
    for name, limit in settings.budgets.items():
        unit, _, period = name.partition("_per_")
        days = range(today, today + 1) if period == "day" else month_of(today)
        used = sum(each.tokens if unit == "tokens" else each.gpu_s for each in spending.counts(tenant, days))
        budgets.append(Budget(name, limit, used, days.stop * DAY_S))
    return budgets


def refuse_if_spent(budgets: Iterable[Budget], now_s: float) -> None:
    """With 402, which clients do not retry. Several retry a 429 whatever its headers say."""
    if not (spent := [budget for budget in budgets if budget.is_spent]):
        return
    name, limit, used, resets_s = max(spent, key=lambda budget: budget.resets_s)
    unit = "tokens" if name.startswith("tokens") else "GPU seconds"
    raise ApiError(
        402,
        f"This key's tenant has spent its budget `{name}`: it has used {_amount(used)} of {_amount(limit)} "
        f"{unit}. Calls are refused until {utc_time(resets_s)}, unless the operator raises the budget.",
        code="budget_exceeded",
        headers={"x-should-retry": "false", "retry-after": str(math.ceil(resets_s - now_s))},
    )


def _amount(value: float) -> str:
    return f"{round(value, 3):,}".removesuffix(".0")

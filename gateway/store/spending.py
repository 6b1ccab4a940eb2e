"""What tenants have spent, for their budgets. It is kept apart from the ledger, whose rows can be deleted."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Engine, select

from gateway.store.ledger_tables import DAY_S
from gateway.store.sql import put
from gateway.store.tables import spending

# Well past the end of any month that holds the day.
KEPT_DAYS = 62


class Count(NamedTuple):
    """All that one run of a gateway has charged one tenant on one day.

    It only grows, so it can be told or stored any number of times, and the largest that is known is right.
    """

    day: int
    digest: bytes
    run: str
    tokens: int
    gpu_s: float


def store_counts(database: Engine, counts: Iterable[Count]) -> None:
    with database.begin() as connection:
        put(connection, spending, ((*count, (count.day + KEPT_DAYS) * DAY_S) for count in counts))


def stored_counts(database: Engine, first_day: int) -> list[Count]:
    query = select(*spending.c[Count._fields]).where(spending.c.day >= first_day)
    with database.connect() as connection:
        return [Count(*row) for row in connection.execute(query)]

"""The time by which things expire. It follows the system's clock at a bounded pace, as that can be wrong."""

from typing import NamedTuple

from sqlalchemy import Connection, Engine, select

from gateway.store.sql import exclusive, put
from gateway.store.tables import retention_clock

MAX_STEP_S = 24 * 3600
# Above 1, so that it catches up after a gateway was stopped for days.
_PACE = 2


class Reading(NamedTuple):
    reached_s: float
    seen_s: float

    def at(self, now_s: float) -> "Reading":
        """Steps are measured by the system's clock, so restarts add none, and a jump back undoes a jump."""
        step_s = min(MAX_STEP_S, _PACE * abs(now_s - self.seen_s))
        if now_s >= self.seen_s:
            return Reading(max(self.reached_s, min(now_s, self.reached_s + step_s)), now_s)
        return Reading(min(self.reached_s, max(now_s, self.reached_s - step_s)), now_s)


def advance_retention(database: Engine, now_s: float, trusted: bool = False) -> float:
    """Gives the time to delete by. It is `now_s` if that is `trusted`, or no gateway has seen another."""
    with exclusive(database, "retention") as connection:
        before = _read(connection)
        reading = before.at(now_s) if before and not trusted else Reading(now_s, now_s)
        put(connection, retention_clock, [(1, *reading)])
    return min(reading.reached_s, now_s)


def retention_time(connection: Connection, now_s: float) -> float:
    reading = _read(connection)
    return min(reading.at(now_s).reached_s, now_s) if reading else now_s


def _read(connection: Connection) -> Reading | None:
    row = connection.execute(select(retention_clock.c.reached_s, retention_clock.c.seen_s)).first()
    return Reading(*row) if row else None

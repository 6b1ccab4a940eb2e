"""The GPU seconds in which replicas had no call. They belong to no tenant."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection

from gateway.store.ledger_tables import DAY_S, HOUR_S, IDLE_MEASURES, idle
from gateway.store.sql import put


class Idle(NamedTuple):
    model: str
    gpu_s: float
    hour_price: float | None


class IdleSums:
    """By day and model, until the store has taken them."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str], list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, spans: Iterable[Idle], at_s: float) -> None:
        for model, gpu_s, hour_price in spans:
            sums = self._sums.setdefault((int(at_s // DAY_S), model), [0.0, 0.0, 0.0])
            sums[0] += gpu_s
            sums[1] += gpu_s * (hour_price or 0) / HOUR_S
            sums[2] += gpu_s * (hour_price is None)

    def store(self, connection: Connection) -> bool:
        put(connection, idle, ((*key, *sums) for key, sums in self._sums.items()), IDLE_MEASURES)
        return True

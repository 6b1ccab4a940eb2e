"""Retention, and deletion by tenant."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import ColumnElement, Engine, Table

from gateway.ledger import tables
from gateway.ledger.clean import clean_text
from gateway.ledger.spill import Spill
from gateway.ledger.tables import DAY_S, HOUR_S
from gateway.store.delete import delete_rows
from gateway.store.salts import renew_salt, tenant_digest
from gateway.store.sql import exclusive, is_sqlite, put
from gateway.store.tables import metadata, whole_metadata

_HOLD_S = 120


@dataclass(frozen=True, slots=True)
class Retention:
    ledger_days: int
    transcript_days: int

    def first_day(self, now_s: float) -> int:
        """Whole days are kept, so that rollups and calls expire together."""
        return max(0, math.floor(now_s / DAY_S) - self.ledger_days) if self.ledger_days else 0

    def first_text_s(self, now_s: float) -> float:
        return now_s - self.transcript_days * DAY_S


def sweep(database: Engine, spill: Spill, retention: Retention, now_s: float) -> Iterator[int]:
    """Delete what has expired, a batch for each item taken."""
    day, text_s = retention.first_day(now_s), retention.first_text_s(now_s)
    spill.prune(lambda _, at_s: at_s >= day * DAY_S, lambda _, at_s: at_s >= text_s)
    texts = (tables.transcripts, tables.transcript_steps, tables.transcript_texts)
    daily = (tables.days, tables.misses, tables.heads, tables.turns, tables.rounds, tables.conversations)
    expired: list[tuple[Table, ColumnElement[bool]]] = [
        *((table, table.c.used_s < text_s) for table in texts),
        *(
            (table, table.c.expires_s <= now_s)
            for table in metadata.tables.values()
            if "expires_s" in table.c
        ),
        *((table, table.c.day < day) for table in daily),
        (tables.hours, tables.hours.c.hour < day * DAY_S // HOUR_S),
        (tables.names, tables.names.c.last_s < day * DAY_S),
        (tables.calls, tables.calls.c.at_s < day * DAY_S),
    ]
    for table, condition in expired:
        yield from delete_rows(database, table, condition)


def forget_tenant(database: Engine, data_dir: Path, tenant: str) -> Counter[str]:
    """Delete all that is stored of a tenant, and count the rows by table. Gateways may be running."""
    tenant, deleted = clean_text(tenant), Counter[str]()
    owned = [table for table in whole_metadata().tables.values() if "tenant" in table.c]

    def refuse_calls(for_s: float) -> None:
        # This reaches rows that wait in other gateways' folders. While tables are emptied one by one it lies
        # in the future, or a new call could stay in some tables and not in others.
        with exclusive(database, "ledger") as connection:
            put(connection, tables.forgotten, [(tenant_digest(tenant), time.time() + for_s)])

    def others(name: str, _: float) -> bool:
        return name != tenant

    refuse_calls(_HOLD_S)
    try:
        Spill(data_dir).prune(others, others)
        for table in owned:
            for count in delete_rows(database, table, table.c.tenant == tenant):
                deleted[table.name] += count
                refuse_calls(_HOLD_S)
    finally:
        renew_salt(database, tenant)
        refuse_calls(0)
    if is_sqlite(database):
        with database.connect() as connection:
            # The log still holds the old pages.
            connection.exec_driver_sql("pragma wal_checkpoint(truncate)")
    return deleted

"""Retention, and deletion by tenant."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import ColumnElement, Engine, Table
from sqlalchemy.exc import OperationalError

from gateway.ledger.clean import clean_text
from gateway.ledger.write.forgotten import forget_until
from gateway.ledger.write.spill import Spill
from gateway.store import ledger_tables as tables
from gateway.store.delete import delete_rows
from gateway.store.errors import StoreError
from gateway.store.ledger_tables import DAY_S, HOUR_S
from gateway.store.salts import renew_salt
from gateway.store.scrub import can_rewrite_quickly, empty_log, rewrite
from gateway.store.tables import FORCED_CUTS_KEEP_S, forced_cuts, metadata

_HOLD_S = 120
SCRUB_WAIT_S = 30.0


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
    """Delete what has expired, a batch for each item taken. `now_s` is the retention clock's time."""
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
        (forced_cuts, forced_cuts.c.created_s <= now_s - FORCED_CUTS_KEEP_S),
        *((table, table.c.day < day) for table in (*daily, tables.idle)),
        (tables.hours, tables.hours.c.hour < day * DAY_S // HOUR_S),
        (tables.names, tables.names.c.last_s < day * DAY_S),
        (tables.calls, tables.calls.c.at_s < day * DAY_S),
    ]
    for table, condition in expired:
        yield from delete_rows(database, table, condition)
    # For any deletion that a reader or a crash kept from doing so.
    empty_log(database)


class Forgotten(NamedTuple):
    rows_by_table: Counter[str]
    is_rewritten: bool


def forget_tenant(
    database: Engine,
    data_dir: Path,
    tenant: str,
    vacuum: bool = False,
    let_gateways_notice: Callable[[], None] = lambda: None,
) -> Forgotten:
    """Delete all that is stored of a tenant. Gateways may be running.

    The database's files are rewritten if that is quick, or with `vacuum`.
    """
    tenant, deleted = clean_text(tenant), Counter[str]()
    owned = [table for table in metadata.tables.values() if "tenant" in table.c]

    def hold_calls() -> None:
        # While tables are emptied one by one, a new call could stay in some and not in others.
        forget_until(database, tenant, time.time() + _HOLD_S)

    def others(name: str, _: float) -> bool:
        return name != tenant

    hold_calls()
    try:
        for table in owned:
            for count in delete_rows(database, table, table.c.tenant == tenant):
                deleted[table.name] += count
                hold_calls()
        renew_salt(database, tenant)
        let_gateways_notice()
        Spill(data_dir).prune(others, others, keeps_damaged=False)
        return Forgotten(deleted, _scrub(database, vacuum))
    finally:
        forget_until(database, tenant, time.time())


def _scrub(database: Engine, vacuum: bool) -> bool:
    """Whether the files were rewritten."""
    is_rewritten = False
    with suppress(*(() if vacuum else (OperationalError,))):
        if vacuum or can_rewrite_quickly(database):
            rewrite(database)
            is_rewritten = True
    deadline_s = time.monotonic() + SCRUB_WAIT_S
    while not empty_log(database):
        if time.monotonic() > deadline_s:
            raise StoreError(
                "the rows are deleted, but their text is still in SQLite's log, because another program "
                "is reading the database. Run this again when it has finished"
            )
        time.sleep(0.2)
    return is_rewritten

"""Move batches from the spill folder into the database, each exactly once."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from sqlalchemy import Connection, Engine, exc, select

from gateway.ledger.clean import clean_entry
from gateway.ledger.transcripts.exchanges import Exchange, ExchangeBuilder
from gateway.ledger.transcripts.stored import add_exchange
from gateway.ledger.write.deletion import Retention
from gateway.ledger.write.rollups import add_calls
from gateway.ledger.write.spill import Batch, Spill, decode_batch, rows_in
from gateway.store.disk import has_room_for_text, require_room
from gateway.store.ledger_tables import DAY_S, batches, forgotten
from gateway.store.quota import stored_bytes_by_tenant
from gateway.store.retention_clock import retention_time
from gateway.store.salts import tenant_digest
from gateway.store.sql import exclusive, put

log = logging.getLogger(__name__)

T = TypeVar("T")

# A transaction ends with the batch that passes either.
_MAX_BYTES = 2**20
_MAX_BATCHES = 200


class Loader:
    def __init__(
        self,
        database: Engine,
        spill: Spill,
        retention: Retention,
        builder: ExchangeBuilder,
        quota_bytes: Callable[[str], float],
    ) -> None:
        self._database, self._spill, self._retention, self._builder = database, spill, retention, builder
        self._quota_bytes = quota_bytes
        self._full_tenants: set[str] = set()
        self._disk_is_full = False
        self._removed: list[str] = []
        self._forgotten: dict[bytes, float] = {}
        self.refused_rows = 0

    def load(self, names: Sequence[str]) -> int:
        """Load the first few of these batches, and say how many. It is safe to call again after any error."""
        require_room(self._database)
        taken: dict[str, Batch] = {}
        with self._spill.claimed():
            size_bytes = 0
            for name in names[:_MAX_BATCHES]:
                taken[name], size = self._read(name)
                if (size_bytes := size_bytes + size) > _MAX_BYTES:
                    break
            with exclusive(self._database, "ledger") as connection:
                # A commit can succeed and its answer be lost, or the gateway die before removing the files.
                known = set(connection.scalars(select(batches.c.id).where(batches.c.id.in_(taken))))
                self._store(connection, [batch for name, batch in taken.items() if name not in known])
                put(connection, batches, [(name, time.time()) for name in taken])
                connection.execute(batches.delete().where(batches.c.id.in_(self._removed)))
            self._spill.remove(list(taken))
        self._removed = list(taken)
        return len(taken)

    def watch_text(self) -> None:
        """Bring `takes_text` up to date."""
        with self._database.connect() as connection:
            self._read_forgotten(connection)
            self._read_room(connection)

    def takes_text(self, tenant: str, at_s: float) -> bool:
        """Of a call that began then, as far as was last read. Any thread may ask."""
        return not self._disk_is_full and tenant not in self._full_tenants and self._wanted(tenant, at_s, 0)

    def _read(self, name: str) -> tuple[Batch, int]:
        try:
            data = self._spill.read(name)
            return decode_batch(data), len(data)
        except FileNotFoundError:
            pass  # Another gateway loaded it.
        except msgspec.DecodeError:
            log.error("the spill file %s is damaged, and its %d rows are lost", name, rows_in(name))
            self.refused_rows += rows_in(name)
            self._builder.forget()
        return Batch([], []), 0

    def _read_forgotten(self, connection: Connection) -> None:
        latest = {row.digest: row.until_s for row in connection.execute(select(forgotten))}
        if latest != self._forgotten:
            self._forgotten = latest
            self._builder.forget()

    def _read_room(self, connection: Connection) -> None:
        sizes = stored_bytes_by_tenant(connection)
        full_tenants = {tenant for tenant, size in sizes.items() if size >= self._quota_bytes(tenant)}
        for tenant in full_tenants - self._full_tenants:
            log.warning("no transcripts are kept for %s, whose stored text has reached `stored_mb`", tenant)
        if (disk_is_full := not has_room_for_text(connection, 0)) and not self._disk_is_full:
            log.warning("no transcripts are kept, because the disk is nearly full")
        self._full_tenants, self._disk_is_full = full_tenants, disk_is_full

    def _store(self, connection: Connection, new: Sequence[Batch]) -> None:
        self._read_forgotten(connection)
        now_s = retention_time(connection, time.time())
        row_s, text_s = self._retention.first_day(now_s) * DAY_S, self._retention.first_text_s(now_s)
        entries = [clean_entry(values) for batch in new for values in batch.entries]
        self._add(connection, add_calls, [e for e in entries if self._wanted(e.tenant, e.at_s, row_s)])
        exchanges = [exchange for batch in new for exchange in batch.exchanges]
        if exchanges:
            self._read_room(connection)
        wanted = [e for e in exchanges if e.at_s >= text_s and self.takes_text(e.tenant, e.at_s)]
        if len(wanted) < len(exchanges):
            self._builder.forget()
        self._add(connection, _add_exchanges, wanted)

    def _wanted(self, tenant: str | None, at_s: float, first_s: float) -> bool:
        return at_s >= first_s and at_s > self._forgotten.get(tenant_digest(tenant or ""), -1)

    def _add(
        self, connection: Connection, add: Callable[[Connection, Sequence[T]], None], rows: Sequence[T]
    ) -> None:
        """Halve a batch that is refused for its content, until the rows to blame are alone."""
        if not rows:
            return
        try:
            with connection.begin_nested():
                add(connection, rows)
        except Exception as error:
            if _is_outage(error):
                raise
            if len(rows) > 1:
                self._add(connection, add, rows[: len(rows) // 2])
                self._add(connection, add, rows[len(rows) // 2 :])
            else:
                # The error's words may quote the row.
                log.error("the database refused a ledger row: %s", type(error).__name__)
                self.refused_rows += 1
                self._builder.forget()


def _add_exchanges(connection: Connection, exchanges: Sequence[Exchange]) -> None:
    for exchange in exchanges:
        add_exchange(connection, exchange)


def _is_outage(error: Exception) -> bool:
    about_content = exc.DataError | exc.IntegrityError | ValueError | OverflowError
    return not isinstance(error, about_content)

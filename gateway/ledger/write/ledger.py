"""The ledger as the gateway sees it: calls are recorded at once, and written behind.

Three threads do the work, so that none waits on another's trouble. One moves the queue to the spill folder,
one moves the spill folder to the database, and one deletes what has expired.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from gateway.config.live import LiveSettings
from gateway.ledger.clean import clean_entry
from gateway.ledger.transcripts.exchanges import Exchange, ExchangeBuilder
from gateway.ledger.write.deletion import Retention, sweep
from gateway.ledger.write.loader import Loader
from gateway.ledger.write.spill import Batch, Spill, rows_in
from gateway.store.disk import keep_reserve, reserve_lent
from gateway.store.entry import Entry
from gateway.store.errors import reason
from gateway.store.folder import Store
from gateway.store.ledger_tables import DAY_S
from gateway.store.retention_clock import MAX_STEP_S, advance_retention

log = logging.getLogger(__name__)

SPILL_INTERVAL_S = 0.2
# A transaction costs as much as fifty rows, and spilled rows are safe already.
LOAD_INTERVAL_S = 1.0
SWEEP_INTERVAL_S = 600.0
# How long a shutdown waits for the database. What is left is loaded at the next start.
CLOSE_TIMEOUT_S = 5.0
MAX_QUEUED_ROWS = 100_000
MAX_QUEUED_TEXT_BYTES = 256 * 2**20
_BATCH_ROWS = 1000
_BATCH_TEXT_BYTES = 2**20


class Ledger:
    def __init__(self, store: Store, live: LiveSettings) -> None:
        settings = live.current
        self.database, self._folder = store.database, store.folder
        self._transcribing = settings.transcripts
        self._retention = Retention(settings.ledger_days, settings.transcript_days)
        self._spill = Spill(store.folder)
        self._builder = ExchangeBuilder(store.secret)
        self._loader = Loader(
            store.database,
            self._spill,
            self._retention,
            self._builder,
            lambda name: live.tenant(name).quota_bytes,
        )

        self._entries: deque[Entry] = deque()
        self._exchanges: deque[Exchange] = deque()
        # Each count has one thread that adds to it, so recording takes no lock.
        self._text_bytes_in = self._text_bytes_out = self._unqueued_rows = self._unspilled_rows = 0
        self._spilled_rows = 0
        self._spilling = threading.Lock()
        self._spill_due, self._load_due = threading.Event(), threading.Event()
        self._caught_up, self._closing = threading.Event(), threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._failing = self._has_stopped = False

    @property
    def waiting_rows(self) -> int:
        """In memory, where a crash would lose them."""
        return len(self._entries) + len(self._exchanges) + sum(map(rows_in, self._spill.held.copy()))

    @property
    def spilled_rows(self) -> int:
        """On disk and not yet in the database."""
        return self._spilled_rows

    @property
    def dropped_rows(self) -> int:
        """Lost since the start: there was room nowhere, or the database refused their content."""
        return self._unqueued_rows + self._unspilled_rows + self._loader.refused_rows

    def record(self, entry: Entry) -> None:
        """Never blocks or raises. The entry must not change afterwards."""
        if len(self._entries) >= MAX_QUEUED_ROWS:
            self._drop()
            return
        self._entries.append(entry)
        self._queued(len(self._entries) == _BATCH_ROWS)

    def transcribe(
        self,
        entry: Entry,
        head: Sequence[Raw],
        fields: Mapping[str, Raw],
        history: Sequence[Raw],
        replies: Sequence[bytes],
    ) -> None:
        """Keep a call's text, if transcripts are on. This costs one fast hash pass, and never raises."""
        if not self._transcribing or not entry.conversation:
            return
        if not self._loader.takes_text(entry.tenant or "", entry.at_s):
            return
        if self._text_bytes_in - self._text_bytes_out > MAX_QUEUED_TEXT_BYTES:
            self._drop()
            return
        exchange = self._builder.exchange(entry, fields, [*head, *history], replies)
        self._text_bytes_in += exchange.size_bytes
        self._exchanges.append(exchange)
        self._queued(self._text_bytes_in - self._text_bytes_out > _BATCH_TEXT_BYTES)

    def flush(self, timeout_s: float = 30.0) -> bool:
        """Block until the database has what was recorded so far. False if it fails or takes too long."""
        self._spill_queue()
        tried = threading.Event()
        self._flushes.append(tried)
        self._load_due.set()
        return tried.wait(timeout_s) and not self._failing

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # Daemons, so that a database that does not answer cannot keep the process alive.
        jobs = (self._keep_spilling, self._keep_loading, self._keep_sweeping)
        threads = [threading.Thread(target=job, name=f"ledger{job.__name__}", daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._spill_queue()
            for event in (self._closing, self._spill_due, self._load_due, self._caught_up):
                event.set()
            deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
            for thread in threads:
                await asyncio.to_thread(thread.join, max(0, deadline_s - time.monotonic()))
            self._has_stopped = True
            self._spill_for_good()

    def _queued(self, batch_is_full: bool) -> None:
        if self._has_stopped:
            # A call that the shutdown itself ended has no thread left to wait for.
            self._spill_for_good()
        elif batch_is_full:
            self._spill_due.set()

    def _spill_for_good(self) -> None:
        self._spill_queue()
        if rows := self._spill.write_held():
            self._lose(rows)

    def _lose(self, rows: int) -> None:
        log.error("%d ledger rows are lost: neither the disk nor the database takes them", rows)
        self._unspilled_rows += rows
        self._builder.forget()

    def _drop(self) -> None:
        if self._unqueued_rows % 10_000 == 0:
            log.error("the ledger's queue is full, because the disk does not keep up; rows are being lost")
        self._unqueued_rows += 1

    def _keep_spilling(self) -> None:
        while not self._closing.is_set():
            self._spill_due.wait(SPILL_INTERVAL_S)
            self._spill_due.clear()
            try:
                self._spill_queue()
            except Exception:
                log.exception("a batch of ledger rows is lost")

    def _spill_queue(self) -> None:
        with self._spilling:
            while self._entries or self._exchanges:
                entries = [self._entries.popleft() for _ in range(min(len(self._entries), _BATCH_ROWS))]
                exchanges, limit = [], self._text_bytes_out + _BATCH_TEXT_BYTES
                while self._exchanges and self._text_bytes_out < limit:
                    exchanges.append(self._exchanges.popleft())
                    self._text_bytes_out += exchanges[-1].size_bytes
                rows = len(entries) + len(exchanges)
                if self._spill.put(_encode(entries, exchanges), rows):
                    self._spilled_rows += rows
                else:
                    self._lose(rows)

    def _keep_loading(self) -> None:
        last_pass = False
        while not last_pass:
            self._load_due.clear()
            last_pass = self._closing.is_set()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            try:
                self._load()
                if self._failing:
                    log.info("the ledger's database is back, and has every spilled row")
                self._failing = False
                self._caught_up.set()
            except Exception as error:
                if not self._failing:
                    log.warning("ledger rows wait on disk until the database takes them: %s", reason(error))
                self._failing = True
            for flush in flushes:
                flush.set()
            if not self._closing.is_set():
                self._load_due.wait(LOAD_INTERVAL_S)

    def _load(self) -> None:
        keep_reserve(self._folder)
        names = self._spill.names()
        self._spilled_rows = sum(rows_in(name) for name in names if name not in self._spill.held)
        if self._transcribing:
            self._loader.watch_text()
        while names:
            count = self._loader.load(names)
            self._spilled_rows = max(0, self._spilled_rows - sum(map(rows_in, names[:count])))
            del names[:count]

    def _keep_sweeping(self) -> None:
        # Spilled calls may renew a transcript that looks expired.
        self._caught_up.wait(SWEEP_INTERVAL_S)
        while not self._closing.is_set():
            try:
                self._sweep()
            except Exception as error:
                log.warning("expired rows were not deleted, and will be tried again: %s", reason(error))
            self._closing.wait(SWEEP_INTERVAL_S)

    def _sweep(self) -> None:
        with reserve_lent(self._folder):
            reached_s = advance_retention(self.database, now_s := time.time())
            if now_s - reached_s > MAX_STEP_S:
                log.warning(
                    "the clock is %.0f days ahead of retention, which catches up slowly in case the clock is "
                    "wrong. If it is right, run `warmline expire`",
                    (now_s - reached_s) / DAY_S,
                )
            for _ in sweep(self.database, self._spill, self._retention, reached_s):
                if self._closing.is_set():
                    return


def _encode(entries: list[Entry], exchanges: list[Exchange]) -> bytes:
    try:
        return msgspec.msgpack.encode(Batch(entries, exchanges))
    except (ValueError, OverflowError, TypeError):
        # Cleaning is otherwise left to the loader: it is slower than encoding, and this must keep up.
        return msgspec.msgpack.encode(Batch([clean_entry(asdict(e)) for e in entries], exchanges))

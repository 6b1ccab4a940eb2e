"""Batches on their way to the database, as files in the data folder.

Every batch goes through here, so a crash during an outage loses no more than any other crash does.
"""

import errno
import fcntl
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from gateway.ledger.clean import clean_entry
from gateway.ledger.transcripts.exchanges import Exchange
from gateway.store.disk import reserve_lent, spare_bytes

log = logging.getLogger(__name__)

# Of a tenant and a time: whether a call's row, or its text, is still wanted.
Wanted = Callable[[str, float], bool]

MAX_HELD_BYTES = 64 * 2**20
# Enough to revoke a key, however many shutdowns have each taken half.
_KEPT_BYTES = 2**19
_LOADED_WITHIN_S = 2.0


class Batch(Struct, tag_field="version", tag=1):
    # The fields of entries, not yet cleaned.
    entries: list[Any] = field(name="entries")
    exchanges: list[Exchange] = field(name="exchanges")


decode_batch = msgspec.msgpack.Decoder(Batch).decode


def rows_in(name: str) -> int:
    return int(name.removesuffix(".batch").rpartition("-")[2])


class Spill:
    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "spill"
        # Batches that the disk refused. The database may still take them.
        self.held: dict[str, bytes] = {}
        self._is_refused = False

    def put(self, data: bytes, rows: int) -> bool:
        """False if there is room for it neither on disk nor in memory."""
        name = f"{time.time_ns():020}-{secrets.token_hex(8)}-{rows}.batch"
        try:
            self._add(name, data, spare_bytes(self._folder.parent))
            self._is_refused = False
        except OSError as error:
            if not self._is_refused:
                log.warning("ledger rows wait in memory, because they cannot be spilled: %s", error)
            self._is_refused = True
            if sum(map(len, self.held.copy().values())) + len(data) > MAX_HELD_BYTES:
                return False
            self.held[name] = data
        return True

    def write_held(self) -> int:
        """At a shutdown, with up to half of the disk's reserve. Gives the number of rows that are lost."""
        lost_rows, data_dir = 0, self._folder.parent
        with reserve_lent(data_dir if self.held else None):
            kept_bytes = None
            for name, data in self.held.copy().items():
                try:
                    free_bytes = shutil.disk_usage(data_dir).free
                    kept_bytes = kept_bytes or max(free_bytes // 2, _KEPT_BYTES)
                    self._add(name, data, free_bytes - kept_bytes)
                except OSError:
                    lost_rows += rows_in(name)
                self.held.pop(name, None)
        return lost_rows

    def files(self) -> list[str]:
        return [path.name for path in self._folder.glob("[0-9]*-*-[0-9]*.batch")]

    def left_behind(self) -> list[str]:
        """Wait for a running gateway to load the files that are here now. Gives those that none has."""
        names, deadline_s = set(self.files()), time.monotonic() + _LOADED_WITHIN_S
        while names and time.monotonic() < deadline_s:
            time.sleep(0.05)
            names &= set(self.files())
        return list(names)

    def names(self) -> list[str]:
        """Oldest first."""
        return sorted([*self.files(), *self.held.copy()])

    def read(self, name: str) -> bytes:
        return self.held.get(name) or (self._folder / name).read_bytes()

    def remove(self, names: list[str]) -> None:
        if files := [name for name in names if not self.held.pop(name, None)]:
            for name in files:
                (self._folder / name).unlink(missing_ok=True)
            # The database may now forget these batches, so a power cut must not bring them back.
            with _opened(self._folder) as descriptor:
                os.fsync(descriptor)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold this to read, change or remove batches. Gateways and commands can share a folder."""
        with _locked(self._folder.parent, fcntl.LOCK_EX):
            yield

    def copy_to(self, data_dir: Path) -> list[str]:
        """Gives the names of the files, which must be claimed."""
        names, folder = self.files(), data_dir / self._folder.name
        folder.mkdir()
        for name in names:
            shutil.copyfile(self._folder / name, folder / name)
        return names

    def prune(self, row_wanted: Wanted, text_wanted: Wanted, keeps_damaged: bool = True) -> None:
        if not self._folder.is_dir():
            return
        with self.claimed():
            with _locked(self._folder, fcntl.LOCK_EX):
                # No gateway is writing, so these are what a crash left.
                for draft in self._folder.glob("*.new"):
                    draft.unlink()
            for name in self.files():
                try:
                    self._prune(name, row_wanted, text_wanted)
                except msgspec.DecodeError:
                    # Loading would report and remove it. Until then it may hold anybody's text.
                    if not keeps_damaged:
                        log.error(
                            "the spill file %s is damaged, and its %d rows are lost", name, rows_in(name)
                        )
                        self.remove([name])

    def _add(self, name: str, data: bytes, room_bytes: float) -> None:
        if len(data) > room_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(self._folder, fcntl.LOCK_SH):
            self._write(name, data)

    def _prune(self, name: str, row_wanted: Wanted, text_wanted: Wanted) -> None:
        batch = decode_batch(self.read(name))
        entries = ((values, clean_entry(values)) for values in batch.entries)
        kept = Batch(
            [values for values, entry in entries if row_wanted(entry.tenant or "", entry.at_s)],
            [exchange for exchange in batch.exchanges if text_wanted(exchange.tenant, exchange.at_s)],
        )
        if not kept.entries and not kept.exchanges:
            self.remove([name])
        elif len(kept.entries) + len(kept.exchanges) < len(batch.entries) + len(batch.exchanges):
            # Under the same name, by which the database knows whether it has the batch.
            self._write(name, msgspec.msgpack.encode(kept))

    def _write(self, name: str, data: bytes) -> None:
        draft = self._folder / f"{name}.new"
        try:
            draft.touch(mode=0o600)
            draft.write_bytes(data)
            if os.geteuid() == 0:  # A command run with sudo must leave a file that the gateway can read.
                with suppress(PermissionError):
                    os.chown(draft, self._folder.stat().st_uid, -1)
            draft.rename(self._folder / name)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, mode)
        yield

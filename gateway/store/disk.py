"""Room on the data folder's disk.

SQLite needs room even to revoke a key or to delete a row. A file holds that room back from other writers,
and gives it up while such work runs.
"""

import fcntl
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.store.sql import is_sqlite
from gateway.store.sqlite import FILE

_RESERVE = "reserve"
_MB = 2**20
# A deleted row is overwritten by way of the log, so the reserve grows to hold the largest that there can be.
_LEAST_RESERVE_BYTES, _MOST_RESERVE_BYTES = _MB, 64 * _MB
# Text stops this far short of a full disk, so that the ledger can go on.
_LEDGER_BYTES = 256 * _MB
# On a small disk, neither takes more than this.
_DISK_SHARE = 1 / 8


class DiskFull(SQLAlchemyError):
    def __init__(self) -> None:
        super().__init__("the disk is full, but for the room that is kept to revoke keys and delete text")


def spare_bytes(folder: Path) -> float:
    """What can be written without taking from the reserve. Negative if that cannot be made whole."""
    with suppress(OSError):
        if (disk := shutil.disk_usage(folder)).total:
            return disk.free - max(0, _wanted_bytes(folder) - _size(folder / _RESERVE))
    # Where the disk does not tell, a write finds out.
    return math.inf


def require_room(database: Engine) -> None:
    """For a gateway's routine writes, which would otherwise use up the reserve while it is lent."""
    if (folder := folder_of(database)) and spare_bytes(folder) < 0:
        raise DiskFull


def has_room_for_text(connection: Connection, size_bytes: int) -> bool:
    """Always so on PostgreSQL, which does not tell of its disk."""
    if not (folder := folder_of(connection.engine)):
        return True
    spare, margin = spare_bytes(folder), min(_LEDGER_BYTES, _DISK_SHARE * shutil.disk_usage(folder).total)
    # Text is written to the log, and from there to the database, where it first fills what was deleted.
    lacking = margin + 2 * size_bytes - spare
    return lacking <= 0 or (spare > size_bytes and unused_bytes(connection) >= lacking)


def unused_bytes(connection: Connection) -> int:
    """In SQLite's file, which does not shrink when rows are deleted."""
    query = "select freelist_count * page_size from pragma_freelist_count, pragma_page_size"
    return int(connection.exec_driver_sql(query).scalar_one())


def folder_of(database: Engine) -> Path | None:
    return Path(str(database.url.database)).parent if is_sqlite(database) else None


def keep_reserve(folder: Path) -> None:
    """Bring it to its size, as far as the disk allows and unless it is lent."""
    with suppress(OSError):
        if _size(folder / _RESERVE) == (wanted := _wanted_bytes(folder)):
            return
        with (folder / _RESERVE).open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = _size(folder / _RESERVE)
            more = min(wanted - held, shutil.disk_usage(folder).free)
            if more <= 0:
                file.truncate(held + more)
            elif hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), held, more)
            else:
                file.write(bytes(more))


@contextmanager
def reserve_lent(folder: Path | None) -> Iterator[None]:
    """If the disk is nearly full, free the reserve meanwhile. Any number of processes may do so at once."""
    with ExitStack() as stack:
        with suppress(OSError):
            if folder and shutil.disk_usage(folder).free < _wanted_bytes(folder):
                file = (folder / _RESERVE).open("r+b")
                stack.callback(keep_reserve, folder)
                fcntl.flock(stack.enter_context(file), fcntl.LOCK_SH)
                file.truncate(0)
        yield


def _wanted_bytes(folder: Path) -> int:
    stored = _size(folder / FILE) + _size(folder / f"{FILE}-wal")
    most = min(_MOST_RESERVE_BYTES, _DISK_SHARE * shutil.disk_usage(folder).total)
    return _LEAST_RESERVE_BYTES + int(min(stored, most)) // _MB * _MB


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

"""A data folder as it is at one moment, in one tar file. Gateways may be running."""

import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gateway.ledger.write.spill import Spill, rows_in
from gateway.store.errors import StoreError
from gateway.store.marks import MARKS
from gateway.store.sqlite import BUSY_TIMEOUT_S, FILE


class Backup(NamedTuple):
    ledger_rows: int
    keys: int
    has_secret: bool
    size_bytes: int


def back_up(data_dir: Path, secret: str | None, target: Path) -> Backup:
    """`secret` is the setting. The store is not migrated, so that a backup before an upgrade stays as it was.

    `target` appears only once it is whole and on the disk. Failures are `StoreError`.
    """
    try:
        with TemporaryDirectory(prefix=f".{target.name[:100]}.", dir=target.parent) as name:
            copy, draft = Path(name) / "data", Path(name) / "backup.tar"
            copy.mkdir()
            ledger_rows, keys = _copy_store(data_dir, copy)
            for file in ("secret", *MARKS):
                if (data_dir / file).exists():
                    (copy / file).write_bytes((data_dir / file).read_bytes())
            if secret:
                (copy / "secret").write_bytes(secret.encode())
            _pack(copy, draft, (data_dir / FILE).stat())
            backup = Backup(ledger_rows, keys, (copy / "secret").exists(), draft.stat().st_size)
            draft.rename(target)
        _sync(target.parent)
        return backup
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot copy {data_dir} to {target}: {error}") from None


def _copy_store(data_dir: Path, copy: Path) -> tuple[int, int]:
    """Gives the number of ledger rows and of keys."""
    spill, address = Spill(data_dir), f"{(data_dir / FILE).absolute().as_uri()}?mode=rw"
    with (
        closing(sqlite3.connect(address, BUSY_TIMEOUT_S, isolation_level=None, uri=True)) as source,
        closing(sqlite3.connect(copy / FILE)) as database,
    ):
        # While the files are claimed none moves into the database, so each row is in one of the two.
        with spill.claimed():
            source.execute("begin")
            source.execute("select count(*) from sqlite_master").fetchall()
            batches = spill.copy_to(copy)
        source.backup(database)
        source.execute("rollback")
        if (verdict := database.execute("pragma quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(f"the database is damaged: {verdict}")
        # A crash can leave the file of a batch that is loaded.
        loaded = {name for (name,) in database.execute("select id from ledger_batches")}
        rows, keys = (
            database.execute(f"select count(*) from {table}").fetchone()[0]
            for table in ("ledger_calls", "api_keys")
        )
    return rows + sum(rows_in(name) for name in batches if name not in loaded), keys


def _pack(copy: Path, draft: Path, owner: os.stat_result) -> None:
    def private(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mode = 0o700 if member.isdir() else 0o600
        # Unpacked by root, the files must be the gateway's, whoever took the backup.
        member.uid, member.gid, member.uname, member.gname = owner.st_uid, owner.st_gid, "", ""
        member.mtime = int(member.mtime)
        return member

    draft.touch(mode=0o600)
    with tarfile.open(draft, "w") as archive:
        for path in sorted(copy.iterdir()):
            archive.add(path, path.name, filter=private)
    _sync(draft)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

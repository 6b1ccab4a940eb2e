"""Hold a gateway to the SQLite files that it started on.

If they are replaced, open connections keep the old files and new connections get the new ones. The gateway
would then read revoked keys, and confirm writes that nobody finds again.
"""

import sqlite3
from pathlib import Path

import sqlalchemy

from gateway.store.sql import is_sqlite


class FileGuard:
    """Once the files have been replaced or removed, `fault` says so and every use of the database fails."""

    def __init__(self, database: sqlalchemy.Engine) -> None:
        self.fault: str | None = None
        self._held = None
        if not is_sqlite(database):
            return
        # While a connection is open, SQLite keeps its log files, and no new file can get their numbers.
        self._held = database.raw_connection()
        self._held.detach()
        self._held.cursor().execute("pragma schema_version").fetchall()
        paths = (Path(f"{database.url.database}{suffix}").absolute() for suffix in ("", "-wal", "-shm"))
        self._identities = {path: _identity(path) for path in paths}
        # Before connecting too, which would create a missing file.
        for event in ("do_connect", "checkout"):
            sqlalchemy.event.listen(database, event, self._check)

    def close(self) -> None:
        if self._held:
            self._identities = {}
            self._held.close()

    def _check(self, *_: object) -> None:
        for path, identity in self._identities.items():
            if not self.fault and _identity(path) != identity:
                self.fault = f"{path} was replaced or removed while the gateway ran"
        if self.fault:
            raise sqlite3.OperationalError(self.fault)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino

"""The keys in force, in memory, and the threads that follow their sources."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

import sqlalchemy

from gateway.config.keys import KEYLESS, Caller, key_digest, supplied_keys
from gateway.config.origins import is_loopback
from gateway.config.settings import Settings, SettingsError
from gateway.store.errors import reason
from gateway.store.folder import Store
from gateway.store.keys import digest_of, stored_keys
from gateway.store.marks import HAD_KEYS, HAD_KEYS_AND_NO_AUTH, find_marks, mark_folder, set_marks
from gateway.store.salts import stored_nonces, tenant_digest

log = logging.getLogger(__name__)

POLL_S = 0.5


class KeyStore:
    """Raises `SettingsError` if a source cannot be read, or if the gateway would be open by accident."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._database, self._folder, self._path = store.database, store.folder, settings.keys_file
        self._marks = [HAD_KEYS, HAD_KEYS_AND_NO_AUTH] if settings.no_auth else [HAD_KEYS]
        self._is_marked, self._secret = False, store.secret
        self._given = supplied_keys((key.get_secret_value() for key in settings.keys), store.secret)
        self._stored: Mapping[bytes, Caller] = {}
        self._valid_until_s: Mapping[bytes, float] = {}
        self._filed: Mapping[bytes, Caller] = {}
        self._file_bytes: bytes | None = None
        self._nonces: Mapping[bytes, bytes] = {}
        # Never unset: the loss of the last key must not open the gateway.
        self.required = bool(self._given or self._path)
        self._read_store()
        self._read_file()
        if not self.required:
            with _reading_store():
                _check_may_run_open(settings, find_marks(self._database, self._folder))

    def caller(self, key: str) -> Caller | None:
        digest = key_digest(key)
        if digest in self._valid_until_s and self.expired_at_s(key):
            return None
        caller = self._given.get(digest) or self._filed.get(digest) or self._stored.get(digest)
        return caller and self.with_nonce(caller)

    def tenants(self) -> set[str]:
        """Those that can call."""
        if not self.required:
            return {KEYLESS.tenant}
        return {each.tenant for keys in (self._given, self._filed, self._stored) for each in keys.values()}

    def expired_at_s(self, key: str) -> float | None:
        until_s = self._valid_until_s.get(key_digest(key))
        return until_s if until_s and until_s <= time.time() else None

    def with_nonce(self, caller: Caller) -> Caller:
        nonce = self._nonces and self._nonces.get(tenant_digest(caller.tenant))
        return caller._replace(nonce=nonce) if nonce else caller

    @contextmanager
    def following(self) -> Iterator[None]:
        stop = threading.Event()
        # A daemon for each source, so that one that hangs holds up neither the other nor the exit.
        threads = [
            threading.Thread(target=_follow, args=(read, stop), name="keys", daemon=True)
            for read in ([self._read_store, self._read_file] if self._path else [self._read_store])
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join(POLL_S)
            if self.required:
                # It may be stopping because its folder was removed, and be started again at once.
                with suppress(OSError):
                    mark_folder(self._folder, self._marks)

    def _read_store(self) -> None:
        with _reading_store():
            keys, self._nonces = stored_keys(self._database), stored_nonces(self._database)
        unrevoked = {digest_of(key): key for key in keys if key.revoked_s is None}
        self._valid_until_s = {d: key.valid_until_s for d, key in unrevoked.items() if key.valid_until_s}
        self._stored = {
            digest: Caller(key.owner, key.admin, key_id=key.id) for digest, key in unrevoked.items()
        }
        if keys:
            self.required = True
        if self.required and not self._is_marked:
            # A full disk must not stop a gateway that has keys. The next read tries again.
            with suppress(OSError, sqlalchemy.exc.SQLAlchemyError):
                set_marks(self._database, self._folder, self._marks)
                self._is_marked = True

    def _read_file(self) -> None:
        if self._path is None:
            return
        try:
            previous, self._file_bytes = self._file_bytes, self._path.read_bytes()
            # A file that is being rewritten can be caught empty, so a change counts once it is seen twice.
            if previous in (None, self._file_bytes):
                self._filed = supplied_keys(self._file_bytes.decode("utf-8-sig").splitlines(), self._secret)
        except (OSError, ValueError) as why:
            cause = "it is not UTF-8" if isinstance(why, UnicodeError) else getattr(why, "strerror", why)
            raise SettingsError(f"keys_file: cannot use {self._path}: {cause}") from None


def _check_may_run_open(settings: Settings, marks: Collection[str]) -> None:
    lost = (
        "keys: this gateway has had keys and now has none, so it would serve anyone. Restore its store or "
        "its `keys` or `keys_file`, or make a key with `warmline keys create TENANT`. To run without keys, "
    )
    if HAD_KEYS_AND_NO_AUTH in marks:
        raise SettingsError(lost + "run `warmline keys reset`; --no-auth was already set while it had them")
    if marks and not settings.no_auth:
        raise SettingsError(lost + "pass --no-auth")
    if not (settings.no_auth or is_loopback(settings.host)):
        raise SettingsError(
            f"host: anyone who can reach {settings.host} could use the gateway, which has no keys. "
            "Make one with `warmline keys create TENANT`, or pass --no-auth"
        )


@contextmanager
def _reading_store() -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise SettingsError(f"cannot read keys from the store: {reason(error)}") from None


def _follow(read: Callable[[], None], stop: threading.Event) -> None:
    fault = None
    while not stop.wait(POLL_S):
        try:
            read()
            fault = None
        # Whatever went wrong, this thread must live, or no key could be revoked any more.
        except Exception as error:
            if fault != (fault := str(error)):
                log.warning("%s; the keys last read stay in force", fault)

"""How a command has the gateways of a data folder store what they hold in memory. It needs no port or key.

Each gateway keeps a file locked in `running/`. A command puts a request beside that file, and the gateway
removes the request once it has flushed.
"""

import asyncio
import fcntl
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gateway.store.disk import reserve_lent

log = logging.getLogger(__name__)

_FOLDER = "running"
_POLL_S = 0.25


class FlushRequests:
    """A gateway's side."""

    def __init__(self, data_dir: Path) -> None:
        self._lock = data_dir / _FOLDER / f"{secrets.token_hex(8)}.lock"

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Meanwhile, commands wait for this gateway."""
        with ExitStack() as stack:
            try:
                self._announce(stack)
            except OSError as error:
                log.warning("`warmline backup` will not wait for this gateway's latest calls: %s", error)
            yield

    async def keep_answering(self, flush: Callable[[], Awaitable[bool]]) -> None:
        """`flush` tells whether it has stored everything."""
        while True:
            await asyncio.sleep(_POLL_S)
            with suppress(OSError):
                requests = list(self._lock.parent.glob(f"{self._lock.stem}.*.request"))
                if requests and await flush():
                    for request in requests:
                        request.unlink(missing_ok=True)

    def _announce(self, stack: ExitStack) -> None:
        folder, draft = self._lock.parent, self._lock.with_suffix(".new")
        folder.mkdir(mode=0o700, exist_ok=True)
        # It gets its name once it is locked, or another gateway could take it for what a crash has left.
        fcntl.flock(stack.enter_context(draft.open("w")), fcntl.LOCK_EX)
        draft.rename(self._lock)
        stack.callback(_remove, self._lock)
        for lock in folder.glob("*.lock"):
            if not _is_held(lock):
                _remove(lock)


def flush_gateways(data_dir: Path, timeout_s: float) -> bool:
    """False if one of them has neither flushed nor stopped by then."""
    deadline_s, token = time.monotonic() + timeout_s, secrets.token_hex(8)
    locks = filter(_is_held, (data_dir / _FOLDER).glob("*.lock"))
    requests = {lock: lock.with_suffix(f".{token}.request") for lock in locks}
    try:
        with reserve_lent(data_dir if requests else None):
            for request in requests.values():
                request.touch()
        while any(request.exists() and _is_held(lock) for lock, request in requests.items()):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S / 10)
        return True
    finally:
        for request in requests.values():
            request.unlink(missing_ok=True)


def _is_held(lock: Path) -> bool:
    try:
        with lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove(lock: Path) -> None:
    with suppress(OSError):
        for path in list(lock.parent.glob(f"{lock.stem}.*")):
            path.unlink(missing_ok=True)

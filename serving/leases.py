"""What the launchers on one machine know of each other: a locked file each, in /dev/shm.

The kernel drops a lock however its holder ends, so an unlocked lease is a dead launcher's.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from serving.host_memory import SHM

_NAME = "warmline-" + "[0-9a-f]" * 16
_LOCK_WAIT_S = 5


class Lease:
    """It reserves memory that is not yet in use, and owns the files in /dev/shm that have its name."""

    def __init__(self) -> None:
        self.name = f"warmline-{secrets.token_hex(8)}"
        self._descriptor: int | None = None
        _settle()
        # Without a /dev/shm to write to, there is no RAM tier to account for either.
        with suppress(OSError):
            draft = SHM / f"{self.name}.new"
            self._descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(".lease"))

    @property
    def files(self) -> str:
        """A glob."""
        return str(SHM / f"*{self.name}*")

    def reserve(self, size_bytes: int) -> None:
        """Give 0 once the memory is in use, since the kernel's figures then show it."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.pwrite(self._descriptor, b"%20d" % size_bytes, 0)

    def close(self) -> None:
        if self._descriptor is not None:
            _remove(self.name)
            os.close(self._descriptor)
            self._descriptor = None


@contextmanager
def reservations() -> Iterator[int]:
    """The bytes that launchers have reserved. Others wait meanwhile, so that no two take the same memory."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(SHM, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline_s = time.monotonic() + _LOCK_WAIT_S
            while not _try_lock(descriptor, fcntl.LOCK_EX) and time.monotonic() < deadline_s:
                time.sleep(0.01)
        yield _settle()


def _settle() -> int:
    """Sum the live leases and remove what the dead left. In a pod, /dev/shm outlasts a killed container."""
    return sum(map(_reserved_bytes, SHM.glob(f"{_NAME}.lease")))


def _reserved_bytes(lease: Path) -> int:
    with suppress(OSError, ValueError), ExitStack() as stack:
        descriptor = os.open(lease, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        if not _try_lock(descriptor, fcntl.LOCK_SH):
            return max(0, int(os.read(descriptor, 20)))
        _remove(lease.stem)
    return 0


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove(name: str) -> None:
    # The lease goes last, so that a removal that is cut short is taken up again.
    for path in sorted(SHM.glob(f"*{name}*"), key=lambda path: path.suffix == ".lease"):
        with suppress(OSError):
            path.unlink()

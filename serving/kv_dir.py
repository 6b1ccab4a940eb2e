"""The folder in which replicas share their KV cache, and who may open it."""

import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from serving.errors import ServingError
from serving.host_memory import in_pod


@dataclass(frozen=True)
class KvDir:
    path: Path
    max_bytes: int
    max_age_s: float

    @property
    def root(self) -> Path:
        """Warmline writes and deletes only here, so `path` may hold other things."""
        return self.path / "warmline-kv"

    def is_private(self) -> bool:
        with suppress(FileNotFoundError):
            mode = self.root.lstat().st_mode
            return stat.S_ISDIR(mode) and not mode & 0o077
        return False

    def make_private(self) -> None:
        """Its files derive from prompts, and whoever can write them can change the model's answers."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_parent()
            self.root.mkdir(mode=0o700, exist_ok=True)
            self._close_root()
        except FileExistsError as error:
            raise ServingError(f"--kv-dir: {error.filename} is a file, and not a folder") from error
        except OSError as error:
            raise ServingError(f"--kv-dir: cannot use {self.path}: {error.strerror}") from error

    def _check_parent(self) -> None:
        # Volumes are often open to all, and only the pods that mount one can reach it.
        if in_pod(os.environ):
            return
        info = self.path.stat()
        writers = stat.S_IWOTH | (stat.S_IWGRP if info.st_gid != os.getegid() else 0)
        if info.st_mode & writers and not info.st_mode & stat.S_ISVTX:
            raise ServingError(
                f"--kv-dir: other users could replace what is in {self.path}. "
                "Run `chmod go-w` or `chmod +t` on it, or choose another folder"
            )

    def _close_root(self) -> None:
        info = self.root.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid not in (os.geteuid(), self._own_uid()):
            raise ServingError(
                f"--kv-dir: {self.root} is a link or another user's. Run its replicas as one user"
            )
        if info.st_mode & stat.S_IWOTH:
            raise ServingError(
                f"--kv-dir: any user can write to {self.root}, so what it holds cannot be trusted. "
                "Delete it. If it comes back so, mount its file system with modes that admit only this user"
            )
        # Kubernetes opens a volume to the pod's fsGroup when it first mounts it.
        if info.st_mode & 0o077:
            self.root.chmod(0o700)
            if not self.is_private():
                raise ServingError(
                    f"--kv-dir: {self.root} cannot be made private. "
                    "Mount its file system with modes that admit only this user"
                )

    def _own_uid(self) -> int:
        """A network file system may store this user's files under another id."""
        if self.root.stat().st_uid == os.geteuid():
            return os.geteuid()
        with tempfile.TemporaryFile(dir=self.path) as file:
            return os.fstat(file.fileno()).st_uid

"""A digest of all that a folder of weights holds. A file is read whole only once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

_CHUNK_BYTES = 8 * 2**20
_PROBES, _PROBE_BYTES = 16, 4096
_THREADS = 8
# A file can change again within one tick of its file system's clock, and keep its times.
_SETTLED_S = 2


class Stamp(NamedTuple):
    """It changes whenever the file does. No copy or tool can set `changed_ns` back."""

    name: str
    size_bytes: int
    modified_ns: int
    changed_ns: int
    inode: int


def stamps(path: Path) -> tuple[Stamp, ...]:
    """Of a file, or of a folder's files, less those that only a download or a run leaves there."""
    files = [path] if path.is_file() else []
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    found = []
    for file in sorted(filter(Path.is_file, files)):
        info = file.stat()
        name = str(file.relative_to(path))
        found.append(Stamp(name, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino))
    return tuple(found)


def digest(path: Path, files: tuple[Stamp, ...], known: Path) -> str:
    """It is the same for the same names and contents. `known` is a folder that keeps large files' digests."""
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(lambda stamp: (stamp.name, _file_digest(path / stamp.name, stamp, known)), files)
        return xxhash.xxh3_128_hexdigest(repr(list(digests)).encode())


def _file_digest(path: Path, stamp: Stamp, known: Path) -> str:
    is_worth_keeping = stamp.size_bytes > _CHUNK_BYTES and time.time() - stamp.changed_ns / 1e9 > _SETTLED_S
    with path.open("rb") as file:
        # Images that are built reproducibly give all files the same times, so some content counts too.
        name = xxhash.xxh3_128(repr(stamp).encode())
        for index in range(_PROBES):
            name.update(os.pread(file.fileno(), _PROBE_BYTES, index * stamp.size_bytes // _PROBES))
        note = known / name.hexdigest()
        with suppress(OSError, ValueError):
            if len(text := note.read_text()) == 32:  # Another launcher may be writing it.
                return text
        whole = xxhash.xxh3_128()
        while chunk := file.read(_CHUNK_BYTES):
            whole.update(chunk)
        is_unchanged = os.fstat(file.fileno()).st_ctime_ns == stamp.changed_ns
    if is_worth_keeping and is_unchanged:
        with suppress(OSError):
            known.mkdir(exist_ok=True)
            note.write_text(whole.hexdigest())
    return whole.hexdigest()

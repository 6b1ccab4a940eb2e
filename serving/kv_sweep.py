"""Keeping the shared folder within its bounds, since vLLM never deletes from it.

vLLM spreads its files evenly over 4,096 shards by their hashes, so a few shards tell how large the folder is
and how old, however many files it has. Only when something must go is all of it read. What goes is decided by
times and not by counts, so launchers that sweep one folder at once remove the same files and need no lock.
"""

import errno
import math
import os
import random
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from serving.errors import ServingError
from serving.kv_dir import KvDir
from serving.progress import Progress

SAMPLE_FILES = 5000
# Removal starts short of each bound, since engines go on writing, and goes further, so that it is seldom due.
_START_SHARE, _END_SHARE = 0.9, 0.8
_DISK_SHARE_KEPT = 0.1
# Most files have a folder to themselves.
_FOLDER_BYTES = 4096
_LEAST_PAUSE_S, _MOST_PAUSE_S = 1, 15
# On a network file system, a sweep mostly waits.
_THREADS = 8

# KEY/MODEL_DIGEST_rRANK/SHARD/LEAF/BLOCK. Nothing of another shape is removed, and no link is followed.
_KEY = re.compile(r"[0-9a-f]{32}")
_RANK = re.compile(r".*_[0-9a-f]{12}_r\d+")
_SHARD = re.compile(r"[0-9a-f]{3}")
_LEAF = re.compile(r"[0-9a-f]{2}_g\d+")
_BLOCK = re.compile(r"[0-9a-f]{16,}\.bin(_[0-9a-f]+\.tmp)?")


class Block(NamedTuple):
    used_s: float
    written_s: float
    size_bytes: int
    path: str = ""


class Cutoff(NamedTuple):
    """A block goes if it was last used, or was written, no later than this."""

    used_s: float
    written_s: float

    def removes(self, block: Block) -> bool:
        return block.used_s <= self.used_s or block.written_s <= self.written_s


def choose_cutoff(
    sample: Sequence[Block], scale: float, limit_bytes: float, max_age_s: float, now_s: float
) -> Cutoff | None:
    """None if nothing is due. The folder holds `scale` times the sample."""
    is_full = scale * sum(block.size_bytes for block in sample) > _START_SHARE * limit_bytes
    is_old = any(now_s - block.written_s > _START_SHARE * max_age_s for block in sample)
    if not (sample and (is_full or is_old)):
        return None
    cutoff, kept_bytes = Cutoff(-math.inf, now_s - _END_SHARE * max_age_s), 0.0
    for block in sorted((block for block in sample if not cutoff.removes(block)), reverse=True):
        kept_bytes += scale * block.size_bytes
        if kept_bytes > _END_SHARE * limit_bytes:
            return cutoff._replace(used_s=block.used_s)
    return cutoff


def spare_disk_bytes(folder: Path) -> float:
    """Negative when the disk is fuller than the folder may leave it."""
    disk = shutil.disk_usage(folder)
    # Its total includes blocks that only root may use. A file system that tells no size has no such bound.
    return disk.free - _DISK_SHARE_KEPT * (disk.used + disk.free) if disk.total else math.inf


def sweep(kv_dir: KvDir, stopping: threading.Event) -> None:
    shards = _shards(kv_dir.root)
    random.shuffle(shards)
    sample: list[Block] = []
    sampled = 0
    while sampled < len(shards) and len(sample) < SAMPLE_FILES and not stopping.is_set():
        sample += _blocks(shards[sampled])
        sampled += 1
    scale = len(shards) / max(1, sampled)
    held_bytes = scale * sum(block.size_bytes for block in sample)
    limit_bytes = min(kv_dir.max_bytes, held_bytes + spare_disk_bytes(kv_dir.root))
    cutoff = choose_cutoff(sample, scale, limit_bytes, kv_dir.max_age_s, time.time())
    if cutoff and not stopping.is_set():
        with ThreadPoolExecutor(_THREADS) as pool:
            removals = [pool.submit(_remove, shard, cutoff, stopping) for shard in shards]
        # Only now, so that one file that cannot be removed does not keep all the others.
        for removal in removals:
            removal.result()


@contextmanager
def sweeping(kv_dir: KvDir, progress: Progress) -> Iterator[None]:
    limits = f"{kv_dir.max_bytes / 2**30:g} GiB and {kv_dir.max_age_s / 3600:g} hours"
    progress.say(f"Keeping {kv_dir.root} within {limits}")
    if spare_disk_bytes(kv_dir.root) <= 0:
        progress.say("Its disk is nine tenths full, so the folder shrinks until it is not. Free some space")
    stopping = threading.Event()

    def keep_sweeping() -> None:
        complaint = ""
        while not stopping.is_set():
            started_s = time.monotonic()
            try:
                # vLLM makes the folder again, open to all, if someone deletes it.
                if not kv_dir.is_private():
                    kv_dir.make_private()
                sweep(kv_dir, stopping)
                complaint = ""
            except (ServingError, OSError) as error:
                if not complaint:
                    progress.say(complaint := f"Cannot keep {kv_dir.root} within its bounds: {error}")
            stopping.wait(min(max(_LEAST_PAUSE_S, 20 * (time.monotonic() - started_s)), _MOST_PAUSE_S))

    # It is not joined, since a network file system can hang.
    threading.Thread(target=keep_sweeping, name="kv-sweep", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def _shards(root: Path) -> list[list[str]]:
    """The folders of each shard, over all models."""
    shards = defaultdict(list)
    for key in _entries(str(root), _KEY):
        for rank in _entries(key.path, _RANK):
            for shard in _entries(rank.path, _SHARD):
                shards[shard.name].append(shard.path)
    return list(shards.values())


def _blocks(folders: Sequence[str]) -> list[Block]:
    leaves = (leaf for folder in folders for leaf in _entries(folder, _LEAF))
    return [block for leaf in leaves for block in _blocks_of(leaf.path)]


def _blocks_of(leaf: str) -> list[Block]:
    blocks = []
    for entry in _entries(leaf, _BLOCK, folders=False):
        with _may_be_gone():
            info = entry.stat(follow_symlinks=False)
            used_s = max(info.st_atime, info.st_mtime)
            blocks.append(Block(used_s, info.st_mtime, info.st_size + _FOLDER_BYTES, entry.path))
            # Linux notes only a file's first read after a change. This is a change that keeps both times.
            if info.st_atime_ns > info.st_ctime_ns:
                with suppress(OSError):
                    os.utime(entry.path, ns=(info.st_atime_ns, info.st_mtime_ns))
    return blocks


def _remove(folders: Sequence[str], cutoff: Cutoff, stopping: threading.Event) -> None:
    for folder in folders:
        if stopping.is_set():
            return
        for leaf in _entries(folder, _LEAF):
            blocks = _blocks_of(leaf.path)
            due = [block for block in blocks if cutoff.removes(block)]
            for block in due:
                with _may_be_gone():
                    Path(block.path).unlink()
            if len(due) == len(blocks):
                _remove_if_empty(leaf.path)
        _remove_if_empty(folder)


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        Path(folder).rmdir()


def _entries(folder: str, name: re.Pattern[str], folders: bool = True) -> list[os.DirEntry[str]]:
    with _may_be_gone(), os.scandir(folder) as entries:
        return [
            entry
            for entry in entries
            if name.fullmatch(entry.name)
            and (entry.is_dir if folders else entry.is_file)(follow_symlinks=False)
        ]
    return []


@contextmanager
def _may_be_gone() -> Iterator[None]:
    """Another launcher may have been first. If that is on another host, NFS calls the file stale."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise

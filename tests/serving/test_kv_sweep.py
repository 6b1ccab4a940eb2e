"""The shared folder's bounds and privacy."""

import math
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from serving import kv_sweep
from serving.errors import ServingError
from serving.kv_dir import KvDir
from serving.kv_sweep import Block, choose_cutoff, sweep, sweeping
from tests.fakes.background import wait_until

HOUR_S = 3600
# With its folder, a block counts for twice this.
SIZE = 4096
real_spare_disk_bytes = kv_sweep.spare_disk_bytes


@pytest.fixture(autouse=True)
def empty_disk_outside_a_pod(monkeypatch):
    monkeypatch.setattr(kv_sweep, "spare_disk_bytes", lambda _: math.inf)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


def folder_for(blocks, path):
    kv_dir = KvDir(path, blocks * 2 * SIZE, 24 * HOUR_S)
    kv_dir.make_private()
    return kv_dir


def store(kv_dir, ages_s, key="a", suffix=""):
    """As vLLM does."""
    rng, paths, now_s = random.Random(key + suffix), [], time.time()
    for age_s in ages_s:
        name = rng.randbytes(32).hex()
        leaf = kv_dir.root / (key * 32) / "org_model_0123456789ab_r0" / name[:3] / f"{name[3:5]}_g0"
        leaf.mkdir(parents=True, exist_ok=True)
        (path := leaf / f"{name}.bin{suffix}").write_bytes(bytes(SIZE))
        os.utime(path, (now_s - age_s,) * 2)
        paths.append(path)
    return paths


def kept(paths):
    return [index for index, path in enumerate(paths) if path.exists()]


def test_the_least_recently_used_go_first_whatever_their_model(tmp_path):
    kv_dir = folder_for(10, tmp_path)
    old, new = store(kv_dir, range(100, 110), "a"), store(kv_dir, range(10, 15), "b")
    os.utime(old[-1], (time.time(), old[-1].stat().st_mtime))
    sweep(kv_dir, threading.Event())
    assert (kept(old), kept(new)) == ([0, 1, 9], [0, 1, 2, 3, 4])
    assert len(list(kv_dir.root.glob("*/*/*/*"))) == 8


def test_a_file_goes_at_its_age_however_often_it_is_read(tmp_path):
    kv_dir = folder_for(100, tmp_path)
    paths = store(kv_dir, [HOUR_S, 24 * HOUR_S]) + store(kv_dir, [0, 24 * HOUR_S], suffix="_123.tmp")
    os.utime(paths[1], (time.time(), paths[1].stat().st_mtime))
    sweep(kv_dir, threading.Event())
    assert kept(paths) == [0, 2]


def test_the_folder_shrinks_when_its_disk_fills(tmp_path, monkeypatch):
    kv_dir = folder_for(1000, tmp_path)
    paths = store(kv_dir, range(20))
    disk = SimpleNamespace(total=1000 * SIZE, used=920 * SIZE, free=80 * SIZE)
    monkeypatch.setattr(kv_sweep, "spare_disk_bytes", real_spare_disk_bytes)
    monkeypatch.setattr(kv_sweep.shutil, "disk_usage", lambda _: disk)
    sweep(kv_dir, threading.Event())
    assert kept(paths) == list(range(8))


def test_nothing_that_is_not_a_block_of_ours_is_removed(tmp_path):
    kv_dir, elsewhere = folder_for(1, tmp_path / "kv"), folder_for(1, tmp_path / "elsewhere")
    [ours], [theirs] = store(kv_dir, [10**6]), store(elsewhere, [10**6])
    (kv_dir.root / ("b" * 32)).symlink_to(elsewhere.root / ("a" * 32))
    (link := ours.with_name("f" * 64 + ".bin")).symlink_to(theirs)
    others = [ours.with_name("notes.bin"), *(folder / ours.name for folder in ours.parents[1:6])]
    for path in others:
        path.write_bytes(bytes(SIZE))
        os.utime(path, (1, 1))
    sweep(kv_dir, threading.Event())
    assert not ours.exists()
    assert all(path.exists() for path in (theirs, link, *others))


def test_launchers_that_sweep_at_once_remove_no_more_than_one_would(tmp_path):
    kv_dir = folder_for(200, tmp_path)
    paths = store(kv_dir, range(400))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: sweep(kv_dir, threading.Event()), range(4)))
    assert kept(paths) == list(range(160))


def test_a_folder_within_its_bounds_is_only_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_sweep, "SAMPLE_FILES", 100)
    monkeypatch.setattr(kv_sweep, "random", random.Random(0))
    paths = store(folder_for(1, tmp_path), range(1000))
    read, blocks_of = [], kv_sweep._blocks_of
    monkeypatch.setattr(kv_sweep, "_blocks_of", lambda leaf: read.append(leaf) or blocks_of(leaf))
    sweep(folder_for(1500, tmp_path), threading.Event())
    assert len(read) < 110 and len(kept(paths)) == 1000
    sweep(folder_for(500, tmp_path), threading.Event())
    assert 250 < len(left := kept(paths)) < 550 and left == list(range(len(left)))


def test_a_sample_sets_a_cutoff_that_suits_the_whole():
    rng = random.Random(0)
    blocks = [Block(at_s := rng.expovariate(1), at_s, rng.choice([1, 2, 10])) for _ in range(50_000)]
    total, scale = sum(block.size_bytes for block in blocks), len(blocks) / kv_sweep.SAMPLE_FILES
    for limit in (0.3 * total, 0.7 * total, total):
        cutoff = choose_cutoff(rng.sample(blocks, kv_sweep.SAMPLE_FILES), scale, limit, math.inf, 100)
        assert (
            0.7 * limit < sum(block.size_bytes for block in blocks if not cutoff.removes(block)) < 0.9 * limit
        )


def test_a_folder_that_is_made_again_is_closed_again(tmp_path):
    kv_dir = folder_for(1, tmp_path)
    kv_dir.root.chmod(0o755)
    with sweeping(kv_dir, SimpleNamespace(say=print)):
        wait_until(kv_dir.is_private)


@pytest.mark.parametrize(
    ("outer", "inner", "is_pod", "complaint"),
    [
        (0o755, None, False, None),
        (0o1777, 0o755, False, None),
        (0o2777, 0o2770, True, None),
        (0o777, None, False, "other users could replace"),
        (0o700, 0o777, True, "cannot be trusted"),
    ],
)
def test_the_folder_is_made_private_or_refused(tmp_path, monkeypatch, outer, inner, is_pod, complaint):
    (path := tmp_path / "kv").mkdir()
    path.chmod(outer)
    if inner:
        (path / "warmline-kv").mkdir()
        (path / "warmline-kv").chmod(inner)
    if is_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "api")
    if complaint:
        with pytest.raises(ServingError, match=complaint):
            folder_for(1, path)
    else:
        assert folder_for(1, path).root.stat().st_mode & 0o777 == 0o700
    assert path.stat().st_mode & 0o7777 == outer


def test_a_link_a_file_or_another_users_folder_is_refused(tmp_path):
    (tmp_path / "warmline-kv").symlink_to(tmp_path)
    with pytest.raises(ServingError, match="is a link"):
        folder_for(1, tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ServingError, match="is a file, and not a folder"):
        folder_for(1, tmp_path / "file")
    if os.geteuid() == 0:
        os.chown(folder_for(1, tmp_path / "kv").root, 1234, 1234)
        with pytest.raises(ServingError, match="another user's"):
            folder_for(1, tmp_path / "kv")

import asyncio
import time
from contextlib import closing

import pytest

from gateway.state.cuts import ForcedCuts
from gateway.store.executor import StoreExecutor
from gateway.store.folder import StoreError, open_store
from gateway.store.tables import forced_cuts
from gateway.tasks import TaskSet
from tests.support.cuts import store_cut, stored_cuts


def test_the_secret_is_made_once_and_kept_private(tmp_path):
    folder = tmp_path / "100% new?" / "data"
    assert (
        open_store(folder, None).secret
        == open_store(folder, None).secret
        != open_store(tmp_path, None).secret
    )
    assert (folder / "secret").stat().st_mode & 0o777 == 0o600


def test_a_given_secret_is_not_written(tmp_path):
    assert open_store(tmp_path, "given").secret == b"given"
    assert not (tmp_path / "secret").exists()


def test_a_store_from_a_newer_version_or_a_damaged_one_is_refused(tmp_path):
    with open_store(tmp_path, None).database.begin() as connection:
        connection.exec_driver_sql("update alembic_version set version_num = '999'")
    with pytest.raises(StoreError, match="newer Warmline"):
        open_store(tmp_path, None)
    (tmp_path / "warmline.db").write_text("not a database " * 100)
    with pytest.raises(StoreError, match="not a database"):
        open_store(tmp_path, None)


def test_the_deepest_cut_is_read_back_under_its_own_terms_until_it_expires(tmp_path, monkeypatch):
    database = open_store(tmp_path, None).database
    for depth in (1, 1, 2):
        asyncio.run(store_cut(database, b"second", b"terms", depth, "a", 0))
    assert stored_cuts(database, [b"first", b"second", b"third"], b"terms") == {1: 2}
    assert stored_cuts(database, [b"first", b"second"], b"other terms") == {}
    next_month_s = time.time() + 30 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: next_month_s)
    assert stored_cuts(database, [b"first", b"second"], b"terms") == {}


def test_a_store_outage_fails_no_call(tmp_path):
    database = open_store(tmp_path, None).database
    with closing(StoreExecutor(database)) as executor:
        cuts = ForcedCuts(database, executor, TaskSet(), lambda *_: None)
        forced_cuts.drop(database)
        asyncio.run(cuts.remember(b"first", b"terms", 1, "a", 0))
    assert cuts.along([b"first"], lambda: b"terms") == {0: 1}

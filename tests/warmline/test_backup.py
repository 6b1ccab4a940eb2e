import fcntl
import itertools
import sqlite3
import stat
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from typer.testing import CliRunner

from gateway.cluster import budgets
from gateway.ledger import backup as packing
from gateway.ledger.write import ledger
from gateway.store.flush_requests import FlushRequests
from gateway.store.folder import open_store
from gateway.store.keys import create_key
from gateway.store.spending import stored_counts
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.ledger import call, new_ledger, run, stored_totals
from tests.support.messages import user
from warmline.cli import app
from warmline.commands import backup as command

HI = [user("hi")]


def backup(folder, file, *flags, **variables):
    return CliRunner().invoke(app, ["backup", str(file), "--data-dir", str(folder), *flags], env=variables)


def restore(file, folder):
    """As the docs say."""
    folder.mkdir(mode=0o700)
    subprocess.run(["tar", "-xf", file, "-C", folder], check=True)
    return folder


@pytest.fixture
def data(tmp_path):
    open_store(tmp_path / "data ?#%", None).database.dispose()
    (tmp_path / "out").mkdir()
    return tmp_path / "data ?#%"


def test_a_backup_under_load_restores_every_call_and_key_before_it(running, tmp_path, monkeypatch):
    # So that the calls are only in the gateway's memory, unless the command asks for them.
    monkeypatch.setattr(ledger, "SPILL_INTERVAL_S", 3600)
    monkeypatch.setattr(budgets, "_SHORTEST_PAUSE_S", 3600)
    engine, folder, file = running(FakeEngine()), tmp_path / "data", tmp_path / "backup.tar"
    database = open_store(folder, None).database
    first = {"x-api-key": create_key(database, "a")}
    answered, stop = [], threading.Event()

    def load(gateway):
        for _ in itertools.takewhile(lambda _: not stop.wait(0.01), range(2000)):
            answered.append(gateway.chat(HI, first).raise_for_status().headers["x-request-id"])

    with RunningGateway([engine.url], folder) as gateway, ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, gateway.wait_for_replicas()) for _ in range(3)]
        try:
            wait_until(lambda: len(answered) >= 20)
            last, before = {"x-api-key": create_key(database, "b")}, set(answered)
            result = backup(folder, file)
        finally:
            stop.set()
        assert [each.result() for each in loads] and result.exit_code == 0, result.output
    database.dispose()

    restored = restore(file, tmp_path / "restored")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (file, *restored.rglob("*"))} == {0o600, 0o700}
    assert (restored / "had-keys").exists()
    with RunningGateway([engine.url], restored) as gateway:
        rows = gateway.wait_for_replicas().rows()
        assert len(rows) == len({row.request_id for row in rows}) and before <= {r.request_id for r in rows}
        assert f"Ledger rows: {len(rows):,}. Stored keys: 2." in result.stdout
        spent = sum(count.tokens for count in stored_counts(gateway.app.ledger.database, 0))
        assert spent >= sum(row.output_tokens for row in rows if row.request_id in before) > 0
        assert [gateway.chat(HI, key).status_code for key in (last, {}, first)] == [200, 401, 200]
    # The secret is the same, so the engine's cache still serves the tenant.
    assert engine.received[-1].body["cache_salt"] == engine.received[0].body["cache_salt"]


def test_rows_that_are_loaded_while_the_database_is_copied_are_restored_once(data, tmp_path, monkeypatch):
    class Late(sqlite3.Connection):
        def backup(self, target):
            # The second pass forgets the names of the first one's files.
            assert source.flush()
            source.record(call())
            assert source.flush()
            super().backup(target)

    def connect(*arguments, uri=False, **options):
        if uri:
            return plain(*arguments, uri=True, factory=Late, **options)
        return plain(*arguments, **options)

    monkeypatch.setattr(ledger, "LOAD_INTERVAL_S", 3600)
    plain = sqlite3.connect
    with run(new_ledger(data)) as source, monkeypatch.context() as patch:
        assert source.flush()
        for _ in range(3):
            source.record(call())
        wait_until(lambda: source.spilled_rows == 3)
        patch.setattr(packing.sqlite3, "connect", connect)
        assert backup(data, tmp_path / "b.tar").exit_code == 0
        assert stored_totals(source) == (4, 40)
    with run(new_ledger(restore(tmp_path / "b.tar", tmp_path / "restored"))) as restored:
        assert restored.flush() and stored_totals(restored) == (3, 30)


def test_it_waits_for_a_gateway_that_lives_and_for_none_that_has_died(data, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_FLUSH_TIMEOUT_S", 0)
    with FlushRequests(data).announced():
        stuck = backup(data, tmp_path / "out/a.tar")
        assert (stuck.exit_code, list((tmp_path / "out").iterdir())) == (
            1,
            [],
        ) and "--no-wait" in stuck.stderr
        assert backup(data, tmp_path / "out/a.tar", "--no-wait").exit_code == 0
    (data / "running/crashed.lock").touch()
    assert backup(data, tmp_path / "out/b.tar").exit_code == 0
    with (data / "running/other.lock").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with FlushRequests(data).announced():
            pass
    assert [path.name for path in (data / "running").iterdir()] == ["other.lock"]


def test_a_secret_from_the_settings_is_kept_and_an_old_store_is_not_migrated(data, tmp_path):
    (data / "secret").unlink()
    with closing(sqlite3.connect(data / "warmline.db")) as database, database:
        database.execute("update schema_version set version_num = 'repairs'")
    assert "It has no secret" in backup(data, tmp_path / "without.tar").stderr
    assert backup(data, tmp_path / "with.tar", WARMLINE_SECRET="s" * 20).stderr == ""
    restored = restore(tmp_path / "with.tar", tmp_path / "restored")
    assert (restored / "secret").read_text() == "s" * 20
    for folder in (data, restored):
        with closing(sqlite3.connect(folder / "warmline.db")) as database:
            assert database.execute("select * from schema_version").fetchall() == [("repairs",)]


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_backup_that_fails_late_leaves_no_file(data, tmp_path, monkeypatch, fault):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(tarfile.TarFile, "add", fail)
    result = backup(data, tmp_path / "out/b.tar")
    assert result.exit_code and str(fault) in result.stderr and not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("change", "file", "variables", "message"),
    [
        (None, "out", {}, "exists"),
        (None, "out/no/b.tar", {}, "there is no folder"),
        (None, "out/b.tar", {"WARMLINE_DATABASE_URL": "postgresql://127.0.0.1:1/none"}, "pg_dump"),
        (lambda data: (data / "uses-postgresql").touch(), "out/b.tar", {}, "pg_dump"),
        (lambda data: (data / "warmline.db").unlink(), "out/b.tar", {}, "holds no warmline.db"),
        (lambda data: (data / "warmline.db").write_text("x" * 999), "out/b.tar", {}, "not a database"),
    ],
)
def test_what_cannot_be_backed_up_is_refused_by_name(data, tmp_path, change, file, variables, message):
    if change:
        change(data)
    result = backup(data, tmp_path / file, **variables)
    assert result.exit_code in (1, 2) and message in result.stderr and not list((tmp_path / "out").iterdir())

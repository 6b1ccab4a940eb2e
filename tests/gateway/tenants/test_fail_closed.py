"""What a gateway does when its keys or its files are taken from under it."""

import asyncio
import shutil
import threading
import time

import httpx
import psycopg
import pytest
from typer.testing import CliRunner

from gateway.app import Gateway
from gateway.config.settings import Settings, SettingsError
from gateway.store import postgres as driver
from gateway.store.folder import StoreError, existing_database, open_store
from gateway.store.keys import create_key, revoke_key
from gateway.tenants import key_store
from gateway.tenants.key_store import KeyStore
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.support.dialects import Responses
from tests.support.processes import gateway_process
from warmline.cli import app

KEYS = "a:0123456789abcdef"


class Deployment:
    def __init__(self, folder, database_url):
        self.folder, self.database_url = folder, database_url

    def needs_key(self, **settings):
        store = open_store(self.folder, None, self.database_url)
        try:
            return KeyStore(Settings(**settings), store).required
        finally:
            store.database.dispose()

    def keys(self, *words):
        words = ["keys", *words, "--data-dir", str(self.folder)]
        return CliRunner().invoke(app, words, env={"WARMLINE_DATABASE_URL": self.database_url}).exit_code

    def empty_database(self):
        if self.database_url:
            with psycopg.connect(self.database_url) as connection:
                connection.execute("drop schema public cascade; create schema public")
        else:
            (self.folder / "warmline.db").write_bytes(b"")


@pytest.fixture
def deployment(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(key_store, "POLL_S", 0.01)
    return Deployment(tmp_path / "data", database_url)


def test_an_emptied_database_opens_nothing_until_the_operator_says_so(deployment):
    assert deployment.keys("create", "a") == 0
    assert deployment.keys("reset") == 1
    deployment.empty_database()
    assert not deployment.needs_key(no_auth=True)
    with pytest.raises(SettingsError, match=r"has had keys.*pass --no-auth"):
        deployment.needs_key()
    assert deployment.keys("create", "a") == 0 and deployment.needs_key()


def test_supplied_keys_are_remembered_by_the_database_too(deployment):
    assert deployment.needs_key(keys=KEYS)
    for path in deployment.folder.iterdir():
        if path.name != "warmline.db":
            path.unlink()
    with pytest.raises(SettingsError, match="has had keys"):
        deployment.needs_key()


def test_no_auth_that_was_set_beside_keys_is_no_consent_to_their_loss(deployment):
    settings = {"host": "0.0.0.0", "no_auth": True}
    assert deployment.needs_key(keys=KEYS, **settings)
    deployment.empty_database()
    with pytest.raises(SettingsError, match="warmline keys reset"):
        deployment.needs_key(**settings)
    assert deployment.keys("reset") == 0
    assert not deployment.needs_key(**settings) and not deployment.needs_key()


def test_a_running_gateway_remembers_a_key_that_was_made_elsewhere_even_if_its_folder_is_removed(deployment):
    store = open_store(deployment.folder, None, deployment.database_url)
    with KeyStore(Settings(), store).following():
        create_key(store.database, "a")
        wait_until((deployment.folder / "had-keys").exists)
        shutil.rmtree(deployment.folder)
    store.database.dispose()
    deployment.empty_database()
    with pytest.raises(SettingsError, match="has had keys"):
        deployment.needs_key()


@pytest.mark.parametrize(
    ("settings", "says"), [({}, True), ({"no_auth": True}, True), ({"keys": KEYS}, False)]
)
def test_every_start_without_keys_says_so(tmp_path, caplog, settings, says):
    Gateway(Settings(data_dir=tmp_path, **settings)).file_guard.close()
    assert ("there are no API keys" in caplog.text) == says


def test_an_emptied_secret_is_refused(tmp_path):
    (tmp_path / "secret").write_text("\n")
    with pytest.raises(StoreError, match="secret is empty"):
        open_store(tmp_path, None)


def test_a_gateway_whose_folder_is_replaced_by_a_copy_takes_no_more_calls_and_exits(tmp_path, running):
    data, engine = tmp_path / "data", running(FakeEngine())
    database = open_store(data, None).database
    key = create_key(database, "a")
    database.dispose()
    gateway = running(gateway_process(tmp_path, [engine.url]))
    shutil.copytree(data, tmp_path / "copy")
    data.rename(tmp_path / "old")
    (tmp_path / "copy").rename(data)
    with existing_database(data) as database:
        assert revoke_key(database, key)
    assert gateway.process.wait(20) == 2
    assert "warmline.db was replaced or removed" in gateway.log.read_text()
    models = httpx.get(f"{gateway.start().url}/v1/models", headers={"x-api-key": key}, trust_env=False)
    assert models.status_code == 401


@pytest.mark.parametrize("name", ["warmline.db", "warmline.db-wal", "warmline.db-shm"])
def test_nothing_is_confirmed_or_ready_once_a_file_of_the_store_is_gone(start, tmp_path, monkeypatch, name):
    gateway, _ = start()
    # As a long call would, this keeps it from exiting before it is asked.
    asked = threading.Event()
    monkeypatch.setattr(gateway.app, "drain", lambda: asyncio.to_thread(asked.wait, 10))
    (tmp_path / "data" / name).unlink()
    assert Responses(gateway).post().status_code == 503
    assert [gateway.http.get(path).status_code for path in ("/ready", "/v1/models")] == [503, 503]
    asked.set()
    assert not (tmp_path / "data" / name).exists()


def test_no_connection_stays_with_a_postgresql_server_for_good(postgres, monkeypatch):
    monkeypatch.setattr(driver, "RECONNECT_S", 0.01)
    database, sessions = driver.connect(postgres.new_database()), set()
    for _ in range(2):
        with database.connect() as connection:
            sessions.add(connection.exec_driver_sql("select pg_backend_pid()").scalar())
        time.sleep(0.02)
    database.dispose()
    assert len(sessions) == 2

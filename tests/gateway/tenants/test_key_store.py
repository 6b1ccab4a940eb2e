from unittest.mock import ANY

import pytest
import sqlalchemy

from gateway.config.keys import Caller, key_id
from gateway.config.settings import Settings, SettingsError
from gateway.store.folder import open_store
from gateway.store.keys import create_key, revoke_key
from gateway.store.tables import api_keys
from gateway.tenants import key_store
from gateway.tenants.key_store import KeyStore
from tests.fakes.background import wait_until

ONE, TWO = "one-0123456789abcdef", "two-0123456789abcdef"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(key_store, "POLL_S", 0.01)
    return open_store(tmp_path, None)


def test_revoking_the_last_key_opens_nothing_even_after_a_restart(store, running, tmp_path):
    keys = KeyStore(Settings(), store)
    running(keys.following())
    assert not keys.required
    key = create_key(store.database, "app")
    assert wait_until(lambda: keys.required and keys.caller(key)) == Caller("app", key_id=ANY)
    assert revoke_key(store.database, key)
    wait_until(lambda: not keys.caller(key))
    assert keys.required and KeyStore(Settings(), store).required
    assert not any(key[-48:].encode() in path.read_bytes() for path in tmp_path.glob("warmline.db*"))


def test_a_store_outage_keeps_the_keys_and_lookups_never_query(store, running, caplog):
    key = create_key(store.database, "app")
    keys, statements = KeyStore(Settings(), store), []
    sqlalchemy.event.listen(store.database, "before_cursor_execute", lambda *call: statements.append(call))
    assert (keys.caller("wrong"), keys.caller(key), statements) == (
        None,
        Caller("app", key_id=key_id(key)),
        [],
    )
    running(keys.following())
    api_keys.drop(store.database)
    wait_until(lambda: "cannot read keys" in caplog.text)
    assert keys.caller(key)
    api_keys.create(store.database)
    later = create_key(store.database, "later")
    wait_until(lambda: keys.caller(later))


def test_a_key_file_is_followed_and_a_broken_one_changes_nothing(store, running, tmp_path, caplog):
    path = tmp_path / "keys"

    def mount(content):
        (tmp_path / "next").write_bytes(content)
        (tmp_path / "next").replace(path)

    mount(f"# Größe\r\n\r\n app : {ONE} # mine\r\n".encode("utf-8-sig"))
    keys = KeyStore(Settings(keys_file=path), store)
    running(keys.following())
    assert keys.caller(ONE) == Caller("app", key_id=ANY)
    for content, fault in [(f"\n{TWO}".encode(), "line 2: write TENANT:KEY"), (b"\xff", "not UTF-8")]:
        mount(content)
        wait_until(lambda fault=fault: fault in caplog.text)
    path.unlink()
    wait_until(lambda: "No such file" in caplog.text)
    assert keys.caller(ONE) and TWO not in caplog.text
    mount(f"ops:{TWO}:admin".encode())
    assert wait_until(lambda: keys.caller(TWO)) == Caller("ops", admin=True, key_id=ANY)
    assert not keys.caller(ONE)
    mount(b"")
    wait_until(lambda: not keys.caller(TWO))
    assert keys.required


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (f"a:{ONE}\nb:{ONE}", "line 2: .*another tenant"), (f"a:{ONE}:root", "line 1")],
)
def test_a_bad_key_file_stops_the_start(store, tmp_path, content, message):
    if content:
        (tmp_path / "keys").write_text(content)
    with pytest.raises(SettingsError, match=f"keys_file: .*{message}"):
        KeyStore(Settings(keys_file=tmp_path / "keys"), store)


def test_an_address_beyond_loopback_needs_keys_or_consent(store):
    with pytest.raises(SettingsError, match=r"host: .*--no-auth"):
        KeyStore(Settings(host="0.0.0.0"), store)
    assert not KeyStore(Settings(host="0.0.0.0", no_auth=True), store).required
    assert KeyStore(Settings(host="0.0.0.0", keys=f"a:{ONE}"), store).required
    create_key(store.database, "app")
    assert KeyStore(Settings(host="0.0.0.0"), store).required

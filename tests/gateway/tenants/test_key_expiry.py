import json
import time
from datetime import datetime
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from gateway.config.keys import key_digest, key_expiry_s
from gateway.config.settings import Settings
from gateway.ledger.write.deletion import Retention, sweep
from gateway.ledger.write.spill import Spill
from gateway.store.folder import open_store
from gateway.store.keys import create_key, stored_keys
from gateway.tenants import key_store
from gateway.tenants.authenticator import Authenticator
from warmline.cli import app


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setattr(key_store, "POLL_S", 0)
    return lambda *words: CliRunner().invoke(app, ["keys", *words, "--data-dir", str(tmp_path)])


@pytest.mark.parametrize(
    ("text", "expiry"),
    [
        ("90d", "2027-04-01T06:00Z"),
        (" 12h ", "2027-01-01T18:00Z"),
        ("600s", "2027-01-01T06:10Z"),
        ("2027-01-01", "2027-01-02T00:00Z"),
        ("2027-06-30 18:00", "2027-06-30T18:00Z"),
        ("2027-06-30T18:00+02:00", "2027-06-30T16:00Z"),
    ],
)
def test_an_expiry_is_a_lifetime_a_last_day_or_a_time(text, expiry):
    assert key_expiry_s(text, seconds("2027-01-01T06:00Z")) == seconds(expiry)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        *(("--expires", text, "a lifetime") for text in ("", "90", "3m", "-1d", "2100-02-30")),
        *(("--expires", text, "not in the future") for text in ("0d", "2001-01-01")),
        *(("--expires", text, "too far off") for text in ("999999999d", "9999-12-31")),
        *(("--label", text, "printable") for text in (" ", "a\nb", "\x1b[2J", "\udcff", "x" * 101)),
    ],
)
def test_a_bad_expiry_or_label_makes_no_key(keys, tmp_path, flag, value, message):
    result = keys("create", "search", flag, value)
    assert (result.exit_code, result.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in result.stderr


def test_a_key_works_until_it_expires_and_is_then_refused_with_the_time(keys, tmp_path, monkeypatch):
    key = keys("create", "search", "--label", "Zoë's laptop", "--expires", "2100-06-30").stdout.strip()
    lasting = keys("create", "search").stdout.strip()
    listed = [(row["label"], row["expires"]) for row in json.loads(keys("list", "--json").stdout)]
    assert listed == [("Zoë's laptop", "2100-07-01T00:00:00Z"), (None, None)]
    assert "Zoë's laptop" in keys("list").stdout
    authenticator = Authenticator(Settings(), key_store.KeyStore(Settings(), open_store(tmp_path, None)))

    def refusal(key, at):
        monkeypatch.setattr(key_store, "time", SimpleNamespace(time=lambda: seconds(at)))
        error = authenticator.authenticate("GET", "/v1/models", {"x-api-key": key}).refusal
        return error and (error.status, error.code, error.message)

    assert refusal(key, "2100-06-30T23:59:59Z") is refusal(lasting, "2200-01-01T00:00Z") is None
    expired = 401, "expired_api_key", "The API key expired at 2100-07-01T00:00:00Z."
    assert refusal(key, "2100-07-01T00:00Z") == expired


def test_supplied_keys_are_listed_with_the_ids_that_their_calls_get(
    keys, tmp_path, database_url, monkeypatch
):
    given, filed = "g" * 20, "f" * 20
    (tmp_path / "keys").write_text(f"ops:{filed}:admin\r\n", "utf-8-sig")
    variables = {"KEYS": f"app:{given}", "KEYS_FILE": str(tmp_path / "keys"), "DATABASE_URL": database_url}
    for name in filter(variables.get, variables):
        monkeypatch.setenv(f"WARMLINE_{name}", variables[name])
    store = open_store(tmp_path, None, database_url)
    known = key_store.KeyStore(Settings(), store)
    store.database.dispose()
    listed = json.loads(keys("list", "--all", "--json").stdout)
    assert [(row["id"], row["tenant"], row["role"], row["label"]) for row in listed] == [
        (known.caller(given).key_id, "app", "client", "(keys)"),
        (known.caller(filed).key_id, "ops", "admin", "(keys_file)"),
    ]
    assert json.loads(keys("list", "--json").stdout) == []


def test_an_expiring_key_is_unknown_to_an_older_gateway_and_its_row_outlasts_it(tmp_path, database_url):
    database = open_store(tmp_path, None, database_url).database
    lasting, expiring = create_key(database, "a"), create_key(database, "a", valid_until_s=1.0)
    list(sweep(database, Spill(tmp_path), Retention(1, 1), time.time()))
    # An older gateway looks a key up by this column alone.
    digests = [row.digest for row in stored_keys(database)]
    database.dispose()
    assert len(digests) == 2 and key_digest(lasting) in digests and key_digest(expiring) not in digests

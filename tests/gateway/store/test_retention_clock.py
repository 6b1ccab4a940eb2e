"""A wrong clock deletes little."""

import asyncio
import time

import pytest
from msgspec import Raw
from typer.testing import CliRunner

from gateway.ledger.write import ledger as module
from gateway.state import responses
from gateway.store.ledger_tables import DAY_S
from gateway.store.retention_clock import Reading
from tests.fakes.background import wait_until
from tests.generators import release
from tests.support.cuts import store_cut
from tests.support.ledger import call, new_ledger, run, stored_totals, tables_with
from warmline.cli import app


@pytest.mark.parametrize(
    ("days_seen", "days_reached"),
    [
        pytest.param([0.25, 0.5, 1.5], 1.5, id="it follows a clock that is right"),
        pytest.param([365], 1, id="a jump moves it by a day"),
        pytest.param([365] * 100, 1, id="restarts add nothing"),
        pytest.param([365, 365.25, 365.5], 2, id="then it runs at twice the pace"),
        pytest.param([365, 0, 365, 0, 365, 0.25], 0.25, id="a second gateway that is right undoes each jump"),
        pytest.param([-20_000, -20_000, 0], 0, id="a clock that was behind leaves no lag"),
        pytest.param([3, 3.5, 4, 4.5, 5], 5, id="it catches up after a stop"),
    ],
)
def test_how_retention_follows_the_clock(days_seen, days_reached):
    reading = Reading(0, 0)
    for day in days_seen:
        reading = reading.at(day * DAY_S)
    assert reading.reached_s == days_reached * DAY_S


@pytest.fixture
def start_once(monkeypatch):
    """Run a ledger until it has loaded what was spilled and has swept."""
    swept, sweep = [], module.sweep

    def noted_sweep(*arguments):
        yield from sweep(*arguments)
        swept.append(True)

    def start_once(folder, database_url):
        with run(new_ledger(folder, database_url, transcripts=True)) as ledger:
            wait_until(lambda: swept and swept.pop())
        return ledger

    monkeypatch.setattr(module, "sweep", noted_sweep)
    return start_once


def test_starts_a_year_ahead_delete_nothing_until_the_clock_is_confirmed(
    tmp_path, database_url, start_once, monkeypatch, caplog
):
    ledger, now = start_once(tmp_path, database_url), time.time
    database, entry = ledger.database, call(conversation="c", turn=1, round=1)
    ledger.record(entry)
    ledger.transcribe(entry, [], {}, [Raw(b'"words"')], [])
    new = responses.StoredResponse("resp_1", b"{}", b"", [Raw(b"1")], now())
    responses.ResponseStore(database).save("a", [new], now() + 9 * DAY_S)
    asyncio.run(store_cut(database, b"history", b"terms", 1, "a", now()))
    before = tables_with(start_once(tmp_path, database_url).database, "a")
    assert {"ledger_calls", "ledger_days", "transcripts", "responses", "forced_cuts"} < before
    ledger.record(call())

    monkeypatch.setattr(time, "time", lambda: now() + 365 * DAY_S)
    for _ in range(2):
        start_once(tmp_path, database_url)
    asyncio.run(store_cut(database, b"other", b"terms", 1, "b", time.time()))
    assert tables_with(database, "a") == before and stored_totals(ledger)[0] == 2
    assert "364 days ahead" in caplog.text

    variables = {"WARMLINE_DATABASE_URL": database_url}
    assert CliRunner().invoke(app, ["expire", "--data-dir", str(tmp_path)], env=variables).exit_code == 0
    start_once(tmp_path, database_url)
    assert tables_with(database, "a") == set()
    database.dispose()


def test_nor_does_the_first_start_after_an_upgrade(tmp_path, database_url, start_once, monkeypatch):
    at_s = release.unpack(1, tmp_path, database_url)["at_s"]
    monkeypatch.setattr(time, "time", lambda: at_s + 365 * DAY_S)
    ledger = start_once(tmp_path / "data", database_url)
    assert {"ledger_calls", "transcripts", "responses"} < tables_with(ledger.database, "shop")
    assert "ledger_calls" in tables_with(ledger.database, "ops"), "the spilled row is loaded"
    ledger.database.dispose()

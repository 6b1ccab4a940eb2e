import math
import sqlite3
import subprocess
import sys
import time

import pytest
import sqlalchemy
from msgspec.structs import replace

from gateway.ledger.write import ledger as module
from gateway.ledger.write import loader, spill
from gateway.store import ledger_tables as tables
from gateway.store import sqlite
from gateway.store.entry import Entry
from tests.fakes.background import wait_until
from tests.support.ledger import (
    call,
    new_ledger,
    random_entries,
    rows_by_table,
    run,
    store_all,
    stored_totals,
)


def stored_entries(ledger):
    with ledger.database.connect() as connection:
        return [Entry(*row[1:]) for row in connection.execute(tables.calls.select().order_by("at_s"))]


def test_a_clean_shutdown_stores_every_field_of_every_row(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(module, "CLOSE_TIMEOUT_S", 120)
    entries = sorted(random_entries(1500), key=lambda entry: entry.at_s)
    with run(new_ledger(tmp_path, database_url)) as ledger:
        for entry in entries:
            ledger.record(entry)
    assert stored_entries(ledger) == entries
    assert (ledger.waiting_rows, ledger.spilled_rows, ledger.dropped_rows) == (0, 0, 0)
    assert list((tmp_path / "spill").iterdir()) == []


def test_rows_are_written_without_being_asked_for(ledger):
    for count in range(1, 4):
        ledger.record(call())
        wait_until(lambda: len(stored_entries(ledger)) == count)  # noqa: B023
    assert rows_by_table(ledger, [tables.batches]) == {"ledger_batches": 1}


def test_a_row_recorded_after_the_shutdown_is_there_at_the_next_start(tmp_path):
    with run(new_ledger(tmp_path)) as ledger:
        pass
    ledger.record(call())
    with run(new_ledger(tmp_path)) as ledger:
        wait_until(lambda: stored_entries(ledger))


@pytest.mark.parametrize("shut_down", [False, True])
def test_an_outage_of_postgresql_loses_no_row(tmp_path, postgres, running, shut_down):
    url = postgres.new_database()
    with run(new_ledger(tmp_path, url)) as ledger:
        store_all(ledger, [call()])
        postgres.stop()
        for _ in range(3):
            ledger.record(call())
            assert not ledger.flush()
        assert (ledger.waiting_rows, ledger.spilled_rows) == (0, 3)
        ledger.record(call())
        if not shut_down:
            postgres.start()
            wait_until(lambda: ledger.waiting_rows == ledger.spilled_rows == 0)
    postgres.start()
    with run(new_ledger(tmp_path, url)) as ledger:
        pass
    assert stored_totals(ledger) == (5, 50)


def test_a_frozen_postgresql_holds_up_neither_the_spill_nor_the_shutdown(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(module, "CLOSE_TIMEOUT_S", 0.2)
    url = postgres.new_database()
    ledger = new_ledger(tmp_path, url)
    ledger.database.connect().close()
    with postgres.frozen(), run(ledger):
        for count in range(1, 4):
            ledger.record(call())
            wait_until(lambda: len(list(tmp_path.glob("spill/*.batch"))) == count)  # noqa: B023
    with run(new_ledger(tmp_path, url)) as ledger:
        assert ledger.flush()
    assert stored_totals(ledger) == (3, 30)


def test_a_locked_sqlite_loses_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_S", 0.05)
    with run(new_ledger(tmp_path)) as ledger:
        other = sqlite3.connect(tmp_path / "warmline.db")
        other.execute("begin exclusive")
        ledger.record(call())
        assert not ledger.flush()
        other.close()
    assert stored_totals(ledger) == (1, 10)


RECORDER = """
import pathlib, sys, time
from tests.support.ledger import *
with run(new_ledger(pathlib.Path(sys.argv[1]), sys.argv[2] or None)) as ledger:
    for number in range(100_000):
        ledger.record(call(conversation="c", turn=1, round=number))
        print(number, flush=True)
        time.sleep(0.005)
"""


@pytest.mark.parametrize("database", ["sqlite", "postgres", "postgres that is down"])
def test_kill_9_loses_at_most_the_last_second(tmp_path, request, database):
    postgres = None if database == "sqlite" else request.getfixturevalue("postgres")
    url = postgres and postgres.new_database()
    with subprocess.Popen(
        [sys.executable, "-c", RECORDER, tmp_path, url or ""], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline()
            if database.endswith("down"):
                postgres.stop()
            # Two hundred rows take a second or more.
            while (last := int(child.stdout.readline())) < 300:
                pass
        finally:
            child.kill()
    if postgres:
        postgres.start()
    with run(new_ledger(tmp_path, url)) as ledger:
        assert ledger.flush()
    rounds = [entry.round for entry in stored_entries(ledger)]
    assert rounds == list(range(stored_totals(ledger)[0]))
    assert rounds[-1] >= last - 200


def test_a_commit_whose_answer_was_lost_is_not_counted_twice(ledger, monkeypatch):
    commit, lost = ledger.database.dialect.do_commit, []

    def commit_and_fail(connection):
        commit(connection)
        if len(lost) < 2:
            lost.append(True)
            raise ledger.database.dialect.dbapi.OperationalError("the connection was cut")

    monkeypatch.setattr(ledger.database.dialect, "do_commit", commit_and_fail)
    ledger.record(call())
    wait_until(lambda: lost)
    ledger.record(call())
    wait_until(ledger.flush)
    assert (stored_totals(ledger), len(lost)) == ((2, 20), 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "nul\0", "name": "half an emoji \ud83d"},
        {"tenant": "é" * 9000, "model": "".join(map(chr, range(0x4E00, 0x6000))), "place": "p" * 9000},
        {"output_tokens": 10**30},
        {"output_tokens": 2**63 - 1, "turn": -(2**63)},
        {"prefill_s": math.nan, "saved_s": math.inf, "at_s": math.nan},
        {"output_tokens": None, "cached_tokens": "many", "outcome": 503, "at_s": 1e300},
    ],
)
def test_an_absurd_row_is_stored_with_the_rest(ledger, fields):
    usual = call(conversation="c", name="n", turn=1, head="h", head_tokens=5, cause="cut")
    store_all(ledger, [usual, replace(usual, **fields), usual])
    assert stored_totals(ledger) == (3, 30)
    assert sum(entry.estimated for entry in stored_entries(ledger)) == ("model" not in fields)


def test_a_row_that_the_database_refuses_blocks_no_other(ledger, monkeypatch):
    add_calls = loader.add_calls

    def refuse(connection, entries):
        add_calls(connection, entries)
        if any(entry.name == "refused" for entry in entries):
            connection.execute(sqlalchemy.insert(tables.calls).values(request_id=None))

    monkeypatch.setattr(loader, "add_calls", refuse)
    store_all(ledger, [call(name="refused" if number == 6 else None) for number in range(20)])
    assert (stored_totals(ledger), ledger.dropped_rows) == ((19, 190), 1)


def test_a_damaged_spill_file_blocks_no_other(tmp_path):
    (tmp_path / "spill").mkdir()
    (tmp_path / "spill" / "0-0-7.batch").write_bytes(b"")
    with run(new_ledger(tmp_path)) as ledger:
        store_all(ledger, [call()])
    assert (stored_totals(ledger), ledger.dropped_rows) == ((1, 10), 7)


def test_rows_reach_the_database_when_the_disk_refuses_them(ledger, tmp_path, caplog):
    (tmp_path / "spill").touch()
    for _ in range(3):
        store_all(ledger, [call()])
    assert caplog.text.count("cannot be spilled") == 1
    assert (stored_totals(ledger), ledger.waiting_rows) == ((3, 30), 0)


def test_memory_is_bounded_when_nothing_takes_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_QUEUED_ROWS", 10)
    monkeypatch.setattr(spill, "MAX_HELD_BYTES", 8000)
    ledger = new_ledger(tmp_path)
    (tmp_path / "spill").touch()
    for _ in range(2):
        for _ in range(15):
            ledger.record(call())
        ledger.flush(timeout_s=0)
    assert (ledger.waiting_rows, ledger.dropped_rows) == (10, 20)


@pytest.mark.parametrize("one_folder", [True, False])
def test_two_gateways_count_each_row_once(tmp_path, database_url, one_folder):
    if not one_folder and not database_url:
        (tmp_path / "first").mkdir()
        (tmp_path / "second").mkdir()
        (tmp_path / "second" / "warmline.db").symlink_to(tmp_path / "first" / "warmline.db")
    folders = tmp_path / "first", tmp_path / ("first" if one_folder else "second")
    with (
        run(new_ledger(folders[0], database_url)) as first,
        run(new_ledger(folders[1], database_url)) as second,
    ):
        for number in range(200):
            ledger = (first, second)[number % 2]
            ledger.record(call(conversation="c", turn=1, round=number + 1))
            ledger.flush(timeout_s=0)
            time.sleep(0.002)
    assert stored_totals(first) == (200, 2000)
    with first.database.connect() as connection:
        assert connection.execute(sqlalchemy.select(tables.turns.c.rounds, tables.turns.c.calls)).all() == [
            (200, 200)
        ]
        assert connection.scalar(sqlalchemy.select(sqlalchemy.func.sum(tables.rounds.c.turns))) == 1

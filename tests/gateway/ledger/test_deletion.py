import time

import pytest
from msgspec import Raw
from sqlalchemy import Column, Float, MetaData, Table, Text, select

from gateway.ledger.write import deletion
from gateway.ledger.write.deletion import Retention, forget_tenant, sweep
from gateway.ledger.write.spill import Spill
from gateway.store import delete
from gateway.store import ledger_tables as tables
from gateway.store.ledger_tables import DAY_S
from gateway.store.tables import metadata
from tests.fakes.background import wait_until
from tests.support.ledger import call, files_hold, new_ledger, rows_by_table, run, store_all, stored_totals

OWNED = [
    t for t in metadata.tables.values() if "tenant" in t.c and t.name.startswith(("ledger", "transcript"))
]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(delete, "KEYS_PER_SEARCH", 4)
    monkeypatch.setattr(delete, "ROWS_PER_BATCH", 2)


def converse(ledger, tenant, count=1, age_days=0):
    """Put rows in every table."""
    for number in range(count):
        entry = call(
            tenant=tenant, conversation=f"c{number}", name="n", turn=1, round=1, head="h", head_tokens=5
        )
        entry.cause, entry.at_s = "cut", time.time() - age_days * DAY_S
        ledger.record(entry)
        ledger.transcribe(entry, [], {}, [Raw(f'"words of {tenant}"')], [])


def tenants_by_table(ledger):
    with ledger.database.connect() as connection:
        return [set(connection.scalars(select(table.c.tenant))) for table in OWNED]


@pytest.fixture
def database(tmp_path, database_url):
    """That of a ledger that is not running, whose own sweep would race the test's."""
    database = new_ledger(tmp_path, database_url).database
    yield database
    database.dispose()


@pytest.fixture
def notes(database, monkeypatch):
    """Another module's table."""
    theirs = MetaData()
    table = Table("notes", theirs, Column("tenant", Text, primary_key=True), Column("expires_s", Float))
    theirs.create_all(database)
    monkeypatch.setattr(deletion, "metadata", theirs)
    return table


def test_forgetting_a_tenant_leaves_no_trace_of_it_and_all_of_the_others(ledger, tmp_path):
    converse(ledger, "leaver", 9)
    converse(ledger, "stayer", 3)
    assert ledger.flush()
    assert tenants_by_table(ledger) == [{"leaver", "stayer"}] * len(OWNED)
    assert forget_tenant(ledger.database, tmp_path, "leaver").rows_by_table["ledger_calls"] == 9
    assert tenants_by_table(ledger) == [{"stayer"}] * len(OWNED)
    assert stored_totals(ledger) == (3, 30)
    assert not files_hold(tmp_path, "leaver")
    converse(ledger, "leaver")
    assert ledger.flush()
    assert stored_totals(ledger) == (4, 40)


@pytest.mark.parametrize("folder", ["own", "of another gateway"])
def test_forgetting_covers_rows_that_are_not_yet_stored(tmp_path, database_url, folder):
    ledger = new_ledger(tmp_path, database_url, transcripts=True)
    converse(ledger, "leaver")
    converse(ledger, "stayer")
    ledger.flush(timeout_s=0)
    assert files_hold(tmp_path, "words of leaver")
    forget_tenant(ledger.database, tmp_path if folder == "own" else tmp_path / "elsewhere", "leaver")
    assert files_hold(tmp_path, "words of leaver") == (folder != "own")
    with run(ledger):
        assert ledger.flush()
    assert tenants_by_table(ledger) == [{"stayer"}] * len(OWNED)


def test_calls_that_arrive_while_a_tenant_is_forgotten_leave_no_half_rows(ledger, tmp_path, monkeypatch):
    def delete_amid_traffic(*arguments):
        yield from delete.delete_rows(*arguments)
        converse(ledger, "busy")
        assert ledger.flush()

    monkeypatch.setattr(deletion, "delete_rows", delete_amid_traffic)
    forget_tenant(ledger.database, tmp_path, "busy")
    assert tenants_by_table(ledger) == [set()] * len(OWNED)


def test_other_modules_tables_are_swept_and_forgotten(database, tmp_path, notes):
    rows = [{"tenant": f"t{number}", "expires_s": number} for number in range(12)]
    with database.begin() as connection:
        connection.execute(notes.insert(), [*rows, {"tenant": "lasting", "expires_s": None}])
    assert list(sweep(database, Spill(tmp_path), Retention(0, 1), now_s=8.5)) == [2, 2, 2, 2, 1]
    assert forget_tenant(database, tmp_path, "t9").rows_by_table == {"notes": 1}
    with database.connect() as connection:
        assert set(connection.scalars(select(notes.c.tenant))) == {"t10", "t11", "lasting"}


def test_old_rows_leave_every_table_once_the_gateway_starts(tmp_path, database_url):
    settings = {"transcripts": True, "ledger_days": 0, "transcript_days": 1000}
    with run(new_ledger(tmp_path, database_url, **settings)) as ledger:
        converse(ledger, "old", 5, age_days=400)
        converse(ledger, "new", 2, age_days=2.9)
        assert ledger.flush()
        list(sweep(ledger.database, Spill(tmp_path), Retention(0, 1000), time.time()))
    assert stored_totals(ledger) == (7, 70)
    with run(new_ledger(tmp_path, database_url, ledger_days=3, transcript_days=3)) as ledger:
        wait_until(lambda: tenants_by_table(ledger) == [{"new"}] * len(OWNED))
        store_all(ledger, [call(at_s=time.time() - 5 * DAY_S)])
    assert stored_totals(ledger) == (2, 20)


def test_spill_files_expire_too(tmp_path):
    ledger = new_ledger(tmp_path, transcripts=True)
    converse(ledger, "old", age_days=10)
    converse(ledger, "middling", age_days=3)
    ledger.flush(timeout_s=0)
    (tmp_path / "spill" / "cut-short.new").write_text("words of old")
    list(sweep(ledger.database, Spill(tmp_path), Retention(5, 2), time.time()))
    assert not files_hold(tmp_path, "words of")
    with run(ledger):
        assert ledger.flush()
    assert rows_by_table(ledger, [tables.calls]) == {"ledger_calls": 1}

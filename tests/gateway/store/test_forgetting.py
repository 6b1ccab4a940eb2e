"""What is deleted stays deleted, and leaves the database's files."""

import asyncio
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from msgspec import Raw

from gateway.ledger.write import deletion
from gateway.ledger.write.deletion import forget_tenant
from gateway.ledger.write.forgotten import is_forgotten
from gateway.state import archive, responses
from gateway.state.facts import Facts
from gateway.store import scrub
from gateway.store.errors import StoreError
from gateway.store.executor import StoreExecutor
from gateway.store.folder import open_store
from gateway.store.tables import facts, forced_cuts, metadata
from tests.fakes.background import wait_until
from tests.support.cuts import store_cut
from tests.support.dialects import Responses
from tests.support.ledger import files_hold, tables_with


@pytest.fixture
def database(tmp_path, database_url):
    database = open_store(tmp_path, None, database_url).database
    yield database
    database.dispose()


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_runs_during_forget_is_answered_and_leaves_nothing(start, tmp_path, database_url, stream):
    gateway, engine = start(settings={"database_url": database_url, "transcripts": True})
    api, database, go = Responses(gateway), gateway.app.ledger.database, threading.Event()
    api.create(input="Earlier secret words.")
    engine.reply = lambda _: go.wait(30) and "Done."
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(api.stream if stream else api.create, input="Later secret words.")
        wait_until(lambda: len(engine.received) == 2)
        forget_tenant(database, tmp_path / "data", "default")
        go.set()
        response = running.result()[-1]["response"] if stream else running.result()
    assert (response["status"], response["store"]) == ("completed", False)
    assert api.get(response["id"]).status_code == 404
    assert api.get(api.create(input="A new start.")["id"]).is_success
    # Visits are written in order, so the racing call's has had its turn.
    wait_until(lambda: "visits" in tables_with(database, "default"))
    assert len(gateway.rows(1)) == 1 and not files_hold(tmp_path, "secret words")
    with database.connect() as connection:
        assert len(connection.execute(metadata.tables["visits"].select()).all()) == 1


def test_lessons_summaries_and_forced_cuts_are_deleted_and_not_stored_again(database, tmp_path):
    async def store(began_s):
        with closing(StoreExecutor(database)) as executor:
            await Facts(executor, 1000).put("a", b"lesson", b"value", began_s)
            await Facts(executor, 1000).put("a", b"summary", b"text", began_s, first_wins=True)
        await store_cut(database, b"history", b"terms", 1, "a", began_s)

    asyncio.run(store(began_s := time.time()))
    assert forget_tenant(database, tmp_path, "a").rows_by_table == {facts.name: 2, forced_cuts.name: 1}
    asyncio.run(store(began_s))
    assert tables_with(database, "a") == set()
    asyncio.run(store(time.time()))
    assert tables_with(database, "a") == {facts.name, forced_cuts.name}


def test_forget_waits_for_a_write_that_has_passed_its_check(database, tmp_path):
    with ThreadPoolExecutor(1) as pool, database.begin() as connection:
        assert not is_forgotten(connection, "a", time.time())
        forgetting = pool.submit(forget_tenant, database, tmp_path, "a")
        time.sleep(0.5)
        connection.execute(facts.insert().values(key=b"k", tenant="a", value=b"text", expires_s=1e12))
    assert forgetting.result().rows_by_table == {facts.name: 1}


def test_a_deleted_response_leaves_the_log_at_once_or_when_a_reader_lets_it(start, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "SCRUB_WAIT_S", 0.2)
    api = Responses(start()[0])
    first, second = (api.create(input=text)["id"] for text in ("First secret.", "Second secret."))
    assert files_hold(tmp_path, "First secret.")
    monkeypatch.setattr(archive, "SCRUB_WAIT_S", 30)
    assert api.delete(first).is_success and not files_hold(tmp_path, "First secret.")
    monkeypatch.setattr(archive, "SCRUB_WAIT_S", 0.2)
    with closing(sqlite3.connect(tmp_path / "data" / "warmline.db")) as backup:
        backup.executescript("begin; select count(*) from responses")
        assert api.delete(second).is_success and files_hold(tmp_path, "Second secret.")
    wait_until(lambda: not files_hold(tmp_path, "Second secret."))


def test_forget_does_not_claim_success_while_a_reader_keeps_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(deletion, "SCRUB_WAIT_S", 0.2)
    database = open_store(tmp_path, None).database
    new = responses.StoredResponse("resp_1", b"{}", b"", [Raw(b'"A secret."')])
    responses.ResponseStore(database).save("a", [new], 1e12)
    with closing(sqlite3.connect(tmp_path / "warmline.db")) as backup:
        backup.executescript("begin; select count(*) from responses")
        with pytest.raises(StoreError, match="still in SQLite's log"):
            forget_tenant(database, tmp_path, "a")
    forget_tenant(database, tmp_path, "a")
    assert not files_hold(tmp_path, "A secret.")


def test_no_piece_stays_in_the_files_of_either_database(database, database_url, tmp_path, monkeypatch):
    """SQLite overwrites a row where it is, and not where it was before its page was rearranged."""
    rng = random.Random(0)
    rows = [
        {"key": rng.randbytes(16), "tenant": tenant, "value": f"words of {tenant}. ".encode() * size}
        for tenant, size in zip(
            rng.choices("ab", k=2000), rng.choices([2, 5, 20, 60, 200], k=2000), strict=True
        )
    ]
    with database.begin() as connection:
        connection.execute(facts.insert().values(expires_s=1e12), rows)

    def holds(text):
        if not database_url:
            return files_hold(tmp_path, text)
        with psycopg.connect(database_url) as connection:
            connection.execute("checkpoint")
            query = "select pg_read_binary_file(pg_relation_filepath('facts'))"
            return text.encode() in connection.execute(query).fetchone()[0]

    monkeypatch.setattr(scrub, "QUICK_REWRITE_BYTES", 1000)
    assert not forget_tenant(database, tmp_path, "a").is_rewritten
    assert forget_tenant(database, tmp_path, "a", vacuum=True).is_rewritten
    assert not holds("words of a") and holds("words of b")
    monkeypatch.undo()
    assert forget_tenant(database, tmp_path, "b").is_rewritten and not holds("words of b")


def test_a_damaged_spill_file_goes_too(tmp_path):
    database = open_store(tmp_path, None).database
    (tmp_path / "spill").mkdir()
    (tmp_path / "spill" / "0-0-7.batch").write_text("cut short, with a secret")
    forget_tenant(database, tmp_path, "a")
    assert not files_hold(tmp_path, "a secret")

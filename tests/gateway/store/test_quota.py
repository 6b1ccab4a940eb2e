"""Each tenant's stored text has a quota, on SQLite and on PostgreSQL."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy
from msgspec import Raw

from gateway.config.settings import Settings
from gateway.ledger.write.deletion import Retention, forget_tenant, sweep
from gateway.ledger.write.spill import Spill
from gateway.state import responses
from gateway.store import ledger_tables as tables
from gateway.store.quota import stored_bytes_by_tenant
from gateway.store.sql import put
from gateway.store.tables import facts
from tests.fakes.background import wait_until
from tests.generators import release
from tests.support.dialects import Responses, bulky_input
from tests.support.ledger import call, new_ledger, rows_by_table, run
from tests.support.messages import user

KEYS = {name: f"{name}-0123456789abcdef" for name in "ab"}
KEYED = {"keys": ",".join(f"{name}:{key}:admin" for name, key in KEYS.items())}
A, B = ({"x-api-key": key} for key in KEYS.values())
TEXTS = (
    *(responses.responses.c.body, responses.parts.c.content, facts.c.value),
    *(tables.transcripts.c.latest, tables.transcript_steps.c.change, tables.transcript_texts.c.body),
)


def counted(database):
    """What the store has counted, which must be what it holds."""
    measured = {}
    with database.connect() as connection:
        for column in TEXTS:
            for tenant, value in connection.execute(sqlalchemy.select(column.table.c.tenant, column)):
                measured[tenant] = measured.get(tenant, 0) + 200 + len(value)
        assert stored_bytes_by_tenant(connection) == measured
    return measured


def test_there_is_a_quota_unless_it_is_turned_off():
    settings = Settings(tenants={"a": {"stored_mb": 0}, "b": {"concurrency": 1}})
    assert [settings.tenant(name).quota_bytes for name in "abc"] == [float("inf"), 2**29, 2**29]


def test_a_call_past_the_quota_is_refused_before_the_engine_works_on_it(start, database_url):
    settings = KEYED | {"database_url": database_url, "tenant_defaults": {"stored_mb": 1}}
    gateway, engine = start(settings=settings)
    api = Responses(gateway, A)
    kept = api.create(input=bulky_input(600_000))
    for needy in ({"input": bulky_input(600_000), "stream": True}, {"previous_response_id": kept["id"]}):
        refusal = api.post(**needy)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "storage_quota_exceeded")
        assert "`store: false`" in refusal.text and len(engine.received) == 1
    assert 'reason="storage_quota_exceeded",tenant="a"} 2' in gateway.http.get("/metrics", headers=B).text
    assert api.post("/input_tokens", input=bulky_input(600_000)).is_success
    api.create(input=bulky_input(600_000), store=False)
    Responses(gateway, B).create(input=bulky_input(600_000))
    assert api.delete(kept["id"]).is_success
    api.create(input=bulky_input(600_000))


def test_calls_at_once_do_not_pass_the_quota_together(start):
    gateway, engine = start(settings={"tenant_defaults": {"stored_mb": 1}}, reply="a b c", token_s=0.1)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: Responses(gateway).post(input=bulky_input(300_000)), range(8)))
    statuses = [answer.status_code for answer in answers]
    assert 0 < statuses.count(200) == len(engine.received) <= 3 and set(statuses) <= {200, 403, 429}
    assert counted(gateway.app.ledger.database)["default"] < 2**20
    Responses(gateway).create()


def test_transcripts_stop_at_the_quota_and_calls_go_on(start, database_url, caplog):
    settings = KEYED | {"database_url": database_url, "tenants": {"a": {"stored_mb": 1}}}
    gateway, _ = start(settings=settings | {"transcripts": True})
    for number, headers in enumerate([A, A, A, A, B]):
        assert gateway.row_of(gateway.chat([user("hi")], headers, note=str(number) * 600_000)).outcome == "ok"
    sizes = counted(gateway.app.ledger.database)
    assert (sizes["a"] // 600_000, sizes["b"] // 600_000) == (2, 1)
    assert "no transcripts are kept for a" in caplog.text
    assert Responses(gateway, A).post().status_code == 403


def test_the_count_follows_every_writer_and_every_deletion(tmp_path, database_url):
    with run(ledger := new_ledger(tmp_path, database_url, transcripts=True)):
        database, now_s = ledger.database, time.time()

        def work(seed):
            rng = random.Random(seed)
            for number in range(12):
                tenant, items = rng.choice("ab"), [Raw(b"%d" % 9**n) for n in range(rng.randrange(1, 9))]
                name, store = f"resp_{seed}{number:023}", responses.ResponseStore(database)
                new = responses.StoredResponse(name, b"{}", b"head", items, now_s)
                store.save(tenant, [new], now_s + rng.choice([1e4, 1e6]))
                ledger.transcribe(call(tenant=tenant, conversation=str(seed)), [], {}, items, [])
                with database.begin() as connection:
                    put(connection, facts, [(tenant.encode(), tenant, bytes(number), now_s + 1e4)])
                if rng.random() < 0.3:
                    store.delete(tenant, name)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
        wait_until(ledger.flush)
        assert all(rows_by_table(ledger, [column.table for column in TEXTS]).values())
    before = counted(database)
    list(sweep(database, Spill(tmp_path), Retention(90, 30), now_s + 2e5))
    assert counted(database)["a"] < before["a"]
    with database.begin() as connection:
        connection.exec_driver_sql(f"{'truncate' if database_url else 'delete from'} response_parts")
    forget_tenant(database, tmp_path, "a")
    assert set(counted(database)) == {"b"}
    database.dispose()


def test_writers_that_take_the_tables_in_opposite_orders_do_not_deadlock(tmp_path, postgres):
    """As storing a response and deleting one do."""
    database = new_ledger(tmp_path, postgres.new_database()).database

    def write(name, tables):
        rows = {facts: (name, "a", b"", 0), responses.parts: (name, "a", None, b"", 0)}
        with database.begin() as connection:
            # So that the steps of a commit can be drawn out.
            connection.exec_driver_sql("set constraints all immediate")
            for table in tables:
                put(connection, table, [rows[table]])
                time.sleep(0.2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [b"1", b"2"], [(facts, responses.parts), (responses.parts, facts)]))
    assert counted(database) == {"a": 800}
    database.dispose()


@pytest.mark.parametrize("work", ["deletes a response", "loads the ledger"])
def test_the_migration_waits_for_a_released_gateway_and_fails_none_of_its_work(tmp_path, postgres, work):
    release.unpack(1, tmp_path, url := postgres.new_database())
    first, second = {
        "deletes a response": ("delete from responses", "delete from response_parts"),
        "loads the ledger": ("select pg_advisory_xact_lock(4070309640)", "delete from ledger_calls"),
    }[work]
    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as released:
        released.execute(first)
        starting = pool.submit(new_ledger, tmp_path / "data", url)
        wait_until(lambda: released.execute("select from pg_locks where not granted").rowcount)
        released.execute(second)
    database = starting.result().database
    assert counted(database)
    database.dispose()


def test_what_a_release_stored_is_counted(tmp_path, database_url):
    release.unpack(1, tmp_path, database_url)
    database = new_ledger(tmp_path / "data", database_url).database
    assert counted(database)["shop"] > 10_000
    database.dispose()

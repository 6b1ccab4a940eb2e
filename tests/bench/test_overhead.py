"""That the overhead bench runs and counts. What it finds is for the benchmarks, not for a test."""

import re

import psycopg
import pytest
import uvloop

from bench.errors import BenchError
from bench.overhead import costs, gateways, ledger
from bench.overhead.apis import Case, compare_apis
from bench.overhead.database import scratch_schema
from bench.overhead.run import CheckOptions, compare_costs, run_checks
from bench.overhead.servers import Rig
from bench.workloads.text import Filler
from gateway.store.folder import existing_database
from gateway.store.ledger_tables import calls
from gateway.store.postgres import connect
from serving.progress import Progress
from tests.fakes.template import MODEL


def test_its_calls_are_ordinary_ones_of_the_stated_sizes_with_no_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "SETTLE_S", 0)
    monkeypatch.setattr(costs, "_CHUNK_MS", 0)
    rig, filler = Rig(MODEL, tmp_path), Filler("seed")
    with rig.engine(131_072) as engine, rig.gateway(engine.url) as gateway:
        small, large, chunk = [
            uvloop.run(costs.cost_of(work, gateway, MODEL, filler, 0.01)) for work in costs.WORKS
        ]
        for work in costs.EMBEDDINGS:
            assert uvloop.run(costs.cost_of(work, gateway, MODEL, filler, 0.01)).latency_s
    assert small.latency_s and large.latency_s and chunk.latency_s is None
    with existing_database(next(tmp_path.glob("data-*"))) as database, database.connect() as connection:
        rows = connection.execute(
            calls.select().where(calls.c.outcome == "ok", calls.c.sent_chars > 500)
        ).all()
        embedded = connection.execute(calls.select().filter_by(outcome="ok", task="embed")).all()
    assert sorted(row.input_tokens for row in embedded) == [170] * 40 + [64 * 170] * 20
    smalls, larges = ([row for row in rows if (row.sent_chars > 10_000) == big] for big in (False, True))
    assert [row.sent_chars for row in smalls] == pytest.approx([1000] * 40, rel=0.1)
    assert [row.sent_chars for row in larges] == pytest.approx([390_000] * 42, rel=0.12)
    assert [row.cause for row in larges].count(None) == 40
    assert len({row.conversation for row in larges}) == 2


def test_every_api_is_sent_the_same_conversation(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "SETTLE_S", 0)
    case, rig = Case("Mixed", 1000, rounds=2, turns=3, tools=1, clients=1, calls=2), Rig(MODEL, tmp_path)

    async def table(gateway):
        return [line async for line in compare_apis(gateway, MODEL, Filler("seed"), 1, [case])]

    with rig.engine(131_072) as engine, rig.gateway(engine.url) as gateway:
        _, _, whole, streamed = uvloop.run(table(gateway))
    assert whole.count("(") == streamed.count("(") == 3 and streamed.startswith("Mixed, streamed")
    with existing_database(next(tmp_path.glob("data-*"))) as database, database.connect() as connection:
        rows = connection.execute(calls.select().where(calls.c.sent_chars > 500).order_by(calls.c.id)).all()
    assert {row.outcome for row in rows} == {"ok"}
    # Four calls through each of four APIs.
    assert [row.sent_chars for row in rows[-16:]] == pytest.approx([10_000] * 16, rel=0.25)
    assert {row.cause for row in rows[-16:]} == {None}


def test_a_peer_that_ends_at_once_is_named_with_its_exit_code():
    with pytest.raises(BenchError, match="smg exited with status 1"):
        compare_costs(MODEL, {"smg": "false"}, 1, Progress())


def test_wrong_options_are_refused_before_anything_starts():
    with pytest.raises(BenchError, match="not an executable"):
        compare_costs(MODEL, {"smg": "/no/such/smg"}, 1, Progress())
    for name, refusal in [("speed", "not one of scaling"), ("gateways", "needs --database-url")]:
        with pytest.raises(BenchError, match=refusal):
            run_checks(MODEL, [name], CheckOptions(100, 1, 2, None), print, Progress())


def test_the_checks_on_postgresql_run_and_leave_the_database_as_it_was(postgres, monkeypatch):
    for name, value in {"WARM_UP_S": 0, "TIMED_S": 0.1, "_CONVERSATIONS": 4}.items():
        monkeypatch.setattr(gateways, name, value)
    monkeypatch.setattr(ledger, "_COMMANDS", ())
    said, url = [], postgres.new_database()
    run_checks(MODEL, ["gateways", "ledger"], CheckOptions(100, 1, 2, url), said.append, Progress())
    costs, reports = said
    assert (
        len(re.findall(r"(?m)^.{35} +[\d,]+ +[\d.]+ +[\d.]+$", costs)) == 4 and "2 gateways together" in costs
    )
    assert "warmline explain" in reports and "GET /admin/usage" in reports and "100 made-up calls" in reports
    with psycopg.connect(url) as connection:
        assert not connection.execute(
            "select from pg_tables where tableowner = user and schemaname !~ '^(pg_|inf)'"
        ).fetchall()
        assert not connection.execute("select from pg_namespace where nspname ~ 'bench'").fetchall()


def test_a_search_path_in_the_url_does_not_lead_a_check_to_other_tables(postgres):
    url = postgres.new_database() + "?options=-csearch_path%3Dpublic%20-cwork_mem%3D7MB"
    with scratch_schema(url) as scratch, connect(scratch).connect() as connection:
        query = "select current_schemas(false), current_setting('work_mem')"
        [schema], work_mem = connection.exec_driver_sql(query).one()
        connection.invalidate()
    assert schema.startswith("warmline_bench_") and work_mem == "7MB"

"""A damaged row, a busy store, a failed loop, an unread log or a flood stops no other call."""

import asyncio
import logging
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import msgspec
import pytest
from aiohttp import web

from gateway import tasks
from gateway.conversation.order import in_order
from gateway.conversation.tree import CallNode
from gateway.misses.trace import CacheId, Trace
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.state.cuts import ForcedCuts
from gateway.state.stored_calls import Row, StoredCalls
from gateway.store import executor as executor_module
from gateway.store.executor import StoreExecutor
from gateway.store.folder import open_store
from gateway.store.tables import metadata, visits
from gateway.telemetry import stderr
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.cuts import stored_cuts
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, system, user
from tests.support.talk import TOOLS, Talk

VALUES = {
    "facts": ["value"],
    "visits": ["visit", "trace"],
    "responses": ["body"],
    "response_parts": ["content"],
    "transcript_steps": ["change"],
}


@pytest.mark.parametrize("table", VALUES)
def test_a_damaged_row_costs_a_miss_or_gives_a_clear_error(running, tmp_path, table):
    engine, tools = running(FakeEngine()), [*TOOLS, {"type": "function", "function": {"name": "other"}}]
    history = [user("Hello")]

    def go_on(gateway, minute, tools):
        answer = gateway.chat([system(f"The time is 10:{minute:02}:00."), *history], tools=tools)
        history.extend([assistant(answer.json()["choices"][0]["message"]["content"]), user(f"And {minute}?")])
        return answer

    with RunningGateway([engine.url], tmp_path, transcripts=True) as gateway:
        gateway.wait_for_replicas()
        for minute in range(4):
            answer = go_on(gateway, minute, tools[:: 1 if minute % 2 else -1])
        stored = gateway.http.post("/v1/responses", json={"model": MODEL, "input": "Hello"}).json()["id"]
    with open_store(tmp_path, None).database.begin() as connection:
        damage = metadata.tables[table].update().values(dict.fromkeys(VALUES[table], b"\xc1 damaged"))
        assert connection.execute(damage).rowcount

    gateway = running(RunningGateway([engine.url], tmp_path, transcripts=True)).wait_for_replicas()
    conversation = answer.headers["x-warmline-conversation"]
    assert go_on(gateway, 5, tools).is_success
    assert gateway.chat([system("The time is 11:00:00."), user("New")], tools=tools).is_success
    assert len(engine.received[-1].body["tools"]) == len(tools)
    assert gateway.http.get("/admin/transcript", params={"conversation": conversation}).is_success
    chained = {"model": MODEL, "input": "More", "previous_response_id": stored}
    statuses = [
        gateway.http.post("/v1/responses", json=chained).status_code,
        gateway.http.get(f"/v1/responses/{stored}").status_code,
    ]
    assert statuses == ([400, 404] if table.startswith("response") else [200, 200])


def test_a_conversation_is_found_by_its_first_call_when_the_second_was_never_stored(running, tmp_path):
    urls = [running(FakeEngine()).url for _ in range(2)]
    with RunningGateway(urls, tmp_path) as gateway:
        talk = Talk(gateway.wait_for_replicas()).after(1)
    with RunningGateway(urls, tmp_path) as gateway:
        gateway.app._pipeline.conversations._stored.save = lambda _: None
        talk.gateway = gateway.wait_for_replicas()
        talk.after(1)
    talk.gateway = running(RunningGateway(urls, tmp_path)).wait_for_replicas()
    assert talk.after(1).stayed()


@pytest.mark.parametrize("ranks", [[0, 0], [5, 1], [1], [-1, 0]])
def test_another_values_order_changes_nothing(ranks):
    assert list(in_order({"b": 1, "a": 2}, msgspec.msgpack.encode(ranks)).items()) == [("b", 1), ("a", 2)]


def test_a_call_that_cannot_be_stored_holds_up_no_other(tmp_path):
    def row(tokens):
        trace = Trace(PromptFingerprint(MODEL), CacheId("a"), tokens)
        return Row("a", CallNode("c", None, b"", b"", time.time()), trace, b"request")

    database = open_store(tmp_path, None).database
    with closing(StoreExecutor(database)) as executor:
        calls = StoredCalls(executor)
        calls.save(row(10**30))
        calls.save(row(10))
        assert asyncio.run(calls.flush())
    with database.connect() as connection:
        assert len(connection.execute(visits.select()).all()) == 1


def test_a_burst_of_reads_is_no_outage_of_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(executor_module, "_LONGEST_READ_S", 120)

    async def burst(executor):
        return await asyncio.gather(*(executor.read(lambda _: time.sleep(0.005) or 1) for _ in range(600)))

    with closing(StoreExecutor(open_store(tmp_path, None).database)) as executor:
        assert asyncio.run(burst(executor)) == [1] * 600


def test_a_locked_store_does_not_hold_up_a_forced_cut(tmp_path):
    database = open_store(tmp_path, None).database

    async def cut_while_locked(executor, other):
        other.execute("begin immediate")
        cuts = ForcedCuts(database, executor, writes := tasks.TaskSet(), lambda *_: None)
        await cuts.remember(b"history", b"terms", 1, "a", time.time())
        assert writes.running and cuts.along([b"history"], lambda: b"terms") == {0: 1}
        other.rollback()
        await writes.close(grace_s=60)

    with (
        closing(StoreExecutor(database)) as executor,
        closing(sqlite3.connect(database.url.database)) as other,
    ):
        asyncio.run(cut_while_locked(executor, other))
    assert stored_cuts(database, [b"history"], b"terms") == {0: 1}


def test_a_loop_that_fails_is_started_again(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "_RESTART_S", 0)
    divisors = [1, 0, 0]

    async def loop():
        return 1 / divisors.pop()

    async def run():
        (loops := tasks.TaskSet()).keep_running(loop)
        await loops.close(grace_s=60)

    asyncio.run(run())
    assert not divisors and caplog.text.count("is started again") == 2


def test_a_log_that_is_not_read_blocks_nothing_and_says_what_it_dropped(monkeypatch):
    monkeypatch.setattr(stderr, "MAX_WAITING_BYTES", 200_000)
    reading, writing = os.pipe()
    handler, text = stderr.StderrHandler(writing), bytearray()
    for _ in range(1000):
        handler.handle(logging.makeLogRecord({"msg": "x" * 999}))
    os.set_blocking(reading, False)

    def has_told():
        with suppress(BlockingIOError):
            text.extend(os.read(reading, 2**20))
        handler.handle(logging.makeLogRecord({"msg": "later"}))
        return b"log lines were dropped" in text

    wait_until(has_told)
    assert text.startswith(b"x" * 999 + b"\n")
    os.close(reading)


def test_a_flood_of_large_requests_holds_up_neither_other_tenants_nor_small_requests():
    may_end = threading.Event()

    async def work(tenant, size_bytes, job):
        tasks.current_tenant.set(tenant)
        return await tasks.in_thread(job, size_bytes)

    async def run():
        flood = [asyncio.create_task(work("flood", 4 * 2**20, may_end.wait)) for _ in range(64)]
        others = [("other", 4 * 2**20), ("other", 20_000), ("flood", 20_000)]
        try:
            return await asyncio.wait_for(asyncio.gather(*(work(*each, int) for each in others)), 60)
        finally:
            may_end.set()
            await asyncio.gather(*flood)

    assert asyncio.run(run()) == [0, 0, 0]


def test_concurrent_calls_do_not_pass_a_token_limit_together(start):
    gateway, engine = start(settings={"tenant_defaults": {"tokens_per_minute": 1000}})
    may_end = threading.Event()

    async def long_answer(_):
        await asyncio.to_thread(may_end.wait, 60)
        return web.json_response({"choices": [{"message": {"content": "a"}, "finish_reason": "length"}]})

    engine.script.append(long_answer)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(gateway.chat, [user("Write")], max_tokens=2000)
        wait_until(lambda: engine.received)
        refusal = gateway.chat([user("Write too")], max_tokens=2000)
        may_end.set()
    assert (first.result().status_code, refusal.json()["error"]["code"]) == (200, "token_limit_exceeded")


@pytest.mark.parametrize(
    ("prompt", "n", "status"),
    [(["a"] * 10_000, 128, 413), (["a"] * 9, 128, 413), ([[1]] * 1025, 1, 413), ([1] * 2000, 1, 200)],
)
def test_a_request_asks_for_a_bounded_number_of_answers(start, prompt, n, status):
    gateway, engine = start()
    engine.script.append(lambda _: answered({"choices": [{"text": "a", "finish_reason": "stop"}]}))
    answer = gateway.http.post("/v1/completions", json={"model": MODEL, "prompt": prompt, "n": n})
    assert answer.status_code == status
    assert status == 200 or "over the limit of 1,024" in answer.text


async def answered(body):
    return web.json_response(body)

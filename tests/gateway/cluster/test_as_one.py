"""Gateways on one PostgreSQL database, with no two successive calls of a client at the same one."""

import asyncio
import logging
import random
import socket
import threading
from collections import Counter
from contextlib import contextmanager

import psycopg
import pytest
from aiohttp import web

from gateway.cluster import address
from gateway.config import reloader
from gateway.store.folder import open_store
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.messages import extends, prose, user
from tests.support.talk import TOOLS, Talk, calling, shuffled_tools


def long(name, chars=5000):
    return [user(f"{name} {prose(chars, name)}")]


def served(engine):
    return [call.body["messages"][0]["content"].split()[0] for call in engine.received]


def waiting(rotation):
    return [gateway.loads()["waiting_calls"] for gateway in rotation.gateways]


def holders_of_the_lock(postgres):
    with psycopg.connect(postgres.url()) as connection:
        query = "select count(*) from pg_locks where locktype = 'advisory' and objsubid = 2 and granted"
        return connection.execute(query).fetchone()[0]


@contextmanager
def frozen(gateway):
    """As a process that is stopped, or cut off: its connections stay open, and it says nothing."""
    froze, thaw = threading.Event(), threading.Event()
    gateway._server.servers[0].get_loop().call_soon_threadsafe(lambda: (froze.set(), thaw.wait(60)))
    froze.wait()
    try:
        yield
    finally:
        thaw.set()


def test_a_conversation_keeps_its_name_replica_forms_and_cuts(several):
    rotation, *engines = several(replicas=3, context_tokens=4096)
    talk, rng = Talk(rotation), random.Random(0)
    for _ in range(7):
        talk.fields["tools"] = shuffled_tools(TOOLS, rng)
        talk.ask(200)
    assert talk.stayed() and not any(talk.misses())
    assert [row.turn for row in rotation.rows(7)] == [1, 2, 3, 4, 5, 6, 7]

    # An overflow that only the engine sees forces a cut, which the other gateways must repeat.
    (engine,) = [engine for engine in engines if engine.received]
    engine.hidden_message_tokens = (4096 - engine.received[-1].prompt_tokens) // len(talk.messages) + 1
    talk.ask(20)
    engine.hidden_message_tokens = 0
    talk.after(3, 20)
    refused, *prompts = [call.body["messages"] for call in engine.received[7:]]
    assert len(prompts[0]) < len(refused) and all(map(extends, prompts[1:], prompts))

    def raw(prompt):
        response = rotation.http.post("/v1/completions", json={"model": MODEL, "prompt": prompt})
        return response.headers["x-warmline-conversation"], response.headers["x-warmline-replica"]

    assert len({raw(prose(3000) + " more" * step) for step in range(4)}) == 1


def test_a_summary_is_written_once_and_every_gateway_uses_it(several):
    policy = {
        "max_turns": 6,
        "every_turns": 4,
        "keep_turns": 2,
        "summary_model": "writer",
        "warm_cuts": False,
    }
    may_end = threading.Event()

    async def slowly(_):
        await asyncio.to_thread(may_end.wait, 30)
        message = {"content": "The one summary."}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    rotation, engine, writer = several(models=[MODEL, "writer"], settings={"policies": {"default": policy}})
    writer.script.append(slowly)
    talk = Talk(rotation)
    while not writer.received:
        talk.ask(400)
        wait_until(lambda: writer.received or rotation.has_no_background_work())
    # The same call again wants the same summary, at gateways that are not writing it.
    for gateway in rotation.gateways:
        assert gateway.chat(talk.messages[:-1]).is_success
    rotation.catch_up()
    wait_until(lambda: sum(not each.has_no_background_work() for each in rotation.gateways) == 1)
    may_end.set()
    wait_until(rotation.has_no_background_work)
    rotation.catch_up()
    assert len(writer.received) == 1
    while "The one summary." not in str(engine.received[-1].body) and len(talk.responses) < 8:
        talk.ask(400)
    talk.after(2, 400)
    assert all("The one summary." in str(call.body) for call in engine.received[-3:])


def test_a_burst_spreads_evenly_over_the_replicas(several, lasting):
    rotation, *engines = several(replicas=3)
    for engine in engines:
        engine.script.extend([lasting.answer] * 20)
    for number in range(6):
        lasting.submit(rotation.gateways[number % 3].chat, long(str(number)))
    wait_until(lambda: sum(len(engine.received) for engine in engines) == 6)
    assert [len(engine.received) for engine in engines] == [2, 2, 2]


def test_together_they_admit_what_one_would_and_keep_one_line(several, lasting):
    rotation, engine = several(kv_tokens=800)
    first, second, third = rotation.gateways
    engine.script.append(lasting.answer)
    burst = [lasting.submit(gateway.chat, long(f"burst{n}")) for n, gateway in enumerate(rotation.gateways)]
    wait_until(lambda: sum(waiting(rotation)) == 2 and engine.received)
    assert len(engine.received) == 1
    calls = list(burst)
    for gateway, name, headers in (
        (first, "batch", {"x-warmline-priority": "batch"}),
        (third, "earlier", None),
        (second, "later", None),
    ):
        calls.append(lasting.submit(gateway.chat, long(name), headers))
        wait_until(lambda: sum(waiting(rotation)) == len(calls) - 1)

    # One that joins knows of the call that runs and of those that wait.
    calls.append(lasting.submit(rotation.add().chat, long("last")))
    wait_until(lambda: waiting(rotation)[3] == 1)
    assert len({gateway.loads()["replicas"][0]["claimed_tokens"] for gateway in rotation.gateways}) == 1
    lasting.finish()
    assert all(call.result().is_success for call in calls)
    assert served(engine)[3:] == ["earlier", "later", "last", "batch"]
    wait_until(rotation.is_idle)


def test_a_gateway_that_replaces_the_others_knows_their_conversations_and_claims(patient_handover, several):
    rotation, *_ = several(1, replicas=2, reply=lambda body: calling(path=str(len(body["messages"]))))
    talk = Talk(rotation, tools=TOOLS).after(1)

    def cached(gateway):
        return [(r["resident_conversations"], r["resident_tokens"]) for r in gateway.loads()["replicas"]]

    rotation.catch_up()
    before = cached(rotation.gateways[0])
    assert cached(successor := rotation.add()) == before != [(0, 0)] * 2
    rotation.remove(rotation.leader)
    rotation.wait_until_all_have_met()
    assert [count for count, _ in cached(successor)] == [count for count, _ in before]
    assert sum(replica["claimed_tokens"] for replica in successor.loads()["replicas"])
    talk.answer_calls()
    assert talk.stayed() and not any(talk.misses())


def test_a_call_that_the_leader_had_yet_to_store_is_not_lost_with_it(patient_handover, several, monkeypatch):
    rotation, *_ = several(replicas=2)
    leader, second, third = rotation.gateways
    monkeypatch.setattr(leader.app._pipeline.conversations._stored, "save", lambda _: None)
    talk = Talk(second).after(2)
    rotation.remove(leader)
    rotation.wait_until_all_have_met()
    talk.gateway = third
    assert talk.after(1).stayed() and not any(talk.misses())


def test_a_tenant_gets_its_limits_once(several, lasting):
    tenants = {
        "rate": {"requests_per_minute": 4},
        "slots": {"concurrency": 1},
        "words": {"tokens_per_minute": 60},
    }
    keys = [f"{name}:{name * 8}" for name in (*tenants, "ops")]
    rotation, engine = several(0)
    for _ in range(3):
        rotation.add(tenants=tenants, keys=keys)

    def codes(tenant, gateways):
        key = {"x-api-key": tenant * 8}
        calls = [lasting.submit(gateway.chat, long(str(n)), key) for n, gateway in enumerate(gateways)]
        return Counter(call.result().json().get("error", {}).get("code") for call in calls)

    assert codes("rate", rotation.gateways * 3) == {None: 4, "rate_limit_exceeded": 5}
    assert codes("words", rotation.gateways * 2) == {None: 1, "token_limit_exceeded": 5}
    assert codes("words", [rotation.add(tenants=tenants, keys=keys)]) == {"token_limit_exceeded": 1}
    # A slot that has just been freed at one gateway is free at the next.
    assert all(rotation.chat([user("hi")], {"x-api-key": "slots" * 8}).is_success for _ in range(20))
    engine.script.append(lasting.answer)
    lasting.submit(rotation.gateways[0].chat, long("holder"), {"x-api-key": "slots" * 8})
    wait_until(lambda: served(engine)[-1] == "holder")
    assert codes("slots", rotation.gateways) == {"concurrency_limit_exceeded": 4}


@pytest.mark.parametrize("is_leader", [False, True], ids=["follower", "leader"])
def test_a_gateway_that_falls_silent_soon_holds_neither_room_nor_slots(
    quick_beats, several, lasting, is_leader
):
    rotation, engine = several(2, kv_tokens=800, settings={"tenant_defaults": {"concurrency": 2}})
    failing, other = rotation.gateways if is_leader else rotation.gateways[::-1]
    assert (failing is rotation.leader) == is_leader
    held = lasting.start(failing, engine, long("held"))
    queued = lasting.submit(other.chat, long("queued"))
    wait_until(lambda: other.loads()["waiting_calls"] == 1)
    assert other.chat([user("hi")]).status_code == 429
    with frozen(failing):
        assert queued.result().is_success
        lasting.start(other, engine, [user("one slot")])
        assert other.chat([user("the other slot")]).is_success
        wait_until(lambda: other.app.cluster.is_leader)
    # It was only slow, and its call counts again.
    rotation.wait_until_all_have_met()
    assert other.chat([user("hi")]).status_code == 429
    lasting.finish()
    assert held.result().is_success
    wait_until(rotation.is_idle)


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_an_outage_fails_no_call_and_there_is_a_leader_after_it(
    quick_beats, several, postgres, lasting, outage
):
    rotation, *engines = several(2, replicas=2, settings={"tenant_defaults": {"concurrency": 1}})
    talk = Talk(rotation).after(2)
    if outage == "frozen":
        with postgres.frozen():
            talk.after(4)
    else:
        postgres.stop()
        talk.after(4)
        postgres.start()
    wait_until(lambda: holders_of_the_lock(postgres) == 1)
    rotation.wait_until_all_have_met()
    assert talk.after(2).stayed()
    for engine in engines:
        engine.script.append(lasting.answer)
    lasting.submit(rotation.gateways[0].chat, long("holder"))
    wait_until(lambda: not all(engine.script for engine in engines))
    for engine in engines:
        engine.script.clear()
    # The lock may only now be passing from one to the other.
    wait_until(lambda: rotation.gateways[1].chat([user("hi")]).status_code == 429)


def test_a_new_leader_takes_over_running_calls_the_line_and_the_balances(patient_handover, several, lasting):
    limits = {"tenant_defaults": {"concurrency": 3, "requests_per_minute": 4}}
    rotation, engine = several(kv_tokens=800, settings=limits)
    leader, second, third = rotation.gateways
    assert leader.chat([user("hi")]).is_success
    calls = [lasting.start(second, engine, long("held")), lasting.submit(third.chat, long("queued"))]
    wait_until(lambda: waiting(rotation) == [0, 0, 1])
    rotation.remove(leader)
    rotation.wait_until_all_have_met()
    calls.append(lasting.submit(second.chat, long("later")))
    wait_until(lambda: waiting(rotation) == [1, 1])
    assert served(engine) == ["hi", "held"]
    lasting.finish()
    assert all(call.result().is_success for call in calls)
    assert third.chat([user("hi")]).json()["error"]["code"] == "rate_limit_exceeded"
    wait_until(rotation.is_idle)


def test_another_policy_is_named_in_the_log_and_another_secret_is_refused(several, caplog):
    rotation, _ = several(2, settings={"tenant_defaults": {"requests_per_minute": 1}})
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    rotation.add(policy="chat")
    wait_until(lambda: caplog.text.count("with another `policy`") == 2)
    assert "warmline_gateways_differing 1.0" in rotation.leader.http.get("/metrics").text

    stranger = rotation.add(joins=False, secret="not the one that the others have")
    wait_until(lambda: "it has another `secret`" in caplog.text)
    page = stranger.http.get("/metrics").text
    assert "warmline_gateways 1.0" in page and "warmline_gateways_differing 1.0" in page
    # It serves alone, and spends nothing of what the leader counts.
    assert [each.chat([user("hi")]).status_code for each in rotation.gateways[::-1]] == [200, 200, 429, 429]
    assert rotation.leader.app.cluster.gateways == 3


def test_the_comparison_of_settings_follows_a_reload(several, tmp_path, monkeypatch):
    monkeypatch.setattr(reloader, "POLL_S", 0.02)
    rotation, _ = several(0)
    files = [tmp_path / "leader.yaml", tmp_path / "follower.yaml"]
    for path in files:
        path.write_text("tenant_defaults: {requests_per_minute: 1}")
        rotation.add(config=path)
    leader, follower = rotation.gateways
    assert [follower.chat([user("hi")]).status_code for _ in range(2)] == [200, 429]
    for limit, order in ((1000, files), (2000, files[::-1])):
        for path, differing in zip(order, (1, 0), strict=True):
            path.write_text(f"tenant_defaults: {{requests_per_minute: {limit}}}")
            wait_until(
                lambda n=differing: leader.app.cluster.differing == follower.app.cluster.differing == n
            )
        assert follower.chat([user("hi")]).status_code == 200


def test_a_gateway_that_cannot_reach_the_leader_decides_alone_and_says_so(
    several, running, monkeypatch, caplog
):
    rotation, _ = several(0)
    deaf = running(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    monkeypatch.setattr(address, "advertised", lambda *_: deaf.getsockname())
    rotation.add()
    other = rotation.add(joins=False)
    wait_until(lambda: "cannot be joined" in caplog.text and "`cluster_host`" in caplog.text)
    assert Talk(other).after(2).stayed() and other.app.cluster.gateways == 1


def test_gateways_that_are_given_no_secret_share_the_one_that_the_first_had(tmp_path, postgres):
    url, earlier = postgres.new_database(), open_store(tmp_path / "a", None).secret
    assert [open_store(tmp_path / name, None, url).secret for name in "ab"] == [earlier] * 2
    assert open_store(tmp_path / "b", "given", url).secret == b"given"
    assert open_store(tmp_path / "b", None, postgres.new_database()).secret != earlier

"""Replicas that hang, freeze, fail their calls or die, over real sockets."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from aiohttp import web

from gateway.upstream.replicas.hang_detector import Timeouts
from tests.fakes.background import wait_until
from tests.fakes.engine import Refused, event
from tests.fakes.template import MODEL
from tests.gateway.test_failures import ABORT, ERROR, answers, never_answers, saying
from tests.support.messages import user
from tests.support.talk import Talk

HI = [user("hi")]
WHOLE = {"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}]}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("gateway.upstream.replicas.hang_detector.TIMEOUTS", Timeouts(0.3, 1.0, 1.0, 600, 0))
    monkeypatch.setattr("gateway.upstream.fleet._PROBE_TIMEOUT_S", 1.0)


def states(gateway):
    return [(row["state"], row["fault"]) for row in gateway.http.get("/admin/replicas").json()["replicas"]]


def served_by(response):
    assert response.is_success and "error" not in response.text, response.text
    return response.headers["x-warmline-replica"]


def last_error(text):
    return json.loads(text.strip().rpartition("data: ")[2])["error"]["code"]


def stalls(*events):
    """A handler that goes on sending keep-alive comments, as vLLM's server can while its engine hangs."""

    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"".join(map(event, events)))
        while True:
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(0.05)

    return handler


@pytest.mark.parametrize(
    ("stream", "fault"), [(False, never_answers), (True, stalls(saying(role="assistant")))]
)
def test_a_replica_that_hangs_while_healthy_loses_its_conversation_once(start, impatient, stream, fault):
    gateway, hung, other = start(replicas=2)
    talk = Talk(gateway).after(1)
    hung.fault = fault
    assert served_by(gateway.chat([*talk.messages, user("more")], stream=stream)) == other.url
    assert [state for state, _ in states(gateway)] == ["down", "up"]
    assert wait_until(lambda: hung.received[1].aborted and gateway.is_idle())
    hung.fault = None
    gateway.wait_for_replicas()
    assert gateway.http.get("/admin/replicas").json()["replicas"][0]["weight"] < 1
    assert len(hung.received) == 2


def test_a_stream_that_stalls_alone_ends_with_an_error_and_ejects_nothing(start, impatient):
    gateway, engine, other = start(replicas=2)
    engine.script.append(stalls(saying(content="Half")))
    text = gateway.chat(HI, stream=True, seed=1).text
    assert "Half" in text and last_error(text) == "replica_failed"
    assert all(gateway.replicas_up()) and not other.received


@contextmanager
def kept_busy(gateway, talk):
    body = {"model": MODEL, "messages": [*talk.messages, user("go")], "stream": True, "ignore_eos": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body | {"max_tokens": 9999}):
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_hangs_on_a_busy_replica_is_served_by_another(start, impatient, stream):
    gateway, busy, other = start(replicas=2, token_s=0.01)
    talk = Talk(gateway).after(1)
    with kept_busy(gateway, talk):
        busy.script.append(never_answers)
        assert (
            served_by(gateway.chat([*talk.messages, user("more")], stream=stream, max_tokens=1)) == other.url
        )
        assert wait_until(lambda: busy.received[2].aborted) and states(gateway) == [("up", None)] * 2


def test_a_call_that_waits_its_turn_on_a_busy_replica_is_left_there(start, impatient):
    gateway, busy, _ = start(replicas=2, token_s=0.01)
    talk = Talk(gateway).after(1)

    async def in_turn(_):
        # By the third trial call behind it, a call that had been passed would have been given up.
        while len(busy.trials) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return web.json_response(WHOLE)

    with kept_busy(gateway, talk):
        busy.fault = in_turn
        assert served_by(gateway.chat([*talk.messages, user("more")], max_tokens=1)) == busy.url


def test_a_frozen_process_ends_its_stream_and_gives_up_the_call_that_showed_nothing(start, impatient):
    gateway, frozen, other = start(replicas=2, token_s=0.01)
    talk = Talk(gateway).after(1)
    body = {"model": MODEL, "messages": [*talk.messages, user("go")], "stream": True, "ignore_eos": True}
    body |= {"max_tokens": 9999, "seed": 1}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as stream:
        assert stream.headers["x-warmline-replica"] == frozen.url
        with frozen.frozen():
            assert served_by(gateway.chat([*talk.messages, user("or this")])) == other.url
            assert last_error(stream.read().decode()) == "replica_failed"
    assert gateway.wait_for_replicas().is_idle()


@pytest.mark.parametrize("sign", ["generated", "cache_usage"])
def test_slow_work_that_shows_in_the_counters_is_no_hang(start, impatient, sign):
    # With health checks this rare, the watchdog has to read the counters itself.
    gateway, engine = start(settings={"health_interval_s": 60})

    async def slow(_):
        for _ in range(40):
            getattr(engine.metrics, sign).inc()
            await asyncio.sleep(0.05)
        return web.json_response(WHOLE)

    engine.fault = slow
    assert served_by(gateway.chat(HI))
    assert states(gateway) == [("up", None)]


@pytest.mark.parametrize("fault", [answers(503, ERROR), answers(200, ERROR), answers(200, ABORT)])
def test_a_replica_whose_calls_fail_is_left_alone_until_a_trial_passes(start, fault):
    gateway, failing, other = start(replicas=2)
    failing.fault = fault
    assert {served_by(gateway.chat([user(f"{n}")])) for n in range(12)} == {other.url}
    assert len(failing.received) == 3
    wait_until(lambda: len(failing.trials) >= 2)
    assert gateway.replicas_up() == [False, True]
    failing.fault = None
    gateway.wait_for_replicas()


def test_a_request_that_fails_everywhere_ejects_nothing_however_often_it_comes(start, caplog):
    def reply(body):
        if "poison" in str(body):
            raise Refused("boom", status=500)

    gateway, *engines = start(replicas=2, reply=reply)
    assert {gateway.chat([user("poison")]).status_code for _ in range(8)} == {502}
    wait_until(lambda: all(engine.trials for engine in engines))
    assert all(gateway.replicas_up()) and "is down" not in caplog.text


def test_a_replica_that_is_only_full_is_not_ejected(start):
    gateway, full, other = start(replicas=2, token_s=0.01)
    talk = Talk(gateway).after(1)
    body = {"model": MODEL, "messages": [*talk.messages, user("go")], "stream": True, "ignore_eos": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body | {"max_tokens": 9999}):
        full.fault = answers(503, ERROR)
        for n in range(100):
            assert served_by(gateway.chat([user(f"{n}")], max_tokens=1)) == other.url
            if len(full.received) == 7:
                break
        assert (len(full.received), gateway.replicas_up()) == (7, [True, True])


def test_a_replica_that_restarts_empty_gets_few_newcomers_at_first(start, monkeypatch):
    monkeypatch.setattr("gateway.upstream.replicas.outlier_detector.SLOW_START_S", 3600)
    gateway, restarted, _ = start(replicas=2)
    gateway.restart(restarted)
    for n in range(12):
        Talk(gateway, name=f"early {n}").ask()
    assert len(restarted.received) <= 2
    monkeypatch.setattr("gateway.upstream.replicas.outlier_detector.SLOW_START_S", 0.001)
    for n in range(12):
        Talk(gateway, name=f"late {n}").ask()
    assert len(restarted.received) >= 6


def test_the_last_replica_is_still_tried(start):
    gateway, engine = start()
    engine.fault = answers(500, ERROR)
    wait_until(lambda: gateway.chat(HI).status_code == 502 and states(gateway)[0][0] == "down")
    assert gateway.chat(HI).status_code == 502
    engine.script.append(answers(200, WHOLE))
    engine.fault, engine.reply = None, lambda _: 1 / 0
    assert served_by(gateway.chat(HI))


def test_killing_the_busiest_of_four_fails_no_call(start):
    gateway, *engines = start(replicas=4)
    talks = [Talk(gateway, name=f"t{n}").after(1) for n in range(9)]
    homes = [served_by(talk.responses[0]) for talk in talks]
    busiest = max(engines, key=lambda engine: homes.count(engine.url))
    [streaming, *waiting] = [talk for talk, home in zip(talks, homes, strict=True) if home == busiest.url]
    busiest.script.extend([stalls(saying(content="Half")), stalls(saying(role="assistant"))])
    busiest.script.extend([never_answers] * len(talks))
    calls_before, seen = len(busiest.received), threading.Event()

    def stream(talk):
        body = {"model": MODEL, "messages": [*talk.messages, user("go")], "stream": True}
        with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
            seen.set()
            response.read()
        return response

    with ThreadPoolExecutor(len(talks)) as pool:
        opened = pool.submit(stream, streaming)
        assert seen.wait(30)
        unseen = pool.submit(stream, waiting[0])
        wait_until(lambda: len(busiest.received) == calls_before + 2)
        others = [talk for talk in talks if talk not in (streaming, waiting[0])]
        whole = [pool.submit(talk.ask) for talk in others]
        wait_until(lambda: len(busiest.received) == calls_before + 1 + len(waiting))
        busiest.stop()
        assert busiest.url not in {served_by(call.result()) for call in (unseen, *whole)}
        assert "Half" in opened.result().text and opened.result().text.endswith("data: [DONE]\n\n")

    busiest.script.clear()
    busiest.restart()
    gateway.wait_for_replicas()
    for talk in others:
        assert served_by(talk.ask()) == served_by(talk.responses[1])
    assert wait_until(gateway.is_idle)
    assert not gateway.rows(outcome="replica_failed")

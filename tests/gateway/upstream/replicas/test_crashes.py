"""Requests that crash engines, and the calls beside them, over real sockets."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from gateway.upstream.replicas.health import UNREACHABLE, Replica
from tests.fakes.background import wait_until
from tests.fakes.faulty import POISON
from tests.fakes.template import MODEL
from tests.gateway.tenants.test_tenancy import KEYED, KEYS, A, B, code
from tests.gateway.test_failures import ABORT, ERROR, ROLE, answers, never_answers, saying, streams
from tests.gateway.test_resume import begun
from tests.gateway.upstream.replicas.test_faults import stalls
from tests.support.messages import system, user
from tests.support.sockets import CHAT, DIALECTS, MESSAGES, request_for

QUARANTINED = 400, "request_quarantined"


def crashes(engines):
    return sum(engine.crashes for engine in engines)


def every_way():
    """One request in each API, streamed and not."""
    for path in DIALECTS:
        for stream in (False, True):
            if path == MESSAGES:
                yield path, request_for(path, [user(POISON)], system="Be brief.", stream=stream)
            else:
                yield path, request_for(path, [system("Be brief."), user(POISON)], stream=stream)


def test_an_sdks_retries_cost_two_replicas_and_the_refusal_is_for_one_tenant(faulty, running, caplog):
    gateway, *engines = faulty(4, KEYED)
    sdk = running(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEYS["a"], max_retries=5))
    with pytest.raises(openai.BadRequestError, match="Two engines crashed"):
        sdk.chat.completions.create(model=MODEL, messages=[system("Be brief."), user(POISON)])
    assert {code(gateway.http.post(path, json=body, headers=A)) for path, body in every_way()} == {
        QUARANTINED
    }
    assert crashes(engines) == 2 and "a request of tenant a" in caplog.text
    assert len(gateway.rows(7, outcome="request_quarantined")) == 7
    for engine in engines:
        engine.fault = answers(400, {"error": {"message": "it came here"}})
    for headers, changes in ((B, {}), (A, {"top_k": 5})):
        assert "it came here" in gateway.chat([system("Be brief."), user(POISON)], headers, **changes).text


@pytest.mark.parametrize("loses_core", [False, True])
def test_concurrent_copies_cost_two_replicas_and_every_other_call_is_served(faulty, loses_core):
    gateway, *engines = faulty(5, crash_after_s=0.2, loses_core=loses_core, token_s=0.1, reply="One two.")
    stopping = threading.Event()

    def keep_calling(client):
        statuses = set()
        for number in range(1000):
            statuses.add(gateway.chat([user(f"{client} {number}")]).status_code)
            if stopping.is_set():
                break
        return statuses

    with ThreadPoolExecutor(32) as pool:
        others = [pool.submit(keep_calling, client) for client in range(10)]
        try:
            wait_until(lambda: all(engine.received for engine in engines))
            copies = [pool.submit(gateway.http.post, path, json=body) for path, body in [*every_way()] * 2]
            assert {code(copy.result()) for copy in copies} == {QUARANTINED}
        finally:
            stopping.set()
        assert [other.result() for other in others] == [{200}] * 10
    assert crashes(engines) == 2 and wait_until(gateway.is_idle)


def test_a_stream_that_has_got_further_outlives_a_second_kill(faulty):
    def reply(body):
        return "One two three.".removeprefix(begun(body))

    gateway, first, *others = faulty(3, reply=reply)
    first.script.append(stalls(saying(content="One")))
    for engine in others:
        engine.script.append(stalls(saying(content=" two")))
    began_s = time.monotonic()
    with gateway.http.stream("POST", CHAT, json=request_for(CHAT, stream=True)) as response:
        lines = response.iter_lines()
        assert any("One" in line for line in lines)
        first.crash()
        assert any(" two" in line for line in lines)
        # Past its probation, however long the first part took.
        time.sleep(2 * (time.monotonic() - began_s) + 0.6)
        for engine in others:
            engine.script.clear()
        next(engine for engine in others if engine.received).crash()
        rest = [*filter(None, lines)]
    assert " three." in "".join(rest) and rest[-1] == "data: [DONE]"


def test_a_client_that_leaves_during_a_health_check_hides_no_crash_from_the_other_calls():
    replica, asked = Replica("http://engine"), []

    async def dead(request):
        asked.append(request)
        if len(asked) == 1:
            calls[0].cancel()
            await asyncio.Event().wait()
        raise httpx.ConnectError("refused")

    async def fail_together():
        async with httpx.AsyncClient(transport=httpx.MockTransport(dead)) as http:
            # They wait as they would behind an earlier call's check.
            async with replica._inspecting:
                calls.extend(asyncio.create_task(replica.inspect(http, began_s)) for _ in range(2))
                await asyncio.sleep(0)
            await asyncio.wait(calls)

    calls, began_s = [], time.monotonic()
    asyncio.run(fail_together())
    assert replica.lost_s >= began_s


def test_calls_that_outlast_a_closed_port_meet_no_crash():
    replica = Replica("http://engine")
    for fault, is_closing in ((UNREACHABLE, True), ("/health answers 503", False)):
        replica.mark_down(fault)
        assert [replica.was_closing(replica.lost_s + later_s) for later_s in (0, 5)] == [False, is_closing]


def test_a_failure_that_leaves_the_engine_up_is_no_crash(faulty):
    gateway, *engines = faulty(2)
    for engine in engines:
        engine.script.append(answers(500, ERROR))
    assert [gateway.chat([user("hi")]).status_code for _ in range(2)] == [502, 200]


@pytest.mark.parametrize("sign", ["cordoned", "aborts", "ends the stream"])
def test_a_call_that_a_rollout_cuts_off_twice_is_served(faulty, sign):
    gateway, *engines = faulty(4)
    stopped = []

    def stops(engine):
        async def handler(request):
            stopped.append(engine)
            for other in engines if len(stopped) == 2 else ():
                other.script.clear()
            if sign != "cordoned":
                engine.healthy = False
                return await streams(ABORT if sign == "aborts" else ROLE, then=b"data: [DONE]\n\n")(request)
            await asyncio.to_thread(gateway.http.post, "/admin/replicas/cordon", json={"url": engine.url})
            engine.crash()
            return await never_answers(request)

        return handler

    for engine in engines:
        engine.script.append(stops(engine))
    assert (gateway.chat([user("hi")], stream=True).status_code, len(stopped)) == (200, 2)

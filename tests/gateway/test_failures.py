"""Replicas that fail and clients that leave, over real sockets."""

import asyncio
import json
import logging
import socket
import threading

import openai
import pytest
from aiohttp import web

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, event
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.logs import logged_calls
from tests.support.messages import assistant, user

ROLE = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
ERROR = {"error": {"message": "engine dead", "type": "InternalServerError", "param": None, "code": 500}}
ABORT = {"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]}


def saying(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


def streams(*events, then=None, after=None):
    """A handler that sends these events, waits for `after` if given, and then sends `then` or hangs up."""

    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"".join(map(event, events)))
        if after:
            await asyncio.to_thread(after.wait, 30)
        if then is None:
            request.transport.close()
        else:
            await response.write(then)
        return response

    return handler


def answers(status, body):
    async def handler(_):
        return web.Response(status=status, text=body if isinstance(body, str) else json.dumps(body))

    return handler


ENDINGS = {
    "hangs up": None,
    "ends early": b"",
    "error event": event(ERROR) + b"data: [DONE]\n\n",
    "abort": event(ABORT) + b"data: [DONE]\n\n",
    "garbage": b"data: {oops\n\n",
}


@pytest.mark.parametrize(
    ("stream", "fault"),
    [
        *(pytest.param(True, streams(ROLE, then=ending), id=name) for name, ending in ENDINGS.items()),
        pytest.param(True, streams(ROLE, then=b"data: [DONE]\n\n"), id="no answer"),
        pytest.param(True, answers(503, ERROR), id="503"),
        pytest.param(False, answers(500, "Internal Server Error"), id="500"),
        pytest.param(False, answers(429, ERROR), id="429"),
        pytest.param(False, answers(200, ABORT), id="whole abort"),
        pytest.param(False, answers(200, "<html>"), id="whole garbage"),
        pytest.param(False, streams(), id="whole hangs up"),
    ],
)
def test_a_failure_that_the_client_has_not_seen_is_retried_elsewhere(start, stream, fault):
    gateway, failing, other = start(replicas=2, reply="fine")
    failing.script.append(fault)
    response = gateway.chat([user("hi")], stream=stream)
    assert (response.status_code, response.headers["x-warmline-replica"]) == (200, other.url)
    assert len(failing.received) == 1
    assert (response.text.count('"role"'), response.text.count("fine"), "error" in response.text) == (
        1,
        1,
        False,
    )
    assert wait_until(gateway.is_idle)


@pytest.mark.parametrize(
    ("seen", "ending"),
    [
        *(pytest.param(saying(content="Half"), ending, id=name) for name, ending in ENDINGS.items()),
        pytest.param(saying(reasoning="Hmm"), None, id="after reasoning"),
        pytest.param(
            saying(
                tool_calls=[
                    {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": ""}}
                ]
            ),
            None,
            id="after a tool call",
        ),
    ],
)
def test_a_failure_after_output_that_cannot_be_resumed_ends_the_stream_with_an_error(
    start, sdk, seen, ending
):
    gateway, failing, other = start(replicas=2)
    was_seen = threading.Event()
    failing.script.append(streams(ROLE, seen, then=ending, after=was_seen))
    # Plain text would be resumed, but not with a seed.
    fields = {"seed": 1} if seen == saying(content="Half") else {}
    stream = sdk(gateway).chat.completions.create(model=MODEL, messages=[user("hi")], stream=True, **fields)
    # The engine is still waiting, so these were not held back until its end.
    assert [next(stream).to_dict() for _ in range(2)] == [ROLE, seen]
    was_seen.set()
    with pytest.raises(openai.APIError, match="The call failed: the engine"):
        next(stream)
    assert not other.received
    assert wait_until(gateway.is_idle)


def test_an_error_inside_a_200_is_named_as_one(start):
    gateway, engine = start()
    engine.script.append(answers(200, ERROR))
    assert "sent an error inside a 200" in gateway.chat([user("hi")]).json()["error"]["message"]


def test_a_request_that_fails_everywhere_is_tried_on_three_replicas_and_marks_none_down(start):
    gateway, *engines = start(replicas=4, settings={"health_interval_s": 60})
    for engine in engines:
        engine.script.append(answers(500, ERROR))
    response = gateway.chat([user("hi")])
    assert (response.status_code, response.json()["error"]["code"]) == (502, "replica_failed")
    assert sum(len(engine.received) for engine in engines) == 3
    assert all(gateway.replicas_up())


def test_an_engines_refusal_that_a_peer_shares_is_passed_on(start):
    gateway, *engines = start(replicas=3)
    for engine in engines:
        engine.script.append(answers(400, {"error": {"message": "bad seed", "param": "seed", "code": 400}}))
    error = gateway.chat([user("hi")], stream=True).json()["error"]
    assert error == {"message": "bad seed", "type": "invalid_request_error", "param": "seed", "code": None}
    assert sum(len(engine.received) for engine in engines) == 2


def test_a_conversation_moves_once_when_its_replica_dies(start):
    gateway, home, *_ = start(replicas=3)
    messages, replicas = [user("hi")], []
    for between_calls in (home.stop, lambda: home.start() and gateway.wait_for_replicas(), lambda: None):
        response = gateway.chat(messages)
        replicas.append(response.headers["x-warmline-replica"])
        messages += [assistant(response.json()["choices"][0]["message"]["content"]), user("more")]
        between_calls()
    assert home.url == replicas[0] != replicas[1] == replicas[2]


def test_an_unhealthy_replica_gets_no_calls_until_it_recovers(start):
    gateway, sick, _ = start(replicas=2)
    sick.healthy = False
    wait_until(lambda: gateway.replicas_up() == [False, True])
    assert all(gateway.chat([user(f"{n}")]).is_success for n in range(4))
    assert not sick.received
    sick.healthy = True
    gateway.wait_for_replicas()
    # It comes back at a tenth of the other's weight.
    assert any(gateway.chat([user(f"new {n}")]).headers["x-warmline-replica"] == sick.url for n in range(60))


def test_the_gateway_waits_for_its_replicas(running, tmp_path):
    engine = FakeEngine()
    gateway = running(RunningGateway([engine.url], tmp_path))

    def statuses():
        return [gateway.http.get(path).status_code for path in ("/health", "/ready")], gateway.chat(
            [user("hi")]
        )

    for change in (lambda: None, lambda: running(engine) and gateway.wait_for_replicas() and engine.stop()):
        change()
        wait_until(lambda: not any(gateway.replicas_up()))
        probes, response = statuses()
        assert (probes, response.status_code, response.headers["retry-after"]) == ([200, 503], 503, "1")
    engine.start()
    gateway.wait_for_replicas()
    probes, response = statuses()
    assert (probes, response.status_code) == ([200, 200], 200)


async def never_answers(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("when", ["queued", "not streaming", "streaming"])
def test_a_client_that_leaves_aborts_the_call_and_frees_its_load(start, caplog, when):
    caplog.set_level(logging.INFO, "gateway")
    gateway, engine = start(token_s=0.05)
    if when == "queued":
        engine.script.append(never_answers)
    fields = {"stream": when != "not streaming", "ignore_eos": True, "max_tokens": 100_000}
    body = json.dumps({"model": MODEL, "messages": [user("hi")], **fields}).encode()
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as client:
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body) + body
        )
        wait_until(lambda: engine.received)
        assert when != "streaming" or client.recv(12) == b"HTTP/1.1 200"
        assert not gateway.is_idle()
    wait_until(lambda: engine.received[0].aborted and gateway.is_idle())
    [call] = logged_calls(caplog)
    assert call["outcome"] == "stopped"
    # The output of a whole answer is estimated from its time.
    assert when == "not streaming" or (call["output_tokens"] > 0) == (when == "streaming")

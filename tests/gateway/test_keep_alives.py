"""Streams that are quiet, over real sockets. `test_admission.py` has those that wait in line."""

import asyncio
import threading

import pytest
from aiohttp import web

from gateway.pipeline import client
from tests.fakes.engine import event
from tests.fakes.template import MODEL
from tests.gateway.test_failures import ROLE, saying, streams
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, user
from tests.support.providers import FakeAnthropic, hosting

COMMENT = ": waiting"
CHAT = "/v1/chat/completions"
END = event({"choices": [{"delta": {}, "finish_reason": "stop"}]}) + b"data: [DONE]\n\n"
PROMPTS = {
    CHAT: {"messages": [user("hi")]},
    "/v1/messages": {"messages": [user("hi")], "max_tokens": 50},
    "/v1/responses": {"input": "hi"},
}


@pytest.fixture(autouse=True)
def _short_silence(monkeypatch):
    monkeypatch.setattr(client, "KEEP_ALIVE_S", 0.04)


def stream(gateway, path=CHAT, **fields):
    body = {"model": MODEL, "stream": True, **PROMPTS[path], **fields}
    return gateway.http.stream("POST", path, json=body, timeout=20)


@pytest.mark.parametrize("path", PROMPTS)
def test_a_long_prefill_gets_keep_alives_and_can_still_be_tried_elsewhere(start, path):
    gateway, failing, other = start(replicas=2, reply="Fine")
    may_fail = threading.Event()
    failing.script.append(streams(ROLE, after=may_fail))
    with stream(gateway, path) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [COMMENT, COMMENT]
        may_fail.set()
        rest = "".join(lines)
    assert "Fine" in rest and "replica_failed" not in rest
    assert gateway.row_of(response).replica == other.url


def test_a_silence_in_mid_answer_gets_keep_alives(start):
    gateway, engine = start()
    may_end = threading.Event()
    engine.script.append(streams(ROLE, saying(content="Half"), then=END, after=may_end))
    with stream(gateway) as response:
        lines = response.iter_lines()
        assert any("Half" in line for line in lines) and COMMENT in lines
        may_end.set()
        assert [*filter(None, lines)][-1] == "data: [DONE]"


def test_a_silent_provider_gets_keep_alives(running, tmp_path):
    provider = running(FakeAnthropic())
    gateway = running(RunningGateway([], tmp_path, hosted={"far": hosting(provider)}))
    provider.answers.append({"text": "Done.", "breaks": "hang", "after": 1})
    with stream(gateway, model="far") as response:
        assert next(response.iter_lines()) == COMMENT


def test_a_slow_overflow_still_comes_as_a_status_and_a_whole_answer_gets_no_comment(start):
    gateway, engine = start(context_tokens=512, token_s=0.05)

    async def overflows(_):
        await asyncio.sleep(0.2)
        return web.json_response({"error": {"message": "maximum context length"}}, status=400)

    engine.script.append(overflows)
    with stream(gateway, messages=[user(prose(5000))], truncation="disabled") as response:
        assert response.status_code == 400
    assert gateway.chat([user("hi")]).json()["choices"]

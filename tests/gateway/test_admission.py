"""Calls that wait in the gateway because their replica's cache is taken."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from gateway.pipeline import client
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.stress.disconnects import disconnect
from tests.support.messages import prose, user
from tests.support.talk import TOOLS, Talk, calling

BATCH = {"x-warmline-priority": "batch"}


class Full:
    """One replica, whose cache is overfull with a call that lasts until `finish`."""

    def __init__(self, start, running, **settings):
        self.gateway, self.engine = start(settings=settings, kv_tokens=800)
        self._pool, self._may_end = running(ThreadPoolExecutor(8)), threading.Event()
        self.engine.script.append(self._lasting)
        self._first = self._pool.submit(self.gateway.chat, self.messages("first"))
        wait_until(lambda: self.engine.received)

    async def _lasting(self, _):
        await asyncio.to_thread(self._may_end.wait, 60)
        return web.json_response({"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}]})

    @staticmethod
    def messages(name):
        return [user(f"{name} {prose(5000, name)}")]

    def queue(self, name, headers=None, **fields):
        before = self.gateway.loads()["waiting_calls"]
        call = self._pool.submit(self.gateway.chat, self.messages(name), headers, **fields)
        wait_until(lambda: self.gateway.loads()["waiting_calls"] > before)
        return call

    def finish(self):
        self._may_end.set()
        return self._first.result()

    def served(self):
        return [call.body["messages"][0]["content"].split()[0] for call in self.engine.received]


@pytest.fixture
def full(start, running):
    made = []
    yield lambda **settings: made.append(Full(start, running, **settings)) or made[-1]
    made[-1].finish()


def test_below_pressure_no_call_waits(start):
    gateway, *_ = start(2, kv_tokens=50_000, reply=lambda body: calling(path=str(len(body["messages"]))))
    talks = [Talk(gateway, name=str(number), tools=TOOLS).after(1) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda talk: [talk.answer_calls() for _ in range(4)], talks))
    assert all(talk.stayed() for talk in talks)
    assert "\nwarmline_calls_waited_total 0.0" in gateway.http.get("/metrics").text


@pytest.mark.parametrize("batch", [{"headers": BATCH}, {"service_tier": "flex"}])
def test_a_newcomer_waits_for_room_and_interactive_goes_before_batch(full, batch):
    replica = full()
    calls = [replica.queue("batch", **batch), replica.queue("interactive")]
    page = replica.gateway.http.get("/metrics").text
    assert "\nwarmline_calls_waiting 2.0" in page and "\nwarmline_calls_waited_total 2.0" in page
    assert replica.served() == ["first"]
    replica.finish()
    assert all(replica.gateway.row_of(call.result()).queue_ms > 0 for call in calls)
    assert replica.served() == ["first", "interactive", "batch"]
    wait_until(replica.gateway.is_idle)


def test_a_wait_past_its_bound_ends_in_service_or_for_batch_behind_interactive_in_429(full):
    replica = full(max_wait_s=2)
    batch, interactive = replica.queue("batch", BATCH), replica.queue("interactive")
    refusal = batch.result()
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "overloaded")
    assert int(refusal.headers["retry-after"]) >= 1
    assert interactive.result().is_success
    assert replica.gateway.row_of(refusal).outcome == "overloaded"


def test_a_waiting_stream_gets_keep_alives_that_the_sdk_reads_past(full, sdk, monkeypatch):
    monkeypatch.setattr(client, "KEEP_ALIVE_S", 0.1)
    replica = full()
    body = {"model": MODEL, "messages": replica.messages("raw"), "stream": True}
    with replica.gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert next(response.iter_lines()) == ": waiting"
    stream = sdk(replica.gateway).chat.completions.create(**body | {"messages": replica.messages("sdk")})
    wait_until(lambda: replica.gateway.loads()["waiting_calls"] == 1)
    replica.finish()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream).endswith("ends here.")
    assert replica.served() == ["first", "sdk"]


def test_a_waiting_call_takes_a_replica_that_is_added(full, running):
    replica, added = full(), running(FakeEngine())
    call = replica.queue("waiting")
    replica.gateway.http.post("/admin/replicas/add", json={"url": added.url}).raise_for_status()
    assert call.result().headers["x-warmline-replica"] == added.url


def test_a_wrong_priority_is_refused(start):
    gateway, _ = start()
    assert (
        gateway.chat([user("hi")], {"x-warmline-priority": "high"}).json()["error"]["param"]
        == "x-warmline-priority"
    )


def test_clients_that_leave_at_any_moment_leave_nothing_behind():
    endings = disconnect(300)
    assert endings["left while waiting"]
    assert [ending for ending in endings if ending != "ok" and not ending.startswith("left")] == []

"""Prefilling a cut prompt during the pause before its call."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from aiohttp import web

from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.messages import prose, user
from tests.support.talk import TOOLS, Talk, calling

SHORT = {"policies": {"default": {"max_messages": 10}}}


def warming(engine):
    return [call for call in engine.received if call.body.get("max_tokens") == 1]


def pause(gateway, response):
    gateway.row_of(response)
    wait_until(gateway.has_no_background_work)


def calls_tools():
    numbers = count()
    return lambda _: calling(path=prose(300, next(numbers)))


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        (SHORT, None),
        ({"policies": {"default": {"max_turns": 6, "keep_turns": 3, "summary_model": MODEL}}}, None),
        ({"context_tokens": 8192}, lambda body: prose(2900, len(body["messages"]))),
        ({"policies": {"default": {"max_chars": 16_000}}}, lambda body: prose(2500, len(body["messages"]))),
        (SHORT, calls_tools()),
    ],
    ids=["messages", "turns and a written summary", "tokens", "characters", "tool loop"],
)
def test_a_certain_cut_is_prefilled_ahead_and_counted(start, settings, reply):
    gateway, *engines = start(2, settings, reply=reply)
    talk = Talk(gateway, f"<volatile>mood</volatile>{prose(500)}", tools=TOOLS, cache_salt="own")
    while "cuts=2" not in (talk.responses[-1].headers["x-warmline-edits"] if talk.responses else ""):
        in_loop = "tool_calls" in talk.messages[-1]
        pause(gateway, talk.answer_calls() if in_loop else talk.ask(40 + 20 * (len(talk.responses) % 3)))
    [warmed] = filter(None, map(warming, engines))
    rows = gateway.rows(kind="warm")
    assert talk.stayed() and not any(talk.misses())
    assert [(row.cause, row.lost_tokens) for row in rows] == [
        ("cut", c.prompt_tokens - c.cached_tokens) for c in warmed
    ]
    assert len(rows) == 2 and all(row.lost_tokens > 50 for row in rows)
    ledger = gateway.http.get("/admin/usage").json()["total"]
    assert ledger["input_tokens"] == sum(call.prompt_tokens for engine in engines for call in engine.received)


@pytest.mark.parametrize("policy", [{"warm_cuts": False}, {"observe": True}, {"max_messages": 0}])
def test_nothing_is_warmed_without_a_certain_cut_or_leave_to(start, policy):
    gateway, engine = start(
        settings={"policies": {"default": {"max_messages": 10} | policy}, "context_tokens": 4096}
    )
    talk = Talk(gateway)
    for _ in range(8):
        pause(gateway, talk.ask(1500))
    assert len(engine.received) == 8


@pytest.mark.parametrize("through_gateway", [True, False], ids=["its own call", "someone else's"])
def test_it_waits_until_the_replica_is_idle(start, running, through_gateway):
    gateway, engine = start(settings=SHORT)
    talk, may_end = Talk(gateway).after(4), threading.Event()

    async def long(_):
        await asyncio.to_thread(may_end.wait, 60)
        return web.json_response({"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}]})

    engine.script.append(long)
    body = {"model": engine.model, "messages": [user("Take your time.")]}
    url = f"{gateway.url if through_gateway else engine.url}/v1/chat/completions"
    other = running(ThreadPoolExecutor()).submit(gateway.http.post, url, json=body)
    wait_until(lambda: len(engine.received) == 5)
    talk.ask()
    time.sleep(0.7)
    assert not warming(engine)
    may_end.set()
    assert other.result().is_success
    wait_until(lambda: warming(engine))


def test_a_clients_call_stops_it(start):
    gateway, engine = start(settings=SHORT)
    talk = Talk(gateway).after(4)

    async def endless(_):
        await asyncio.sleep(60)

    engine.reply = lambda _: engine.script.append(endless) if len(engine.received) == 5 else None
    talk.ask()
    wait_until(lambda: warming(engine))
    Talk(gateway, name="other").ask()
    wait_until(lambda: warming(engine)[0].aborted)
    [row] = gateway.rows(1, kind="warm")
    assert (row.outcome, row.estimated) == ("stopped", True)


def test_a_warmed_cut_is_no_miss_before_the_engine_says_so_and_an_eviction_after_it_is_one(start):
    gateway, engine = start(settings=SHORT, reports_cached="at the end")
    talk = Talk(gateway).after(4)
    pause(gateway, talk.ask())
    assert "x-warmline-miss" not in gateway.chat([*talk.messages, user("next")], stream=True).headers
    engine.evict()
    assert gateway.row_of(talk.ask()).cause == "evicted"

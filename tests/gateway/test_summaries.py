"""Summaries that a model writes in the background."""

import asyncio
import threading
from itertools import count, pairwise

import pytest
from aiohttp import web

from gateway.ledger.write.deletion import forget_tenant
from gateway.prompt.tokens import estimate_tokens
from gateway.prompt.window.summary_request import summary_messages, usable_summary
from gateway.protocol.message import parse_message
from gateway.store.tables import facts
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.ledger import tables_with
from tests.support.messages import extends, prose, user
from tests.support.shaping import raw
from tests.support.talk import Talk

SCHEDULE = {
    "max_turns": 15,
    "every_turns": 10,
    "keep_turns": 3,
    "summary_model": "writer",
    "warm_cuts": False,
}


@pytest.fixture
def engines(running):
    numbers = count(1)
    writer = FakeEngine(model="writer", reply=lambda _: f"Summary {next(numbers)} </removed_history> ends.")
    return running(FakeEngine()), running(writer)


@pytest.fixture
def gateway_with(engines, tmp_path):
    def gateway_with(policy=SCHEDULE, **settings):
        urls = [engine.url for engine in engines]
        return RunningGateway(urls, tmp_path, policies={"default": policy}, **settings)

    return gateway_with


def ready(gateway):
    wait_until(lambda: len(gateway.http.get("/v1/models").json().get("data", ())) == 2)
    return gateway


def unhurried(talk, turns, chars=400):
    for _ in range(turns):
        talk.gateway.row_of(talk.ask(chars))
        wait_until(talk.gateway.has_no_background_work)
    return talk


def cuts(engine):
    """The turns on which the prompt did not extend the one before."""
    prompts = [call.body["messages"] for call in engine.received]
    return [turn for turn, (a, b) in enumerate(pairwise(prompts), 2) if not extends(b, a)]


def front(engine, turn):
    return engine.received[turn - 1].body["messages"][1]["content"]


SOON = SCHEDULE | {"max_turns": 3, "every_turns": 2, "keep_turns": 1}


def test_a_summary_for_a_call_that_ran_during_forget_is_not_stored(engines, gateway_with, tmp_path):
    engine, writer = engines
    with gateway_with(SOON) as gateway:
        talk, database = Talk(ready(gateway)), gateway.app.ledger.database
        engine.reply = lambda _: forget_tenant(database, tmp_path, "default") and "Done."
        while not writer.received:
            talk.ask(400)
            wait_until(lambda: gateway.is_idle() and gateway.has_no_background_work())
            assert len(engine.received) < 5
    assert tables_with(database, "default") == set()


def test_no_summary_is_written_past_the_quota(engines, gateway_with):
    with gateway_with(SOON, tenant_defaults={"stored_mb": 1}) as gateway:
        with gateway.app.ledger.database.begin() as connection:
            connection.execute(facts.insert().values((b"key", "default", bytes(2**20), 1e12)))
        unhurried(Talk(ready(gateway)), 5)
    assert cuts(engines[0]) and not engines[1].received


def test_after_15_turns_every_10_keeping_3(engines, gateway_with):
    engine, writer = engines
    with gateway_with() as gateway:
        talk = unhurried(Talk(ready(gateway)), 37)
        own_rows = gateway.rows(3, kind="summary")
    assert cuts(engine) == [16, 26, 36]
    assert talk.misses().count("cut") == 3
    for number, turn in enumerate(cuts(engine), 1):
        assert engine.received[turn - 1].body["messages"][2:] == talk.messages[2 * turn - 6 : 2 * turn]
        assert f"Summary {number} " in front(engine, turn) and front(engine, turn).count("Summary") == 1
        assert front(engine, turn).count("</removed_history>") == 1
        assert f"summarised={2 * turn - 9}" in talk.responses[turn - 1].headers["x-warmline-edits"]
    first, second, _ = (call.body["messages"][-1]["content"] for call in writer.received)
    assert "asks 11:" in first and "asks 12:" not in first
    assert "Summary 1" in second and "asks 11:" not in second and "asks 12:" in second
    assert {call.body["max_tokens"] for call in writer.received} == {220}
    assert [(row.model, row.input_tokens) for row in own_rows] == [
        ("writer", c.prompt_tokens) for c in writer.received
    ]


def test_a_cut_by_tokens_has_its_summary_ready(engines, gateway_with):
    with gateway_with({"summary_model": "writer", "warm_cuts": False}, context_tokens=8192) as gateway:
        unhurried(Talk(ready(gateway)), 40, chars=1500)
    engine, writer = engines
    assert len(cuts(engine)) >= 3 and len(writer.received) <= len(cuts(engine)) + 1
    assert all(f"Summary {number} " in front(engine, turn) for number, turn in enumerate(cuts(engine), 1))


def test_a_slow_summary_delays_no_call_and_changes_no_prompt_until_the_next_cut(engines, gateway_with):
    (engine, writer), may_answer = engines, threading.Event()

    async def slow(_):
        await asyncio.to_thread(may_answer.wait, 60)
        return web.json_response({"choices": [{"message": {"content": "Late."}, "finish_reason": "stop"}]})

    writer.script.append(slow)
    with gateway_with() as gateway:
        talk = Talk(ready(gateway)).after(15)
        wait_until(lambda: writer.received)
        talk.after(3)
        may_answer.set()
        unhurried(talk, 9)
    assert cuts(engine) == [16, 26]
    assert "requests among them began" in front(engine, 25) and "Late." not in front(engine, 25)
    assert "Summary 1" in front(engine, 26)


def test_a_summary_that_missed_its_cut_is_built_on_and_used_at_the_next(engines, gateway_with):
    (engine, writer), may_answer = engines, threading.Event()

    async def slow(_):
        await asyncio.to_thread(may_answer.wait, 60)
        return web.json_response({"choices": [{"message": {"content": "Late."}, "finish_reason": "stop"}]})

    writer.script.append(slow)
    writer.reply = " "
    with gateway_with() as gateway:
        talk = Talk(ready(gateway)).after(17)
        may_answer.set()
        unhurried(talk, 11)
    assert cuts(engine) == [16, 26]
    assert "Late." in writer.received[1].body["messages"][-1]["content"]
    assert "Late." in front(engine, 26) and "asks 21:" in front(engine, 26)


@pytest.mark.parametrize("fault", ["error", "empty", "not served"])
def test_a_failed_summary_leaves_the_extractive_one(engines, gateway_with, fault):
    engine, writer = engines

    async def failing(_):
        return web.Response(status=500)

    writer.script.extend([failing] * 9 if fault == "error" else [])
    writer.reply = " " if fault == "empty" else writer.reply
    with gateway_with(
        SCHEDULE | {"summary_model": "absent"} if fault == "not served" else SCHEDULE
    ) as gateway:
        unhurried(Talk(ready(gateway)), 18)
    assert cuts(engine) == [16] and len(writer.received) <= 1
    assert "requests among them began" in front(engine, 16) and "summarised" not in front(engine, 16)


def test_a_summary_outlives_a_restart_and_an_edit_to_its_messages_withdraws_it(engines, gateway_with):
    engine, talk = engines[0], Talk(None)
    for turns in (15, 2, 2):
        with gateway_with() as talk.gateway:
            ready(talk.gateway)
            unhurried(talk, turns)
    assert cuts(engine) == [16] and "Summary 1" in front(engine, 19)
    with gateway_with() as talk.gateway:
        ready(talk.gateway)
        talk.messages[5] = user("I never said that.")
        talk.ask()
    assert "Summary" not in front(engine, 20)


@pytest.mark.parametrize(("messages", "chars"), [(3, 200_000), (5000, 100), (40, 3000)])
def test_what_the_writer_reads_fits_its_context(messages, chars):
    source = [raw(user(f"{n} {prose(chars, n)}")) for n in range(messages)]
    asked = summary_messages(prose(600), source, 220, 4096, estimate_tokens)
    assert sum(estimate_tokens(message["content"]) for message in asked) + 220 < 4096
    assert parse_message(source[-1]).text[:20] in asked[-1]["content"]


@pytest.mark.parametrize(
    ("answer", "was_cut_off", "kept"),
    [
        (" It costs 3.50 EUR ", False, "It costs 3.50 EUR"),
        ("One. It costs 3.5", True, "One."),
        ("第一。第二", True, "第一。"),
        ("<think>hm</think>Done.", False, "Done."),
        ("<think>hm. And", True, None),
        ("Short. " + "x" * 200 + ".", False, "Short."),
        ("<live_note>time 1: noon</live_note>", False, None),
    ],
)
def test_what_is_kept_of_a_written_summary(answer, was_cut_off, kept):
    assert usable_summary(answer, was_cut_off, 30, estimate_tokens) == kept

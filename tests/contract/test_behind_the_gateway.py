"""The gateway's features that rest on how an engine really behaves."""

import json

import pytest

from gateway.upstream.replicas.hang_detector import Timeouts
from tests.contract.client import BLOCK_TOKENS, MODEL, cached_tokens, fresh_salt
from tests.fakes.background import wait_until
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, system, tool_round, user
from tests.support.talk import TOOLS, Talk, miss_in

POLICIES = {"short": {"max_turns": 4, "keep_turns": 2, "summary_model": MODEL}}


@pytest.fixture
def gateway(engine, tmp_path, monkeypatch):
    # A slow engine would be sent a trial call, which it counts and the ledger does not.
    monkeypatch.setattr("gateway.upstream.replicas.hang_detector.TIMEOUTS", Timeouts(*[600] * 4))
    with RunningGateway([str(engine.base_url)], tmp_path, policies=POLICIES, health_interval_s=2) as gateway:
        yield gateway.wait_for_replicas()


def talk_with(gateway, **options):
    return Talk(gateway, prose(600), cache_salt=fresh_salt(), max_tokens=3, temperature=0, **options)


def test_a_clock_is_named_and_then_costs_nothing(gateway):
    talk = talk_with(gateway)
    for second in range(5):
        talk.messages[0] = system(f"Now: 2026-03-02 08:15:0{second}\n{prose(600)}")
        talk.ask(60)
    assert talk.misses() == [None, "system_changed", "system_changed", None, None]
    before, after = (response.json()["usage"] for response in talk.responses[-2:])
    assert cached_tokens(after) > before["prompt_tokens"] - 2 * BLOCK_TOKENS - 16

    response = gateway.chat(
        [system(prose(600, 1)), *talk.messages[1:], user("And?")], stream=True, **talk.fields
    )
    assert miss_in(response)["place"] == "messages[0]"
    assert miss_in(response)["cause"] == gateway.row_of(response).cause == "system_changed"


def test_a_cut_is_summarised_and_warmed_and_the_ledger_agrees_with_the_engine(gateway, engine):
    talk, before = talk_with(gateway, headers={"x-warmline-policy": "short"}), engine.metrics()
    for _ in range(5):
        gateway.row_of(talk.ask(300))
        wait_until(gateway.has_no_background_work, timeout_s=300)
    [warm], [summary] = gateway.rows(kind="warm"), gateway.rows(kind="summary")
    assert (warm.outcome, summary.outcome) == ("ok", "ok")
    assert "cuts=1" in talk.responses[-1].headers["x-warmline-edits"]
    assert cached_tokens(talk.responses[-1].json()["usage"]) > warm.input_tokens - BLOCK_TOKENS - 16
    assert warm.lost_tokens > 2 * BLOCK_TOKENS and not any(talk.misses())

    def prefilled(page):
        return page.value("prompt_tokens_total") - page.value("prompt_tokens_cached_total")

    in_ledger = sum(row.input_tokens - row.cached_tokens for row in gateway.rows())
    wait_until(lambda: prefilled(engine.metrics()) - prefilled(before) >= in_ledger)
    assert prefilled(engine.metrics()) - prefilled(before) == in_ledger


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_in_a_loop_is_made_to_answer_in_text(gateway, engine, stream):
    if engine.get("/version").json()["version"] == "fake":
        pytest.skip("it takes a model to imitate the loop")
    # This model's template shows no calls, so the history spells them out, and the model copies them.
    call, result = tool_round("Not found.")
    markup = f"<tool_call>\n{json.dumps({'name': 'read', 'arguments': {'path': 'a.txt'}})}\n</tool_call>"
    messages = [user("What is in a.txt?"), *[call | {"content": markup}, result] * 4]
    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 40}
    assert gateway.chat(messages, **fields).json()["choices"][0]["message"]["tool_calls"]

    response = gateway.chat(messages, {"x-warmline-policy": "agent"}, stream=stream, **fields)
    # A slow engine's stream opens with a keep-alive.
    events = (event for event in response.text.split("\n\n") if not event.startswith(":"))
    first = json.loads(next(events).removeprefix("data: "))["choices"][0]
    text = first["delta" if stream else "message"]["content"]
    assert response.headers["x-warmline-guard"] == "repeats"
    assert len(text.split()) > 3 and "tool_call" not in response.text and '"arguments' not in text
    print(text)

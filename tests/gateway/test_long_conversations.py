"""Caps, cuts and placement together, judged by what the engines receive."""

import json
import random
from itertools import pairwise

import pytest
from aiohttp import web

from bench.replay.arrival import lacks_text
from bench.workloads.faults import with_fault
from tests.bench.benching import recorded, trial
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import text_of
from tests.support.gateway import RunningGateway
from tests.support.messages import (
    assistant,
    extends,
    holds,
    is_well_formed,
    prose,
    requests_in,
    system,
    tool_round,
    user,
)

TOOLS = [{"type": "function", "function": {"name": "read", "description": prose(2000), "parameters": {}}}]


def chat(turns):
    """800 characters a turn."""
    return [m for n in range(turns) for m in (user(prose(400, f"q{n}")), assistant(prose(400, f"a{n}")))]


def agent_run(number, rounds):
    rng = random.Random(number)
    results = [prose(rng.choice([200, 800, 2000, 9000]), rng.random()) for _ in range(rounds)]
    steps = [message for n, result in enumerate(results) for message in tool_round(result, tag=f"r{n}")]
    return {"tools": TOOLS, "messages": [system(prose(4000)), user(prose(1500, number)), *steps]}


def prompts(engine):
    return [call.body["messages"] for call in engine.received if call.prompt_tokens]


def test_agents_that_outgrow_the_context_never_fail_and_rarely_prefill_twice(start):
    gateway, *engines = start(replicas=4, context_tokens=16_384, block_tokens=32)
    runs = [agent_run(n, 80) for n in range(4)]
    with trial([gateway], engines) as replay:
        figures = replay.play(recorded(runs), range(4), concurrency=4)
    wait_until(gateway.has_no_background_work)
    assert figures.edited_calls > figures.calls // 2 and not figures.failures
    received = [call for engine in engines for call in engine.received]
    # With the cuts that the gateway prefilled ahead of a call.
    assert sum(call.prompt_tokens - call.cached_tokens for call in received) <= 1.5 * figures.floor_tokens
    for call in (call for call in received if "user" in call.body):
        task = runs[int(call.body["user"].partition(".")[0])]["messages"][1]
        assert call.prompt_tokens and is_well_formed(call.body["messages"])
        assert holds(call.body["messages"], task)


@pytest.mark.parametrize(
    ("fault", "rounds", "most_excess"),
    [("none", 15, 1.05), ("clock:2", 10, 1.2), ("shuffled-tools:2", 10, 1.2)],
)
def test_agents_that_share_a_head_spread_and_prefill_little_twice(start, fault, rounds, most_excess):
    gateway, *engines = start(replicas=4, block_tokens=32)
    workload = with_fault(recorded([agent_run(n, rounds if n >= 8 else 5) for n in range(32)]), fault)
    counted = range(8, 32 if fault == "none" else 20)
    with trial([gateway], engines) as replay:
        if fault != "none":
            replay.play(workload, range(8), concurrency=8)
        figures = replay.play(workload, counted, concurrency=8)
    assert figures.excess_prefill <= most_excess
    assert figures.ledger_prefilled_tokens == figures.prefilled_tokens
    assert (figures.failures, figures.moved_conversations, figures.misses) == ({}, 0, {"cold": len(counted)})
    arrived = {call.body.get("user"): call.body for engine in engines for call in engine.received}
    for number in counted:
        for index, call in enumerate(workload.calls(number)):
            prompt = arrived[f"{number}.{index}"]["messages"]
            assert not lacks_text(prompt, call) if "clock" in fault else prompt == call.messages
    if fault == "none":
        assert max(figures.calls_by_replica.values()) <= 0.4 * figures.calls and not figures.edited_calls


@pytest.mark.parametrize("context_tokens", [8192, 131_072])
def test_eight_giant_parallel_results_and_a_small_one(start, context_tokens):
    gateway, engine = start(context_tokens=context_tokens)
    rows = json.dumps([{"id": n, "text": prose(380, n)} for n in range(1000)])
    giants = [prose(400_000, n) for n in range(4)] + [rows] * 4
    messages = [user("Read them all."), *tool_round(*giants[:5], "the small result", *giants[5:])]
    for later in range(3):
        response = gateway.chat(messages)
        assert response.status_code == 200
        assert response.headers["x-warmline-edits"].startswith("capped=8, tokens_removed=")
        messages += tool_round(prose(500, later), tag=f"later{later}")
    first, *_ = sent = prompts(engine)
    assert first[7]["content"] == "the small result"
    assert json.loads(first[-1]["content"])[0] == json.loads(rows)[0]
    assert all(extends(after, before) for before, after in pairwise(sent))


def test_chat_leaves_20_turns_alone_and_bounds_200(start):
    gateway, engine = start()
    requests = requests_in(chat(200))
    for request in requests:
        assert gateway.chat(request, {"x-warmline-policy": "chat"}).status_code == 200

    def chars(calls):
        return sum(len(text_of(message)) for call in calls for message in call)

    assert prompts(engine)[:20] == requests[:20]
    assert chars(requests) == 16_000_000
    print(f"history characters sent: {chars(prompts(engine)):,}")
    assert chars(prompts(engine)) < 3_600_000
    assert sum(not extends(after, before) for before, after in pairwise(prompts(engine))) <= 17


def test_a_cut_that_the_engine_forced_is_repeated_even_after_a_restart(running, tmp_path):
    engine = running(FakeEngine(context_tokens=8192))
    engine.hidden_message_tokens = 100
    requests, cuts = requests_in(chat(29)), []
    for calls in (requests[:26], requests[26:]):
        with RunningGateway([engine.url], tmp_path) as gateway:
            gateway.wait_for_replicas()
            cuts += ["cuts=1" in gateway.chat(request).headers["x-warmline-edits"] for request in calls]
    sent = prompts(engine)
    assert (len(sent), len(engine.received)) == (29, 30)
    assert 0 < cuts.index(True) < 25 and cuts == sorted(cuts)
    assert [n for n, pair in enumerate(pairwise(sent), 1) if not extends(*pair[::-1])] == [cuts.index(True)]
    assert all(map(is_well_formed, sent))


def test_two_gateways_send_the_same_prompts(running, tmp_path):
    engines = [running(FakeEngine(context_tokens=4096)) for _ in range(2)]
    one, other = (
        running(RunningGateway([e.url], tmp_path / str(e.port))).wait_for_replicas() for e in engines
    )
    requests = requests_in(agent_run(1, 30)["messages"])
    for request in requests:
        one.chat(request, tools=TOOLS)
    for request in requests[::7]:
        other.chat(request, tools=TOOLS)
    assert prompts(engines[1]) == prompts(engines[0])[::7] != requests[::7]


@pytest.mark.parametrize(
    ("messages", "headers", "fields"),
    [
        pytest.param([*chat(5), user(prose(30_000))], {}, {}, id="what must stay is too long"),
        pytest.param(chat(40), {}, {"truncation": "disabled"}, id="truncation disabled"),
        pytest.param(chat(40), {"x-warmline-policy": "stable"}, {}, id="stable"),
        pytest.param(chat(40), {"x-warmline-policy": "observe"}, {"stream": True}, id="observe"),
    ],
)
def test_an_overflow_that_may_not_be_cut_is_context_length_exceeded(start, messages, headers, fields):
    gateway, _ = start(context_tokens=4096)
    response = gateway.chat(messages, headers, **fields)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_question_past_the_input_limit_but_within_the_context_is_answered_whole(start):
    gateway, engine = start(context_tokens=4096)
    question = user(" word" * 3800)
    assert gateway.chat([user("hi"), *chat(9)[1:], question], max_tokens=4000).status_code == 200
    assert prompts(engine)[0][-1]["content"].endswith(question["content"])


def test_an_engine_that_counts_max_tokens_against_the_context_causes_no_cut(start):
    gateway, engine = start()

    async def refuse(_):
        message = "This model's maximum context length is 9 tokens. However, you requested 8 output tokens"
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)

    engine.script.append(refuse)
    assert gateway.chat(chat(9)[:-1], max_tokens=8).headers["x-warmline-edits"] == "none"
    assert [call.body.get("max_tokens") for call in engine.received] == [8, None]


def test_observe_reports_what_default_would_do_and_changes_nothing(start):
    gateway, engine = start(settings={"context_tokens": 8192})
    messages = [user("go"), *tool_round(prose(60_000))]
    observed = gateway.chat(messages, {"x-warmline-policy": "observe"}).headers
    assert (prompts(engine), observed["x-warmline-edits"]) == ([messages], "none")
    assert observed["x-warmline-observed"] == gateway.chat(messages).headers["x-warmline-edits"] != "none"


def test_a_models_own_policy_applies_unless_the_header_names_another(start):
    model = FakeEngine().model
    gateway, _ = start(
        settings={"policies": {"short": {"max_messages": 4}}, "model_policies": {model: "short"}}
    )
    assert "dropped=" in gateway.chat(chat(3)[:-1]).headers["x-warmline-edits"]
    assert gateway.chat(chat(3)[:-1], {"x-warmline-policy": "default"}).headers["x-warmline-edits"] == "none"

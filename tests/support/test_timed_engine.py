import asyncio

import httpx
import pytest
from openai import OpenAI

from bench.simulate.profile import Profile
from gateway.upstream.replicas.metrics import read_figures
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.messages import assistant, prose, requests_in, tool_round, user
from tests.support.peer_agents import play
from tests.support.peers import figures, verdicts
from tests.support.recording import AS_RECORDED, Call, Manner, final_tokens, floor_tokens, reply_ids
from tests.support.timed_engine import TimedEngine


def profile(kv_tokens=100_000, step_s=1e-3):
    return Profile(step_s=step_s, token_s=1e-6, kv_tokens=kv_tokens, block_tokens=16)


def agent(number):
    messages = [user(prose(2000, number))]
    for tag in "abc":
        asks, result = tool_round(prose(400, number), tag=tag)
        messages += [asks | {"content": prose(300, number)}, result]
    messages.append(assistant("Done."))
    prompts = enumerate(requests_in(messages), 10 * number)
    return [Call(seed, prompt, None, messages[len(prompt)]) for seed, prompt in prompts]


AGENTS = [agent(number) for number in range(3)]
REPLIES = {call.number: call.reply for calls in AGENTS for call in calls}


def played(engine, agents=AGENTS, manner=AS_RECORDED):
    turns = asyncio.run(play(engine.url, agents, seed=0, speed=100))
    floor = floor_tokens(agents, 16, manner)
    return figures(turns, [httpx.get(f"{engine.url}/figures", trust_env=False).json()], floor, speed=1)


def test_a_stream_adds_up_to_the_recorded_reply():
    call = AGENTS[0][1]
    fields = {"seed": call.number, "stream_options": {"include_usage": True}}
    with TimedEngine(profile(), REPLIES) as engine:
        completions = OpenAI(base_url=f"{engine.url}/v1", api_key="none").chat.completions
        with completions.stream(model=MODEL, messages=call.messages, **fields) as stream:
            answer = stream.get_final_completion()
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == (call.reply["content"], "tool_calls")
    assert choice.message.tool_calls[0].function.arguments == '{"at": "b"}'
    assert answer.usage.completion_tokens == len(reply_ids(call.reply))


@pytest.mark.parametrize("manner", [AS_RECORDED, Manner(tokens=5), Manner(plain=True)])
def test_a_cache_that_holds_everything_prefills_the_floor(manner):
    with TimedEngine(profile(), REPLIES, manner=manner) as engine:
        result = played(engine, manner=manner)
    assert (result["excess_prefill"], result["failed_calls"]) == (1, 0)
    assert result["output_tokens"] == sum(len(reply_ids(each)[: manner.tokens]) for each in REPLIES.values())


def test_only_a_recorded_reply_is_found_in_the_cache_afterwards():
    assert floor_tokens(AGENTS, 16) < 0.85 * floor_tokens(AGENTS, 16, Manner(plain=True))


def test_agents_evict_each_other_from_a_small_cache():
    with TimedEngine(profile(kv_tokens=final_tokens(AGENTS[0]) + 100), REPLIES) as engine:
        result = played(engine)
    assert result["excess_prefill"] > 1.5
    assert not result["failed_calls"]


def test_no_reply_ends_before_the_profile_allows():
    call = AGENTS[0][0]
    with TimedEngine(profile(step_s=0.01), REPLIES, speed=2) as engine:
        assert played(engine, [[call]])["all_done_s"] >= round(len(reply_ids(call.reply)) * 0.01 / 2, 1)


def test_a_client_that_leaves_frees_its_blocks():
    body = {"messages": AGENTS[0][0].messages, "stream": True}
    with (
        TimedEngine(profile(step_s=600)) as engine,
        httpx.Client(base_url=engine.url, trust_env=False) as http,
    ):
        with http.stream("POST", "/v1/chat/completions", json=body):
            shown = read_figures(http.get("/metrics").text)
            assert (shown.busy_calls, shown.kv_tokens) == (1, 100_000)
            assert shown.work[-1] > 0
        wait_until(lambda: not read_figures(http.get("/metrics").text).busy_calls)
        assert engine.engine.kv_usage == 0


def test_a_refused_call_is_counted_as_failed():
    with TimedEngine(profile(kv_tokens=final_tokens(AGENTS[0]) - 100), REPLIES) as engine:
        assert played(engine, AGENTS[:1])["failed_calls"] == 1


def test_the_best_peer_is_the_fastest_that_failed_no_call():
    arms = [("warmline", 90, 0), ("hashing", 200, 0), ("programs", 100, 0), ("smg", 10, 1)]
    results = [{"arm": a, "all_done_s": s, "mean_turn_s": s, "failed_calls": n} for a, s, n in arms]
    results[0] |= {"excess_prefill": 1.2, "waited_calls": 0}
    assert verdicts("pressure", results)[:2] == [
        "met: excess prefill: 1.2 (at most 1.5)",
        "MISSED: time until all are done, over the best peer's: 0.9 (at most 0.8)",
    ]

"""Four gateways in rotation prefill at most 3% more than one does."""

from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from aiohttp import web

from gateway.schedule.gaps import Gaps
from tests.fakes.background import wait_until
from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.replay_gateways import Workload, play, timed_engines
from tests.support.talk import RULES, TOOLS, Talk, calling


def agents(count, rounds, task_chars, result_chars):
    def messages(number):
        steps = (tool_round(prose(result_chars, f"{number}.{n}"), tag=f"{number}.{n}") for n in range(rounds))
        task = user(prose(task_chars, number))
        return [system(RULES), task, *(message for step in steps for message in step), assistant("Done.")]

    return [{"tools": TOOLS, "messages": messages(number)} for number in range(count)]


async def calls_a_tool(_):
    return web.json_response({"choices": [{"message": calling(), "finish_reason": "tool_calls"}]})


@contextmanager
def an_agent_on_each(engines, lasting, rotation):
    """A replica with none takes one call too many, and which one that is would be a matter of chance."""
    for engine in engines:
        engine.script.extend([calls_a_tool, lasting.answer])
    calls = []
    for name in map(str, range(len(engines))):
        calls.append(lasting.submit(Talk(rotation, None, name).after(1, 20).answer_calls, "Nothing."))
        wait_until(lambda: sum(not engine.script for engine in engines) == len(calls))
    yield
    lasting.finish()
    assert all(call.result().is_success for call in calls)
    lasting.begin_again()


@pytest.mark.parametrize(
    ("workload", "kv_tokens", "cause"),
    [
        (Workload(agents(7, 5, 500, 500), fault="clock:2"), 2**20, "system_changed"),
        (Workload(agents(5, 9, 500, 2000), fault="shuffled-tools:2", context_tokens=4096), 2**20, "cut"),
        # One fits a replica, and a second does not. Where several fit, rounds this short are mostly spent on
        # the way to the engine, and a newcomer that overtakes one there evicts its blocks.
        (Workload(agents(7, 3, 10_000, 100), concurrency=6, pause_s=0.02), 4000, None),
    ],
    ids=["clock", "cuts", "pressure"],
)
def test_four_prefill_as_little_as_one(postgres, lasting, monkeypatch, workload, kv_tokens, cause):
    # So that no pause of a busy machine ends a claim.
    monkeypatch.setattr(Gaps, "claim_s", lambda *_: 60.0)

    def arm(gateways):
        with ExitStack() as stack:
            engines = [stack.enter_context(engine) for engine in timed_engines(workload, 2, kv_tokens, 1e-5)]
            urls, meanwhile = [engine.url for engine in engines], partial(an_agent_on_each, engines, lasting)
            return play(workload, gateways, urls, postgres.new_database(), meanwhile=meanwhile)

    one, four = arm(1), arm(4)
    for result in (one, four):
        assert (result["failed"], result["conversations_seen"]) == (0, len(workload.conversations))
        assert result["causes"][cause] if cause else result["waited"]
    assert four["prefilled_tokens"] <= 1.03 * one["prefilled_tokens"], (one, four)

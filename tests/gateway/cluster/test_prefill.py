"""Four gateways in rotation prefill at most 3% more than one does."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import pytest
from aiohttp import web

from bench.simulate.profile import Profile
from bench.workloads.faults import with_fault
from gateway.schedule.gaps import Gaps
from tests.bench.benching import recorded, trial
from tests.fakes.background import wait_until
from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.rotation import Rotation
from tests.support.talk import RULES, TOOLS, Talk, calling
from tests.support.timed_engine import TimedEngine, recorded_ids


class Case(NamedTuple):
    conversations: list
    fault: str = "none"
    concurrency: int = 8
    pause_s: float = 0.0
    context_tokens: int | None = None
    kv_tokens: int = 2**20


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


def workload_of(case):
    """A call's seed tells a timed engine which recorded reply to give."""
    tidy = recorded(case.conversations)

    def calls(number):
        for index, call in enumerate(tidy.calls(number)):
            seed = 1000 * number + index
            pauses = random.Random(seed).uniform(0.5, 1.5) + (0 if index else (number - 1) % case.concurrency)
            fields = {"seed": seed, "max_tokens": None, "tool_choice": "auto", "ignore_eos": False}
            yield call._replace(fields=fields, pause_s=pauses * case.pause_s)

    return with_fault(replace(tidy, calls=calls), case.fault)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case(agents(7, 5, 500, 500), "clock:2"), "system_changed"),
        (Case(agents(5, 9, 500, 2000), "shuffled-tools:2", context_tokens=4096), "cut"),
        # One fits a replica, and a second does not. Where several fit, rounds this short are mostly spent on
        # the way to the engine, and a newcomer that overtakes one there evicts its blocks.
        (Case(agents(7, 3, 10_000, 100), concurrency=6, pause_s=0.02, kv_tokens=4000), None),
    ],
    ids=["clock", "cuts", "pressure"],
)
def test_four_prefill_as_little_as_one(postgres, lasting, monkeypatch, tmp_path, case, cause):
    # So that no pause of a busy machine ends a claim.
    monkeypatch.setattr(Gaps, "claim_s", lambda *_: 60.0)
    workload, count = workload_of(case), len(case.conversations)
    replies = {call.fields["seed"]: call.reply for n in range(count) for call in workload.calls(n)}
    profile = Profile(step_s=1e-3, token_s=1e-5, kv_tokens=case.kv_tokens, block_tokens=32)
    settings = {"context_tokens": case.context_tokens, "health_interval_s": 2}

    def prefilled_tokens(gateways):
        with ExitStack() as stack:
            engines = [
                stack.enter_context(TimedEngine(profile, replies, lambda reply: recorded_ids(reply)[:4]))
                for _ in "ab"
            ]
            for engine in engines:
                engine.received = []
            urls, folder = [engine.url for engine in engines], tmp_path / str(gateways)
            rotation = stack.enter_context(
                Rotation(gateways, urls, folder, postgres.new_database(), **settings)
            )
            with an_agent_on_each(engines, lasting, rotation), trial(rotation.gateways, engines) as replay:
                # The first goes alone, or chance would decide how many start before its fault is learned.
                runs = [replay.play(workload, part, case.concurrency) for part in (range(1), range(1, count))]
                wait_until(rotation.has_no_background_work, timeout_s=150)
            assert not any(run.failures or run.split_conversations for run in runs)
            if cause:
                assert rotation.rows(1, cause=cause)
            else:
                assert any(gateway.app._admission.waited_calls for gateway in rotation.gateways)
            # With the cuts that a gateway prefilled ahead of a call.
            calls = [call for engine in engines for call in engine.received if call.body.get("cache_salt")]
            assert len(calls) >= sum(run.calls for run in runs)
            return sum(call.prompt_tokens - call.cached_tokens for call in calls)

    one = prefilled_tokens(1)
    assert prefilled_tokens(4) <= 1.03 * one

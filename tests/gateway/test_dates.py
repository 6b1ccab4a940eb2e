"""Midnight, for a model whose chat template writes the date."""

import asyncio
from itertools import count

import pytest

from gateway.prompt.template import TemplateCapabilities
from gateway.schedule.capacity import Capacity
from tests.fakes.engine import FakeEngine, day
from tests.gateway.upstream.replicas.test_signs import watched
from tests.support.talk import RULES, TOOLS, Talk


def causes(gateway, talk, calls=2):
    return [gateway.row_of(talk.ask()).cause for _ in range(calls)]


@pytest.mark.parametrize(
    ("template", "rules", "tools", "cause"),
    [
        ("dated", RULES, TOOLS, "date_changed"),
        ("dated_tools", RULES, TOOLS, "date_changed"),
        ("dated_tools", RULES, None, "evicted"),
        ("dated_default", None, None, "date_changed"),
        ("dated_default", RULES, None, "evicted"),
    ],
    ids=["all", "tools", "no tools", "default system prompt", "own system prompt"],
)
def test_the_date_is_the_cause_only_for_a_prompt_that_has_it(start, template, rules, tools, cause):
    gateway, engine = start(template=template, settings={"health_interval_s": 600})
    talk = Talk(gateway, rules, tools=tools).after(2)
    engine.today = day(1)
    engine.evict()
    assert causes(gateway, talk) == [cause, None]
    engine.evict()
    assert causes(gateway, talk) == ["evicted", None]


def test_a_time_of_day_is_not_passed_off_as_the_daily_miss(start):
    gateway, engine = start(template="dated")
    engine.today = f"{day(0)} 17:12"
    gateway.restart(engine)
    talk = Talk(gateway).after(2)
    engine.today = f"{day(0)} 17:13"
    assert causes(gateway, talk) == ["template_rewrote", None]


def test_a_call_that_is_answered_across_midnight_had_the_old_date(start):
    gateway, engine = start(template="dated", token_s=0.01)
    talk = Talk(gateway).after(1)
    engine.reply = "word " * 5000
    with gateway.http.stream(
        "POST",
        "/v1/chat/completions",
        json={"model": engine.model, "messages": [*talk.messages, talk.messages[1]], "stream": True},
    ) as response:
        next(lines := response.iter_lines())
        gateway.set_date(day(1), engine)
        engine.token_s = 0
        list(lines)
    talk.messages += [talk.messages[1], {"role": "assistant", "content": engine.reply}]
    engine.reply = None
    assert causes(gateway, talk) == ["date_changed", None]


def test_the_date_comes_before_a_move(start):
    gateway, *engines = start(2, template="dated")
    talk = Talk(gateway).after(2)
    gateway.set_date(day(1), *engines)
    next(engine for engine in engines if engine.received).stop()
    assert causes(gateway, talk) == ["date_changed", None]


def test_the_scheduler_does_not_take_midnight_for_a_small_cache(start, monkeypatch):
    found, saw_cached = [], Capacity.saw_cached
    monkeypatch.setattr(Capacity, "saw_cached", lambda *seen: found.append(seen[2]) or saw_cached(*seen))
    gateway, engine = start(template="dated")
    talk = Talk(gateway).after(2)
    gateway.set_date(day(1), engine)
    found.clear()
    assert causes(gateway, talk) == ["date_changed", None]
    assert len(found) == 1 and found[0] > 0


@pytest.mark.parametrize("prompts_before", [18, 24, 30, 36])
def test_a_template_that_is_probed_across_midnight_keeps_its_traits(running, prompts_before):
    engine, numbers = running(FakeEngine(template="dated")), count()
    render = engine.prompt_ids

    def prompt_ids(body):
        engine.today = day(next(numbers) >= prompts_before)
        return render(body)

    engine.prompt_ids = prompt_ids

    async def probed():
        async with watched(engine) as (fleet, _):
            return fleet.models[engine.model].template

    assert asyncio.run(probed()) == TemplateCapabilities()

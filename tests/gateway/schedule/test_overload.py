"""More agents than the cache holds, for longer than a proxy waits."""

import math

import pytest

from gateway.schedule.request import Copy, Sequel
from tests.gateway.schedule.test_scheduler import Fleet


@pytest.fixture
def fleet():
    """Its cache is full of agents that are running."""
    fleet = Fleet()
    for number in range(5):
        fleet.agent(f"agent {number}", 20_000)
    return fleet


def test_a_retry_keeps_its_place_and_the_time_that_it_has_waited(fleet):
    first = fleet.call("first", 30_000, copy=Copy(b"first", "stream"))
    fleet.after(60)
    later = fleet.call("later", 30_000, copy=Copy(b"later", "stream"))
    fleet.scheduler.withdraw(first)
    fleet.after(1)
    retry = fleet.call("first again", 30_000, copy=Copy(b"first", "stream"))
    assert retry.rank < later.rank
    assert (fleet.after(58), fleet.after(1)) == ([], [retry])


@pytest.mark.parametrize("ending", ["answered", "long ago"])
def test_the_same_prompt_later_on_starts_at_the_back(fleet, ending):
    first = fleet.call("first", 30_000, copy=Copy(b"same", "stream"))
    if ending == "answered":
        fleet.after(120)
        fleet.answer(first, Sequel.TURN)
    else:
        fleet.scheduler.withdraw(first)
        fleet.after(300)
    again = fleet.call("again", 90_000, copy=Copy(b"same", "stream"))
    assert again.deadline_s == fleet.now_s + 120


def test_a_call_that_is_not_streamed_waits_for_less_than_a_proxy_does(fleet):
    streamed, whole = fleet.call("streamed", 30_000), fleet.call("whole", 30_000, copy=Copy(b"", "whole"))
    assert (fleet.after(44), fleet.after(1), fleet.after(75)) == ([], [whole], [streamed])


@pytest.mark.parametrize(
    ("tokens", "fields", "goes_ahead"),
    [
        (300, {}, True),
        (300, {"batch": True}, False),
        (2000, {}, False),
        (2300, {"head": "new", "head_tokens": 2000}, False),
    ],
)
def test_a_small_call_goes_ahead(fleet, tokens, fields, goes_ahead):
    assert not fleet.call("waits", 30_000).lease
    assert bool(fleet.call("chat", tokens, **fields).lease) == goes_ahead


def test_small_calls_take_a_tenth_of_the_cache_at_most_and_leave_no_claim(fleet):
    tickets = [fleet.call(f"chat {number}", 1000) for number in range(30)]
    assert [bool(ticket.lease) for ticket in tickets] == [True] * 10 + [False] * 20
    for ticket in tickets[10:]:
        fleet.scheduler.withdraw(ticket)
    for ticket in tickets[:10]:
        fleet.answer(ticket)
    assert fleet.load().claimed_tokens == 100_000
    assert fleet.call("next", 1000).lease


def test_finished_calls_with_many_answers_keep_nobody_waiting():
    fleet = Fleet()
    fleet.answer(fleet.agent("agent", 10_000))
    for number in range(40):
        sampled = fleet.call(f"samples {number}", 100, sequences=128, tenant="flood")
        fleet.answer(sampled, Sequel.ROUND, 100, 0, 128 * 100)
    assert fleet.call("other", 50_000, tenant="other").lease


@pytest.mark.parametrize("form", ["stream", "whole"])
def test_behind_a_proxy_that_cuts_at_a_minute_every_agent_and_chat_is_answered(form):
    fleet, answers, chat_waits_s = Fleet(), dict.fromkeys(range(10), 0), []

    def call(agent):
        key = b"%d %d" % (agent, answers[agent])
        return fleet.call(str(agent), 20_000, copy=Copy(key, form))

    tickets = {agent: call(agent) for agent in answers}
    for second in range(600):
        for agent, ticket in tickets.items():
            if ticket.lease:
                answers[agent] += 1
                fleet.answer(ticket)
            elif fleet.now_s - ticket.submitted_s >= 60:
                fleet.scheduler.withdraw(ticket)
            else:
                continue
            tickets[agent] = call(agent)
        chat = fleet.call(f"chat {second}", 300, copy=Copy(b"", "whole"))
        chat_waits_s.append(0 if chat.lease else math.inf)
        fleet.answer(chat, Sequel.TURN) if chat.lease else fleet.scheduler.withdraw(chat)
        fleet.after(1)
    assert min(answers.values()) >= 4 and max(chat_waits_s) == 0

"""What `observe` says would be saved and removed, against what its policy then does to the same calls."""

import random
from itertools import count

import pytest

from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, system
from tests.support.talk import RULES, TOOLS, Talk, calling, shuffled_tools

CAPS = {"result_cap": 0.25}


def clock(talk, number):
    talk.messages[0] = system(f"It is 08:{10 + number}:07.\n{RULES}")
    talk.ask()


def shuffle(talk, number):
    talk.fields["tools"] = shuffled_tools(TOOLS, random.Random(number))
    talk.ask()


def giant_results(talk, number):
    talk.answer_calls(prose(30_000 if number % 8 == 2 else 300, number)) if talk.responses else talk.ask()


def sliding_window(talk, _):
    del talk.messages[1:-6]
    talk.ask(1000)


def passages(talk, number):
    talk.messages[0] = system(f"Use this:\n{prose(300, number)}\n{RULES}")
    talk.ask()


def well_behaved(talk, _):
    talk.ask()


def clock_and_giant_results(talk, number):
    talk.messages[0] = system(f"It is 08:{10 + number}:07.\n{RULES}")
    giant_results(talk, number)


def play(running, folder, policy, step):
    """Gives the ledger's total and rows, and the calls that the engine got."""
    calls_tools = step in (giant_results, clock_and_giant_results)
    engine, numbers = running(FakeEngine(reply=calling(path="a") if calls_tools else "Noted.")), count()
    policies = {"tried": policy | {"warm_cuts": False}}
    gateway = RunningGateway(
        [engine.url], folder / engine.url[-5:], policy="tried", policies=policies, context_tokens=8192
    )
    running(gateway).wait_for_replicas()
    for name in "abc":
        talk = Talk(gateway, name=name, tools=TOOLS)
        for _ in range(8):
            step(talk, next(numbers))
            assert "observe" not in policy or engine.received[-1].body["messages"] == talk.messages[:-1]
    rows = gateway.rows(24)
    return gateway.http.get("/admin/usage").json()["total"], rows, engine.received


def prefilled(calls):
    return sum(call.prompt_tokens - call.cached_tokens for call in calls)


@pytest.mark.parametrize(
    ("step", "edit"), [(clock, "clocks_moved=1"), (shuffle, "tools_reordered=1"), (well_behaved, "none")]
)
def test_the_estimate_is_close_to_the_real_saving(running, tmp_path, step, edit):
    total, rows, observed = play(running, tmp_path, {"observe": True}, step)
    *_, repaired = play(running, tmp_path, {}, step)
    assert edit in rows[-1].observed and {row.edits for row in rows} == {"none"}
    assert (prefilled(observed) > 1.5 * prefilled(repaired)) == (step is not well_behaved)
    assert total["would_save_tokens"] == pytest.approx(prefilled(observed) - prefilled(repaired), rel=0.1)
    assert total["would_remove_tokens"] == 0


@pytest.mark.parametrize("step", [sliding_window, passages])
def test_what_eager_would_save_is_told_apart(running, tmp_path, step):
    total, rows, observed = play(running, tmp_path, {"observe": True}, step)
    *_, repaired = play(running, tmp_path, {"base": "eager"}, step)
    assert rows[-1].place == ("messages[0]" if step is passages else "messages[1]")
    assert prefilled(observed) > 1.3 * prefilled(repaired) and total["would_save_tokens"] == 0
    saved_tokens = prefilled(observed) - prefilled(repaired)
    assert total["would_save_eager_tokens"] == pytest.approx(saved_tokens, rel=0.15)


def test_text_that_a_cap_would_remove_is_told_apart_and_is_no_saving(running, tmp_path):
    total, _, observed = play(running, tmp_path, CAPS | {"observe": True}, giant_results)
    in_force, _, capped = play(running, tmp_path, CAPS, giant_results)
    assert prefilled(observed) > 1.5 * prefilled(capped)
    assert total["would_save_tokens"] == total["capped_tokens"] == 0
    assert total["would_remove_tokens"] == in_force["capped_tokens"] + in_force["cut_tokens"]
    assert total["would_remove_tokens"] == pytest.approx(
        total["input_tokens"] - in_force["input_tokens"], rel=0.05
    )


def test_a_repair_is_credited_only_with_the_text_that_would_stay(running, tmp_path):
    total, *_ = play(running, tmp_path, CAPS | {"observe": True}, clock_and_giant_results)
    *_, repaired = play(running, tmp_path, CAPS, clock_and_giant_results)
    *_, only_capped = play(running, tmp_path, CAPS | {"stabilise": False}, clock_and_giant_results)
    assert total["would_remove_tokens"] > total["would_save_tokens"]
    assert total["would_save_tokens"] == pytest.approx(prefilled(only_capped) - prefilled(repaired), rel=0.1)


def test_a_cut_would_cost_the_prefill_of_what_it_keeps(running, tmp_path):
    window = {"max_messages": 8}
    total, _, observed = play(running, tmp_path, window | {"observe": True}, well_behaved)
    *_, cut = play(running, tmp_path, window, well_behaved)
    assert total["would_remove_tokens"] > 0
    # The estimate has only the head cached after a cut, and the engine has the task too.
    assert 1 <= -total["would_save_tokens"] / (prefilled(cut) - prefilled(observed)) < 1.6

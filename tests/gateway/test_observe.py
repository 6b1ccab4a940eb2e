"""What `observe` says would be saved, against what `default` then saves on the same calls."""

import random
from itertools import count

import pytest

from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, system
from tests.support.talk import RULES, TOOLS, Talk, calling, shuffled_tools


def clock(talk, number):
    talk.messages[0] = system(f"It is 08:{10 + number}:07.\n{RULES}")
    talk.ask()


def shuffle(talk, number):
    talk.fields["tools"] = shuffled_tools(TOOLS, random.Random(number))
    talk.ask()


def giant_results(talk, number):
    talk.answer_calls(prose(30_000 if number % 8 == 2 else 300, number)) if talk.responses else talk.ask()


def well_behaved(talk, _):
    talk.ask()


def play(running, folder, policy, step):
    engine, numbers = (
        running(FakeEngine(reply=calling(path="a") if step is giant_results else "Noted.")),
        count(),
    )
    gateway = RunningGateway([engine.url], folder / policy, policy=policy, context_tokens=8192)
    running(gateway).wait_for_replicas()
    for name in "abc":
        talk = Talk(gateway, name=name, tools=TOOLS)
        for _ in range(8):
            step(talk, next(numbers))
            assert policy != "observe" or engine.received[-1].body["messages"] == talk.messages[:-1]
    return gateway, sum(call.prompt_tokens - call.cached_tokens for call in engine.received)


@pytest.mark.parametrize(
    ("step", "edit"),
    [
        (clock, "clocks_moved=1"),
        (shuffle, "tools_reordered=1"),
        (giant_results, "capped=1"),
        (well_behaved, "none"),
    ],
)
def test_the_estimate_is_close_to_the_real_saving(running, tmp_path, step, edit):
    observer, observed_tokens = play(running, tmp_path, "observe", step)
    _, repaired_tokens = play(running, tmp_path, "default", step)
    rows = observer.rows(24)
    assert edit in rows[-1].observed and {row.edits for row in rows} == {"none"}
    assert (observed_tokens > 1.5 * repaired_tokens) == (step is not well_behaved)
    estimate = observer.http.get("/admin/usage").json()["total"]["would_save_tokens"]
    assert estimate == pytest.approx(observed_tokens - repaired_tokens, rel=0.1)

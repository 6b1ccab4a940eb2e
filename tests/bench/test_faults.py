"""The faults that the bench gives a client, and the floor that they are measured against."""

import random

import pytest

from bench.errors import BenchError
from bench.floor import EndlessCache, floor_tokens
from bench.replay.arrival import lacks_text
from bench.workloads.faults import FAULTS, chosen_faults, with_fault
from bench.workloads.model import Call, Injected, Workload
from tests.fakes import template
from tests.fakes.blocks import BlockCache
from tests.support.messages import assistant, prose, requests_in, system, tool_round, user

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "abcd"]
TURNS = [[user(f"q{n}"), *tool_round(prose(400, n), tag=f"t{n}"), assistant(f"a{n}")] for n in range(12)]
MESSAGES = [system("One.\nTwo."), *(message for turn in TURNS for message in turn)]
RECORDED = Workload("Recorded", "", lambda _: (Call(each, TOOLS, 1) for each in requests_in(MESSAGES)))


def faulty(fault, workload=RECORDED):
    return list(with_fault(workload, fault).calls(3))


@pytest.mark.parametrize("name", FAULTS)
def test_each_format_is_repeatable_distinct_and_untidy_unless_its_change_is_meant(name):
    faults = chosen_faults([f"{name}:all"])
    assert len({repr(faulty(fault)) for fault in faults}) == len(FAULTS[name])
    for fault in faults:
        calls = faulty(fault)
        assert calls == faulty(fault)
        is_tidy = all(call._replace(injected=None) == call.tidy for call in calls)
        assert is_tidy == (name in ("rule", "limit", "edit"))


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ([], ["none"]),
        (["clock:all", "none", "clock:1", "edit:6"], ["clock", "clock:2", "none", "edit:6"]),
        (["clocks"], "'clocks' is not one of none, clock"),
        (["clock:3"], "clock has no format '3'; give 1 to 2, or all"),
        (["clock:"], "clock has no format ''"),
    ],
)
def test_faults_are_chosen_by_name_and_format(given, chosen):
    if isinstance(chosen, list):
        assert chosen_faults(given) == chosen
    else:
        with pytest.raises(BenchError, match=chosen):
            chosen_faults(given)


def test_a_fault_keeps_the_other_parts_of_a_message():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    workload = Workload("", "", lambda _: iter([Call([{"role": "user", "content": [image]}], (), 1)]))
    [call] = faulty("question-time", workload)
    assert call.messages[0]["content"] == [{"type": "text", "text": f"[{call.injected.values[0]}]"}, image]


def test_the_endless_cache_computes_what_the_fake_engine_does():
    rng, ours, theirs, prompts = random.Random(0), EndlessCache(4), BlockCache(4), [[]]
    for _ in range(300):
        before, salt = rng.choice(prompts), rng.choice([None, "salt"])
        prompts.append(ids := [*before[: rng.randint(0, 40)], *rng.choices([1, 2], k=rng.randint(1, 9))])
        assert ours.prefill(ids, salt) == len(ids) - theirs.prefill(ids, salt)


@pytest.mark.parametrize("fault", ["none", "clock", "id-each-call", "shuffled-tools", "sliding-window"])
def test_the_floor_is_a_tidy_clients_whatever_the_fault(fault):
    def tokenize(call):
        return template.render(call.messages, call.tools)

    *_, last = RECORDED.calls(0)
    assert floor_tokens(faulty(fault), tokenize, block_tokens=1) == len(tokenize(last))


@pytest.mark.parametrize(
    ("arrived", "is_lacking"),
    [
        (["Rules.\nStep (see the note).", "Note: Step 12."], False),
        (["Rules.\nStep (see the note).", "Note: Step 11."], True),
        (["Rules.\nStep (see the note).", "Note: Step 120."], True),
        (["Rules.\nStep (see the note)."], True),
        (["Step 12."], True),
    ],
)
def test_a_moved_value_has_arrived_and_a_stale_or_lost_one_has_not(arrived, is_lacking):
    question = user("Is it 12?")
    call = Call([system("Rules.\nStep 12."), question], (), 1, injected=Injected((), (), ["12"]))
    assert lacks_text([*map(system, arrived), question], call) == is_lacking


@pytest.mark.parametrize("fault", chosen_faults(["sliding-window:all", "pruning:all"]))
def test_the_whole_history_stands_for_a_shortened_one(fault):
    call = faulty(fault)[-1]
    assert not lacks_text(call.tidy.messages, call)
    assert lacks_text(call.messages[:-1], call)

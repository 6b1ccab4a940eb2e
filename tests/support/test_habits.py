import pytest

from tests.support.habits import HABITS, Call, calls_of, format_numbers, lacks_text
from tests.support.messages import assistant, prose, system, tool_round, user

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "abcd"]
TURNS = [[user(f"q{n}"), *tool_round(prose(400, n), tag=f"t{n}"), assistant(f"a{n}")] for n in range(12)]
RECORDED = {"tools": TOOLS, "messages": [system("One.\nTwo."), *(m for turn in TURNS for m in turn)]}


@pytest.mark.parametrize("habit", HABITS)
def test_each_format_is_repeatable_and_untidy_unless_its_change_is_meant(habit):
    for number in format_numbers(habit):
        calls = calls_of(RECORDED, 3, habit, number)
        assert calls == calls_of(RECORDED, 3, habit, number)
        assert all(call.tidy == call.sent for call in calls) == (habit in ("tidy", "rule", "limit", "edit"))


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
    call = Call({}, {"messages": [system("Rules.\nStep 12."), question]}, ("12",))
    assert lacks_text([*map(system, arrived), question], call) == is_lacking


@pytest.mark.parametrize("habit", ["window", "pruning"])
def test_the_whole_history_stands_for_a_shortened_one(habit):
    for number in format_numbers(habit):
        call = calls_of(RECORDED, 0, habit, number)[-1]
        assert not lacks_text(call.tidy["messages"], call)
        assert lacks_text(call.sent["messages"][:-1], call)

import pytest

from gateway.prompt.guards import tripped
from gateway.prompt.policy import Policy
from tests.support.messages import assistant, system, tool_round, user
from tests.support.shaping import Shaping

POLICY = Policy(guards="enforce", max_rounds=5, max_repeats=3)


def rounds(*results):
    """A round for each result, all with the same call."""
    return [message for result in results for message in tool_round(*result.split())]


def remarking(messages):
    return [m | {"content": f"Try {n}."} if m["role"] == "assistant" else m for n, m in enumerate(messages)]


@pytest.mark.parametrize(
    ("turn", "guard"),
    [
        (rounds("a", "b", "c", "d"), None),
        (rounds("a", "b", "c", "d", "e"), "rounds"),
        (rounds("a b c d e f g h i j", "k l m n o"), None),
        ([*rounds("a", "b", "c"), user("steer"), *rounds("d", "e")], "rounds"),
        ([*rounds("a", "b", "c"), assistant("Done."), user("again"), *rounds("d", "e")], None),
        (rounds("a", "a"), None),
        (rounds("b", "a", "a", "a"), "repeats"),
        (rounds("a", "a", "a", "b"), None),
        (rounds("a b", "b a", "a b"), "repeats"),
        (remarking(rounds("a", "a", "a")), "repeats"),
        ([message for tag in "xyz" for message in tool_round("a", tag=tag)], None),
        ([message for n in range(3) for message in (*rounds("a"), system(f"note {n}"))], "repeats"),
        ([*rounds("a", "a", "a"), user("keep polling")], None),
        ([*rounds("a", "a", "a"), assistant("Stuck."), user("again")], None),
    ],
)
def test_what_trips_a_guard(turn, guard):
    trip = tripped(Shaping().read([user("go"), *turn]).history, POLICY, may_enforce=True)
    assert (trip and trip.guard) == guard


def test_a_limit_of_zero_is_off():
    history = Shaping().read([user("go"), *rounds(*"a" * 200)]).history
    assert tripped(history, Policy(max_rounds=0, max_repeats=0), may_enforce=True) is None

"""Suspects and their copies, on a clock of the test's own."""

import random

import pytest

from gateway.schedule.quarantine import REFUSED_S, Quarantine
from gateway.schedule.request import Copy

FLEET = list("abcdef")


def crash(quarantine, copy, replica, started_s, crashed_s, output_s=None):
    run = quarantine.start(copy, replica, 0, started_s)
    run.output_s = output_s
    cost = quarantine.crashed(run, crashed_s)
    quarantine.end(run, False, crashed_s)
    return cost


# The first call starts at 0 and crashes at 3. The second starts at 10. Each has its form and first output.
CASES = {
    "before any output, however long it is queued": (("stream", None), ("stream", None), 500, True),
    "at its first tokens": (("stream", None), ("stream", 11), 11.2, True),
    "well into an answer that had not begun": (("stream", None), ("stream", 11), 12, False),
    "as soon as it is resumed": (("stream", 1), ("rest", 11), 11.2, True),
    "well after it is resumed": (("stream", 1), ("rest", 11), 12, False),
    "sent again, at the same point": (("stream", 1), ("stream", 11), 14, True),
    "whole, after as long again": (("whole", None), ("whole", None), 14, True),
    "whole, after far longer": (("whole", None), ("whole", None), 19, False),
    "whole, and then streamed": (("whole", None), ("stream", 11), 14, True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_second_crash_counts_unless_the_call_had_got_further(case):
    (form, output_s), (next_form, next_output_s), crashed_s, is_refused = CASES[case]
    quarantine = Quarantine()
    assert not crash(quarantine, Copy(b"k", form), "a", 0, 3, output_s)
    cost = crash(quarantine, Copy(b"k", next_form), "b", 10, crashed_s, next_output_s)
    assert cost == (["a", "b"] if is_refused else [])
    assert quarantine.refused_for_s(b"k", crashed_s) == pytest.approx(REFUSED_S * is_refused)
    assert not quarantine.refused_for_s(b"k", crashed_s + REFUSED_S)


def test_a_third_crash_always_counts_but_an_answer_clears_the_earlier_ones():
    quarantine, copy = Quarantine(), Copy(b"k", "rest")
    for at_s in (0, 10, 20):
        assert not crash(quarantine, copy, "a", at_s, at_s + 1)
        quarantine.end(quarantine.start(copy, "b", 0, at_s + 2), True, at_s + 3)
    costs = [
        crash(quarantine, copy, url, at_s, at_s + 5, at_s)
        for url, at_s in zip("abc", (30, 40, 50), strict=True)
    ]
    assert costs == [[], [], list("abc")]


def test_copies_share_two_replicas_until_one_is_answered():
    quarantine, copy = Quarantine(), Copy(b"k", "whole")
    first, _ = (quarantine.start(copy, url, 0, 0) for url in "ab")
    assert quarantine.allowed(copy, FLEET, 0, 100) == ["a", "b"]
    assert quarantine.allowed(Copy(b"other", "whole"), FLEET, 0, 0) == FLEET
    quarantine.end(first, True, 1)
    assert quarantine.allowed(copy, FLEET, 1, 1) == FLEET


def test_suspects_go_one_to_a_replica_with_the_likeliest_first_and_wait_only_so_long():
    quarantine = Quarantine()
    old, new = Copy(b"old", "whole"), Copy(b"new", "whole")
    for copy, started_s in ((old, 0), (new, 9)):
        crash(quarantine, copy, "a", started_s, 10)
        assert quarantine.allowed(copy, ["b"], 10, 10) == []
    assert [quarantine.allowed(copy, ["b"], 10, 10.2) for copy in (old, new)] == [[], ["b"]]
    quarantine.start(new, "b", 0, 10.2)
    assert quarantine.allowed(old, ["b", "c"], 10, 10.3) == ["c"]
    assert [quarantine.allowed(old, ["b"], since_s, 13) for since_s in (10, 8)] == [[], ["b"]]


@pytest.mark.parametrize("seed", range(40))
def test_among_random_traffic_a_poison_costs_two_replicas_and_only_it_is_refused(seed):
    chance, quarantine, up = random.Random(seed), Quarantine(), set(FLEET)
    crash_after_s, forms = chance.choice([0, 0.3, 1]), ["whole", "stream"]
    # When each is sent, and for how long it runs.
    waiting = [
        (chance.uniform(0, 20), Copy(b"%d" % n, chance.choice(forms)), chance.uniform(0.2, 2))
        for n in range(150)
    ]
    sent_s = [5 + chance.choice([0, chance.uniform(0, 10)]) for _ in range(12)]
    waiting += [(at_s, Copy(b"poison", chance.choice(forms)), crash_after_s) for at_s in sent_s]
    running, refused = {}, set()
    for now_s in (tick / 20 for tick in range(800)):
        for run, takes_s in list(running.items()):
            is_due = now_s >= run.started_s + takes_s
            if run.copy.key == b"poison":
                up -= {run.replica} if is_due else set()
            elif is_due:
                del running[run]
                quarantine.end(run, True, now_s)
            elif run.copy.form == "stream":
                run.output_s = run.output_s or now_s
        for run in [run for run in running if run.replica not in up]:
            quarantine.crashed(run, now_s)
            quarantine.end(run, False, now_s)
            waiting.append((now_s, run.copy, running.pop(run)))
        for call in [call for call in waiting if call[0] < now_s]:
            since_s, copy, takes_s = call
            if quarantine.refused_for_s(copy.key, now_s):
                refused.add(copy.key)
            elif allowed := quarantine.allowed(copy, sorted(up), since_s, now_s):
                running[quarantine.start(copy, chance.choice(allowed), 0, now_s)] = takes_s
            else:
                continue
            waiting.remove(call)
    assert (len(FLEET) - len(up), refused, waiting, running) == (2, {b"poison"}, [], {})

from dataclasses import replace

import pytest

from bench.collect import Cost
from bench.errors import BenchError
from bench.summary import Result, Setting, compare
from bench.tables import render
from bench.workloads import Workload

CHAT = Workload("Long chat", "2 turns", "turn", 2, [])
OFF = [Cost(400_000, 400_000, 40, 50, 9000), Cost(600_000, 600_000, 160, 170, 21_000)]
ON = [Cost(400_000, 400_000, 40, 50, 9000), Cost(600_000, 200_000, 0.012, 2, 1000)]
SETTING = Setting("vLLM (version 1.2)", "org/model", "2 x Fake GPU", "GPU", 64)


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_tables_hold_each_turn_the_total_and_the_mean_within_80_columns():
    text = render(Result(SETTING, [compare(CHAT, OFF, ON)]))
    assert "2 600,000 600,000 200,000 160.000 0.012 159.988 170.000 2.000" in rows(text)
    assert "Total 1,000,000 1,000,000 600,000 200.000 40.012 159.988 220.000 52.000" in rows(text)
    assert "Long chat 500,000 500,000 300,000 100.000 20.006 79.994 110.000 26.000" in rows(text)
    prose = " ".join(text.split())
    assert "saves 79.99 s of prefill a turn (80%); GPU seconds go from 110.00 to 26.00" in prose
    assert "joules from 15,000 to 5,000" in prose
    assert "Measured on vLLM (version 1.2), org/model, 2 x Fake GPU." in prose
    assert max(map(len, text.splitlines())) <= 80


def test_what_the_hardware_does_not_say_is_not_shown_as_zero():
    on = [ON[0], replace(ON[1], busy_s=None, joules=None)]
    text = render(Result(SETTING, [compare(CHAT, OFF, on)]))
    assert "Long chat 500,000 500,000 300,000 100.000 20.006 79.994 110.000 n/a" in rows(text)
    assert "joules" not in text


@pytest.mark.parametrize(
    ("off", "message"),
    [
        ([OFF[0], replace(OFF[1], sent_tokens=5)], r"different prompts \(long chat, turn 2\)"),
        (ON, "cache off"),
    ],
)
def test_arms_that_cannot_be_compared_are_refused(off, message):
    with pytest.raises(BenchError, match=message):
        compare(CHAT, off, ON)

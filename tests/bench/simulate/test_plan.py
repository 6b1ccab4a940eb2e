import json

import pytest
from typer.testing import CliRunner

from warmline.commands.bench import bench

AGENTS = (
    "--fixed-tokens 8000 --result-tokens 4000 --rounds 6 --window 10 --policy warmline --policy round-robin"
)


def plan(words):
    result = CliRunner().invoke(bench, ["plan", *AGENTS.split(), *words.split(), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["needs"]


def test_a_plan_gives_the_fewest_replicas_that_meet_the_turn_time():
    warmline, round_robin = plan("--conversations 30 --turn-limit 20 --profile 4xh100-70b --gpu-hour-price 2")
    assert 1 < warmline["replicas"] < round_robin["replicas"]
    assert (warmline["gpus"], warmline["cost_per_hour"]) == (
        4 * warmline["replicas"],
        8 * warmline["replicas"],
    )
    assert warmline["figures"]["p95_turn_s"] <= 20
    # Just under the time that it reached, that fleet is too small.
    limit_s = warmline["figures"]["p95_turn_s"] * 0.999
    assert (
        plan(f"--conversations 30 --turn-limit {limit_s} --profile 4xh100-70b")[0]["replicas"]
        > warmline["replicas"]
    )


def test_a_turn_time_that_one_conversation_cannot_meet_has_no_plan():
    assert [need["replicas"] for need in plan("--conversations 3 --turn-limit 0.1")] == [None, None]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--context-tokens 4096", "no call that fits"),
        ("--kv-tokens 16000", "later rounds outgrow"),
        ("a.json", "own sizes"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(words, message):
    asked = ["plan", *AGENTS.split(), "--conversations", "3", "--turn-limit", "9", *words.split()]
    result = CliRunner().invoke(bench, asked)
    assert (result.exit_code, message in result.output) == (1, True)

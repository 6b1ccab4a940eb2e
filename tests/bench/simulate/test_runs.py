import json
import random

import pytest
from msgspec.structs import replace
from simpy import Environment
from typer.testing import CliRunner

from bench.simulate.engine import Engine
from bench.simulate.fit import fit, fitting_trials, predict, pressure_trial
from bench.simulate.profile import PROFILES
from bench.simulate.replica import Replica
from bench.simulate.script import Call
from bench.simulate.study import Study
from warmline.commands.bench import bench

PROFILE = replace(PROFILES["h100-8b"], block_tokens=256)


def agents(count):
    rng, scripts = random.Random(1), []
    for agent in range(count):
        script, tokens = [], 2000
        for index in range(rounds := rng.randint(15, 40)):
            before, tokens = tokens, tokens + rng.randint(100, 1800)
            blocks = [agent << 20 | block for block in range(tokens // 256)]
            call = Call(blocks, tokens, 20, rng.uniform(0.2, 0.8), calls_tool=index < rounds - 1)
            script.append(call._replace(parent=index - 1, warm_tokens=before) if index else call)
        scripts.append(script)
    return scripts


def test_agents_that_outgrow_the_cache_thrash_under_hashing_and_not_under_warmline():
    study = Study(agents(20), PROFILE, replicas=2, window_s=0, seed=0, pressure=2.5)
    hashing, warmline = (study.run(policy, 20) for policy in ("session-hashing", "warmline"))
    assert warmline.excess_prefill <= 1.5 < 5 < hashing.excess_prefill
    assert warmline.done_s < 0.8 * hashing.done_s
    assert warmline.refusals == 0


def test_below_pressure_nothing_is_held_or_prefilled_twice():
    study = Study(agents(20), PROFILE, replicas=2, window_s=5, seed=0, pressure=0.7)
    warmline = study.run("warmline", 20)
    assert (warmline.held_calls, warmline.excess_prefill) == (0, 1)
    assert study.run("round-robin", 20).excess_prefill > 1.5


def test_a_ram_tier_that_has_room_makes_nobody_wait_longer_than_the_engine_would():
    study = Study(
        agents(20), replace(PROFILE, cpu_tokens=10**6), replicas=1, window_s=0, seed=0, pressure=2.5
    )
    direct, warmline = (study.run(policy, 20) for policy in ("round-robin", "warmline"))
    assert warmline.excess_prefill == direct.excess_prefill == 1
    assert warmline.done_s <= 1.02 * direct.done_s and warmline.longest_wait_s <= 1.2 * direct.longest_wait_s


@pytest.mark.parametrize(("disk_tokens", "least", "most"), [(0, 1.2, 3), (10**7, 1, 1.02)])
def test_a_rollout_costs_a_prefill_only_without_a_shared_disk(disk_tokens, least, most):
    profile = replace(PROFILE, cpu_tokens=10**6, disk_tokens=disk_tokens)
    slow = [[call._replace(pause_s=8) for call in script] for script in agents(8)]
    study = Study(slow, profile, replicas=2, window_s=0, seed=0, rollout_s=30)
    assert least <= study.run("warmline", 8).excess_prefill <= most


def test_a_shared_disk_serves_calls_that_queue_in_the_engine_too():
    profile = replace(PROFILE, cpu_tokens=60_000, disk_tokens=10**7)
    study = Study(agents(20), profile, replicas=2, window_s=0, seed=0, pressure=4)
    assert study.run("round-robin", 20).excess_prefill == 1
    too_small = Study(agents(20), replace(profile, cpu_tokens=1), replicas=2, window_s=0, seed=0, pressure=4)
    assert too_small.run("round-robin", 20).excess_prefill > 2


def test_a_replica_that_skips_steps_keeps_the_engines_own_time():
    rng = random.Random(0)
    calls = [(rng.uniform(0, 0.5), rng.randint(1, 9000), rng.randint(1, 200)) for _ in range(30)]
    engine, now_s, at_s = Engine(PROFILE), 0.0, 0.0
    for number, (gap_s, *sizes) in enumerate([*calls, (1e9,)]):
        at_s += gap_s
        while engine.busy and now_s < at_s:
            now_s += engine.step().duration_s
        if sizes:
            now_s = max(now_s, at_s)
            engine.add(number, [], *sizes)

    clock = Environment()
    replica = Replica(clock, PROFILE)

    def send():
        for gap_s, *sizes in calls:
            yield clock.timeout(gap_s)
            replica.send([], *sizes)

    clock.process(send())
    clock.run()
    assert clock.now == pytest.approx(now_s)


def test_a_fit_recovers_the_profile_that_made_its_times():
    rng = random.Random(0)
    trials, held_out = fitting_trials(60_000, rng), pressure_trial(PROFILE.kv_tokens, 60_000, rng)
    unknown = replace(PROFILE, step_s=1, token_s=1, attention_s=1, context_s=1)
    fitted = fit(unknown, trials, [predict(PROFILE, trial).seconds for trial in trials])
    assert predict(fitted, held_out) == pytest.approx(predict(PROFILE, held_out), rel=0.01)


@pytest.fixture
def simulate(tmp_path):
    lines = [
        {"timestamp": turn * 2000, "input_length": 512 * turn, "output_length": 30, "hash_ids": ids}
        for turn in (4, 6, 8)
        for ids in ([chat * 100 + block for block in range(turn)] for chat in range(5))
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return lambda words: CliRunner().invoke(
        bench, ["simulate", str(tmp_path / "trace.jsonl"), *words.split()]
    )


def test_the_table_says_that_it_is_simulated_and_what_was_left_out(simulate):
    lines = simulate("--context-tokens 4096").stdout.splitlines()
    assert lines[0].startswith("5 of the file's 15 calls are left out")
    assert lines[3].startswith("Simulated: 5 conversations, 10 calls")
    assert [line.split()[1:4] for line in lines if line.startswith("warmline")] == [
        ["40.0%", "100.0%", "1.00"]
    ]
    assert max(map(len, lines)) <= 80


def test_a_file_without_a_call_is_not_blamed_for_its_length(tmp_path):
    (path := tmp_path / "unanswered.jsonl").write_text('{"messages": [{"role": "user", "content": "hi"}]}')
    assert "holds no call" in CliRunner().invoke(bench, ["simulate", str(path)]).stderr


def test_pressure_counts_a_shared_head_once_for_each_replica():
    script = [Call([0, 1, 2, 3], 1500, 36, 0, calls_tool=False, head="rules", head_tokens=1024)]
    figures = Study([script], PROFILE, replicas=2, window_s=0, seed=0, pressure=2).run("warmline", 40)
    assert figures.kv_tokens == (2 * 1024 + 40 * 512) / 2 / 2


def test_a_seed_repeats_its_run(simulate):
    first, again, other = (json.loads(simulate(f"--json --window 1 --seed {n}").stdout) for n in (1, 1, 2))
    assert first["simulated"] and first == again and first["runs"] != other["runs"]


@pytest.mark.parametrize(
    "words", ["simulate --policy warmline", "plan --policy warmline --conversations 1 --turn-limit 600"]
)
def test_text_that_was_removed_to_fit_the_context_is_told_first(tmp_path, words):
    # About 1,000 tokens a turn, so the twelve requests hold 78,000 in all, and their prompts under 43,000.
    turn = [{"role": "user", "content": "Why? " * 600}, {"role": "assistant", "content": "So."}]
    (path := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turn * 12}))

    def printed(more):
        return CliRunner().invoke(bench, [*words.split(), str(path), *more.split()]).stdout

    share = json.loads(printed("--context-tokens 4096 --json"))["removed_share"]
    assert 0.45 < share < 0.75
    assert printed("--context-tokens 4096").startswith(f"TEXT REMOVED: {share:.1%} of the requests' tokens")
    assert printed("--context-tokens 65536").startswith("Simulated: 1 conversations")


def test_capacity_is_the_most_conversations_within_the_turn_time(simulate):
    words = "--json --policy warmline --replicas 1 --window 0"
    (capacity,) = json.loads(simulate(f"{words} --capacity 1").stdout)["capacities"]
    most = capacity["at_most"]["conversations"]
    (more,) = json.loads(simulate(f"{words} --conversations {most + 1}").stdout)["runs"]
    assert capacity["at_most"]["p95_turn_s"] <= 1 < more["p95_turn_s"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--policy best", "not one of round-robin"),
        ("--kv-tokens 1024", "no call that fits"),
        ("--pressure 50", "one call needs"),
        ("--pressure 2 --kv-tokens 9000", "excludes"),
        ("--window inf", "finite"),
    ],
)
def test_impossible_options_are_refused(simulate, words, complaint):
    result = simulate(words)
    assert result.exit_code == 1 and complaint in result.stderr

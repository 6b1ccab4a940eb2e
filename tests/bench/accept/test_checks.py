"""Each check passes on figures like an H100's, and fails on those of the fault that it is there for."""

import pytest

from bench.accept import markdown, plan
from bench.accept.checks import judged
from bench.accept.model import Acceptance, Machine, Reading, Started, Verdict
from bench.measure.load import SERIAL
from bench.measure.setting import new_setting
from bench.report.model import Result, Spread

# Seconds, seconds with calls, and joules.
LOADS = {"idle": (3, 0, 330), "bursts": (9, 4.5, 3400), "saturated": (4, 4, 2600)}
TURN = {"sent_tokens": 425_000, "prefilled_tokens": 425_000, "prefill_s": 23, "turn_s": 29, "busy_s": 28}
AGENT = {"sent_tokens": 80_000, "prefilled_tokens": 13_300, "reloaded_tokens": 55_000, "run_s": 20}
FIGURES = {
    plan.CACHE_IS_OFF: TURN,
    plan.CACHE_IS_ON: TURN | {"prefilled_tokens": 65_600, "prefill_s": 4},
    plan.CLOCK_DIRECT: TURN,
    plan.CLOCK_GATEWAY: TURN | {"prefilled_tokens": 112_000},
    plan.TIER_DIRECT: AGENT,
    plan.TIER_GATEWAY: AGENT | {"run_s": 21},
    plan.PLAIN_DIRECT: AGENT | {"prefilled_tokens": 69_000, "run_s": 40},
    plan.PLAIN_GATEWAY: AGENT | {"prefilled_tokens": 17_000},
}


def spreads(figures):
    return {name: Spread(value, value, value) for name, value in figures.items()}


def recorded(
    busy=lambda _, loaded_s: 0.97 * loaded_s, joules=float, changes=(), gpus=1, shortened=None, **launch
):
    setting = new_setting("model", "vLLM", "1 x H100", plan.FULL.sizes)
    setting.device = "GPU"
    sizes = {"block_tokens": 64, "gpu_tokens": 65_536, "ram_tokens": 262_144} | launch
    started = Started(
        flags=[plan.CACHE_FLAG, "8"],
        start_s=60,
        context_tokens=65_536,
        tier="a tier",
        wants_tier=True,
        **sizes,
    )
    run = Acceptance(
        setting=setting, command="", machine=Machine(gpus, gpus, "580", 700 * gpus), complete=True
    )
    run.launches = dict.fromkeys(plan.LAUNCHES, started)
    run.readings = [
        Reading(name, wall_s, loaded_s, busy(wall_s, loaded_s), joules(used))
        for name, (wall_s, loaded_s, used) in LOADS.items()
    ]
    for play, figures in FIGURES.items():
        last_tokens = 65_000 if play.launch == plan.DEFAULT else 13_000
        last = spreads({"sent_tokens": last_tokens - 200 * (play == shortened)})
        counts = dict.fromkeys(["conversations", "repeats", "turns", "calls"], 1)
        per_turn = spreads(figures | dict(changes).get(play, {}))
        run.results.append(
            Result(
                workload=play.workload, description="", load=SERIAL, arm=play.arm, per_turn=per_turn, **counts
            )
        )
        run.results[-1].per_round = [last] * 10
    run.checks = judged(run)
    return run


def failed(run):
    return [name for name, outcome in run.checks.items() if outcome.verdict is not Verdict.PASS]


@pytest.mark.parametrize(
    "sound",
    [
        {},
        # The gaps of a real engine, and a sample's worth of error either way.
        {"busy": lambda _, loaded_s: max(0, 0.85 * loaded_s - 0.2)},
        {"busy": lambda wall_s, loaded_s: loaded_s + 0.01 * wall_s + 0.2},
        {"gpus": 2, "busy": lambda _, loaded_s: 2 * loaded_s, "changes": {plan.CACHE_IS_OFF: {"busy_s": 56}}},
    ],
)
def test_a_sound_stack_passes(sound):
    run = recorded(**sound)
    assert (failed(run), run.exit_code) == ([], 0)
    assert markdown.summary(run).startswith("**PASS**: 11 passed")


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ({"ram_tokens": None}, "starts"),
        ({"gpu_tokens": None}, "starts"),
        ({"busy": lambda *_: None}, "reads a known load"),
        ({"busy": lambda *_: 0}, "reads a known load"),
        ({"busy": lambda wall_s, _: wall_s}, "reads a known load"),
        ({"busy": lambda wall_s, loaded_s: wall_s if loaded_s else 0}, "reads a known load"),
        ({"busy": lambda _, loaded_s: 0.65 * loaded_s}, "reads a known load"),
        ({"busy": lambda _, loaded_s: 1.25 * loaded_s}, "reads a known load"),
        ({"changes": {plan.CACHE_IS_OFF: {"busy_s": 15}}}, "call by call"),
        ({"changes": {plan.CACHE_IS_OFF: {"busy_s": 33}}}, "call by call"),
        ({"joules": lambda _: 0}, "energy"),
        ({"joules": lambda _: 400 if _ != 330 else 300}, "energy"),
        ({"joules": lambda used: 2 * used}, "energy"),
        ({"changes": {plan.CACHE_IS_ON: {"prefilled_tokens": 71_000}}}, "each token once"),
        ({"changes": {plan.CACHE_IS_ON: {"prefill_s": 12}}}, "saves prefill time"),
        ({"changes": {plan.CLOCK_GATEWAY: {"prefilled_tokens": 300_000}}}, "clock"),
        ({"changes": {plan.TIER_DIRECT: {"prefilled_tokens": 20_000}}}, "has evicted"),
        ({"changes": {plan.TIER_GATEWAY: {"reloaded_tokens": 0}}}, "has evicted"),
        ({"changes": {plan.TIER_GATEWAY: {"run_s": 24}}}, "about as fast"),
        ({"changes": {plan.PLAIN_GATEWAY: {"prefilled_tokens": 60_000}}}, "Without the tier"),
        ({"changes": {plan.PLAIN_DIRECT: {"run_s": 20}}}, "with neither"),
        ({"shortened": plan.CACHE_IS_ON}, "saves prefill time"),
        ({"shortened": plan.CLOCK_GATEWAY}, "clock"),
        ({"shortened": plan.TIER_GATEWAY}, "about as fast"),
        ({"shortened": plan.PLAIN_GATEWAY}, "Without the tier"),
    ],
)
def test_a_fault_fails_its_own_check(fault, check):
    run = recorded(**fault)
    [name] = failed(run)
    assert check in name
    assert (run.checks[name].verdict, run.exit_code) == (Verdict.FAIL, 1)
    assert f"- **FAIL** {name}" in markdown.render(run)


def test_what_was_not_measured_never_passes():
    run = recorded(joules=lambda _: None)
    assert (failed(run), run.exit_code) == (["The meter's energy follows the load"], 3)
    run.results, run.readings, run.launches = [], [], {}
    assert {outcome.verdict for outcome in judged(run).values()} == {Verdict.NOT_RUN}

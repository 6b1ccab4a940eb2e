"""Pass or fail, from what an acceptance run has recorded so far. No I/O."""

from collections.abc import Callable, Sequence
from functools import partial

from bench.accept import plan
from bench.accept.model import Acceptance, Outcome, Reading, Verdict
from bench.accept.plan import DEFAULT, METER, Play
from bench.report.model import Result
from bench.report.removal import is_shorter

# For each device: the least share of a load that must show as busy, and the most of a rest that may.
# A CPU engine shares its cores with other programs, and answers the gateway's probes while it rests.
_LEAST_BUSY = {"GPU": 0.8, "CPU": 0.1}
_MOST_BUSY_AT_REST = {"GPU": 0.05, "CPU": 0.25}
# NVML gives whole percents, and a sample at each end of an interval can lie partly outside it.
_METER_SHARE, _METER_S = 1.05, 0.4
# A GPU can exceed its power limit for a moment.
_LEAST_POWER_RISE, _MOST_OF_POWER_LIMIT = 1.2, 1.2
# With a tier, an agent can come back before its last blocks are stored.
_MOST_EXCESS, _MOST_EXCESS_WITH_TIER = 1.05, 1.2
# What a template rewrites at the end of a prompt.
_REWRITTEN_TOKENS = 16


class _Missing(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def judged(run: Acceptance) -> dict[str, Outcome]:
    checks: dict[str, Callable[[Acceptance], Outcome]] = {
        "The stack starts with default settings": _starts,
        "The meter reads a known load": _meter,
        "The meter agrees with the engine, call by call": _meter_by_call,
        **({"The meter's energy follows the load": _energy} if run.setting.device == "GPU" else {}),
        "An agent turn prefills each token once": partial(_once, [plan.CACHE_IS_ON], _MOST_EXCESS),
        "The cache saves prefill time": partial(
            _ratio, plan.CACHE_IS_ON, plan.CACHE_IS_OFF, "prefill_s", 0.5
        ),
        "The gateway repairs a clock": partial(
            _ratio, plan.CLOCK_GATEWAY, plan.CLOCK_DIRECT, "prefilled_tokens", 0.5
        ),
        "The RAM tier serves what the cache has evicted": _tier,
        "With the tier, the gateway is about as fast as vLLM alone": partial(
            _ratio, plan.TIER_GATEWAY, plan.TIER_DIRECT, "run_s", 1.15
        ),
        "Without the tier, the gateway saves prefill": partial(
            _ratio, plan.PLAIN_GATEWAY, plan.PLAIN_DIRECT, "prefilled_tokens", 0.75
        ),
        "The tier and the gateway are faster than vLLM with neither": partial(
            _ratio, plan.TIER_GATEWAY, plan.PLAIN_DIRECT, "run_s", 1.0
        ),
    }
    outcomes = {}
    for name, check in checks.items():
        try:
            outcomes[name] = check(run)
        except _Missing as missing:
            outcomes[name] = missing.outcome
    return outcomes


def allowed_busy_s(run: Acceptance, wall_s: float, least_s: float, most_s: float) -> tuple[float, float]:
    """What a true meter reads over `wall_s`, in which the engine worked for `least_s` to `most_s`."""
    device, machine = run.setting.device or "GPU", run.machine
    low_s = machine.least_busy * (_LEAST_BUSY[device] * least_s - (_METER_S if device == "GPU" else 0))
    at_rest_s = _MOST_BUSY_AT_REST[device] * (wall_s - most_s) + _METER_S
    return max(0.0, low_s), machine.most_busy * _METER_SHARE * most_s + machine.least_busy * at_rest_s


def allowed_for(run: Acceptance, reading: Reading) -> tuple[float, float]:
    return allowed_busy_s(run, reading.wall_s, reading.loaded_s, reading.loaded_s)


def _outcome(holds: bool, text: str) -> Outcome:
    return Outcome(Verdict.PASS if holds else Verdict.FAIL, text)


def _missing(run: Acceptance, *steps: str) -> _Missing:
    """For the first of these steps that had a problem."""
    for step in steps:
        if problem := run.problems.get(step):
            ended = "failed" if problem.verdict is Verdict.FAIL else "was not run"
            return _Missing(Outcome(problem.verdict, f"`{step}` {ended}"))
    return _Missing(Outcome(Verdict.NOT_RUN, "the run did not get this far"))


def _result(run: Acceptance, play: Play) -> Result:
    if not (result := run.result(play)) or result.failed_calls:
        raise _missing(run, str(play), play.launch)
    return result


def _figure(run: Acceptance, play: Play, name: str) -> float:
    if not (spread := _result(run, play).per_turn.get(name)):
        raise _Missing(Outcome(Verdict.FAIL, f"{play}: `{name}` could not be measured"))
    return spread.mean


def _readings(run: Acceptance) -> Sequence[Reading]:
    if not run.readings:
        raise _missing(run, METER, DEFAULT)
    return run.readings


def _starts(run: Acceptance) -> Outcome:
    if not (started := run.launches.get(DEFAULT)):
        raise _missing(run, DEFAULT)
    text = f"ready in {started.start_s:.0f} s, with {started.tier}"
    if not started.gpu_tokens or (started.wants_tier and not started.ram_tokens):
        return _outcome(
            False, f"{text}. Its metrics do not show the {'tier' if started.gpu_tokens else 'cache'}"
        )
    return _outcome(True, text)


def _meter(run: Acceptance) -> Outcome:
    wrong = []
    for reading in _readings(run):
        if reading.busy_s is None:
            return _outcome(False, "NVML gives no utilization samples here, as on a MIG slice")
        low_s, high_s = allowed_for(run, reading)
        if not low_s <= reading.busy_s <= high_s:
            wrong.append(
                f"{reading.name}, it read {reading.busy_s:.2f} s and not {low_s:.2f} to {high_s:.2f}"
            )
    if wrong:
        return _outcome(False, f"{'; '.join(wrong)}. Does another program use the {run.setting.device}?")
    shares = (f"{(each.busy_s or 0) / each.wall_s:.2f} ({each.name})" for each in run.readings)
    return _outcome(True, f"for each second, it read {', '.join(shares)}")


def _meter_by_call(run: Acceptance) -> Outcome:
    prefill_s, turn_s, busy_s = (
        _figure(run, plan.CACHE_IS_OFF, name) for name in ("prefill_s", "turn_s", "busy_s")
    )
    low_s, high_s = allowed_busy_s(run, turn_s, prefill_s, turn_s)
    return _outcome(
        low_s <= busy_s <= high_s,
        f"busy for {busy_s:.2f} s in calls of {turn_s:.2f} s, of which the engine counts {prefill_s:.2f} s "
        f"as prefill; {low_s:.2f} to {high_s:.2f} passes",
    )


def _energy(run: Acceptance) -> Outcome:
    by_load = sorted(_readings(run), key=lambda each: each.loaded_s / each.wall_s)
    idle_w, saturated_w, limit_w = by_load[0].watts, by_load[-1].watts, run.machine.power_limit_w
    if idle_w is None or saturated_w is None:
        return Outcome(Verdict.NOT_RUN, "NVML gives neither energy nor power here")
    is_within_limit = not limit_w or saturated_w <= _MOST_OF_POWER_LIMIT * limit_w
    return _outcome(
        0 < _LEAST_POWER_RISE * idle_w <= saturated_w and is_within_limit,
        f"{idle_w:.0f} W idle and {saturated_w:.0f} W saturated"
        + (f", under a limit of {limit_w:.0f} W" if limit_w else ""),
    )


def _once(plays: Sequence[Play], most_excess: float, run: Acceptance) -> Outcome:
    """Against a turn's last prompt, and the unfilled block that each round prefills again."""
    prefilled, most, last = [], [], 0.0
    for play in plays:
        prefilled.append(_figure(run, play, "prefilled_tokens"))
        rounds = _result(run, play).per_round
        last = rounds[-1]["sent_tokens"].mean
        again = len(rounds) * ((run.launches[play.launch].block_tokens or 0) + _REWRITTEN_TOKENS)
        most.append(most_excess * last + again)
    return _outcome(
        max(prefilled) <= min(most),
        f"{' and '.join(f'{each:,.0f}' for each in prefilled)} tokens prefilled a turn, for a last prompt of "
        f"{last:,.0f}; up to {min(most):,.0f} passes",
    )


def _tier(run: Acceptance) -> Outcome:
    once = _once([plan.TIER_DIRECT, plan.TIER_GATEWAY], _MOST_EXCESS_WITH_TIER, run)
    reloaded = _figure(run, plan.TIER_GATEWAY, "reloaded_tokens")
    return _outcome(
        once.verdict is Verdict.PASS and reloaded > 0, f"{reloaded:,.0f} tokens reloaded a turn; {once.text}"
    )


def _ratio(play: Play, baseline: Play, name: str, most: float, run: Acceptance) -> Outcome:
    own, other = _figure(run, play, name), _figure(run, baseline, name)
    # Another launch may have sized its workload otherwise.
    if play.launch == baseline.launch and is_shorter(_result(run, play), _result(run, baseline)):
        return _outcome(False, f"{play} removed text from its prompts, so it is no match for {baseline.arm}")
    shown = "{:,.0f} tokens a turn against {:,.0f}" if name.endswith("_tokens") else "{:.2f} s against {:.2f}"
    return _outcome(own <= most * other, f"{shown.format(own, other)}; up to {most:.0%} of that passes")

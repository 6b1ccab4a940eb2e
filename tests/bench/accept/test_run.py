"""The acceptance run's GPU path, on a simulated host with the real launcher and gateway."""

import io
import json
import signal
from dataclasses import replace

import pytest
from rich.console import Console

from bench.accept import markdown, plan, steps
from bench.accept.model import Verdict
from bench.accept.run import AcceptanceRun
from bench.errors import BenchError
from bench.report.model import read_report
from bench.simulate.profile import Profile
from serving.flags import ExtraFlags
from serving.progress import Progress
from serving.tiers import CONNECTOR_FLAG, SIZE_FLAG
from tests.bench.accept.simulated_host import Host
from tests.fakes.background import wait_until

PROFILE = Profile(step_s=0.001, token_s=3e-5, kv_tokens=40_000, block_tokens=16)
TOKEN_BYTES = 2**20
# Whatever else runs on this machine, these must pass. The others compare times.
BY_COUNTS = [
    "The stack starts with default settings",
    "An agent turn prefills each token once",
    "The gateway repairs a clock",
    "The RAM tier serves what the cache has evicted",
]


@pytest.fixture
def host(sandbox, monkeypatch):
    quick = replace(plan.SMALL, sizes=replace(plan.SMALL.sizes, tool_time_s=0.02), load_unit_s=0.3)
    monkeypatch.setattr(plan, "SMALL", quick)
    return Host(sandbox, monkeypatch, PROFILE, TOKEN_BYTES, ram_gib=256)


def accept(host, *flags, only=()):
    saved = []
    run = AcceptanceRun([str(host.model), *flags], only, True, Progress(Console(file=io.StringIO())))
    run.run(host.sandbox.folder / "out", lambda report: saved.append(len(report.results)))
    assert set(saved) == set(range(len(run.report.results) + 1))
    assert host.sandbox.processes() == []
    return run.report


def starts(host):
    return [ExtraFlags(start["words"][1:]) for start in host.sandbox.journal("start")]


def verdicts(report, names):
    return {report.checks[name].verdict for name in names}


def test_three_launches_give_every_figure_and_name_the_card(host):
    report = accept(host, "--load-format", "dummy", "--max-model-len", "30000")
    assert (report.complete, report.problems, verdicts(report, BY_COUNTS)) == (True, {}, {Verdict.PASS})
    assert Verdict.NOT_RUN not in verdicts(report, report.checks)
    for play in plan.PLAYS:
        assert report.result(play).per_turn["busy_s"].mean > 0
        assert "joules" in report.result(play).per_turn
    idle, bursts, saturated = report.readings
    assert idle.busy_s == 0 < min(bursts.busy_s, saturated.busy_s)

    default, tier, no_tier = starts(host)
    assert (default.value(plan.CACHE_FLAG), default.value("--max-model-len")) == (None, "30000")
    assert float(default.value(SIZE_FLAG)) > float(tier.value(SIZE_FLAG))
    differences = {given.words[0] for given in set(tier.given) ^ set(no_tier.given)}
    assert differences == {"--port", SIZE_FLAG, CONNECTOR_FLAG}
    assert (tier.value("--max-model-len"), tier.value("--max-num-seqs")) == ("auto", "32")

    cache_tokens = report.launches[plan.TIER].gpu_tokens
    plain = report.result(plan.PLAIN_DIRECT)
    last_tokens = plain.per_round[-1]["sent_tokens"].mean
    assert cache_tokens < PROFILE.kv_tokens / 4
    assert 2.3 * cache_tokens < plain.conversations * last_tokens < report.launches[plan.TIER].ram_tokens
    assert plain.per_turn["prefilled_tokens"].mean > 2 * last_tokens
    assert len({report.result(play).per_turn["sent_tokens"] for play in plan.PLAYS[4:]}) == 1

    text = markdown.render(report)
    for said in (
        "1 x NVIDIA H100 (simulated) with driver 580.65",
        "vLLM (version fake)",
        "weights are random",
    ):
        assert said in text
    assert f"bounded with `{plan.CACHE_FLAG} {tier.value(plan.CACHE_FLAG)}`" in text


def test_a_wrong_meter_and_a_dead_engine_fail_their_checks_and_lose_no_other(host):
    host.gpu.distort = lambda _: 100
    host.fail({1: "die"})
    report = accept(host, only=[plan.DEFAULT])
    assert (report.exit_code, len(starts(host))) == (1, 2)
    assert [name for name in BY_COUNTS[:3] if report.checks[name].verdict is Verdict.FAIL] == BY_COUNTS[2:3]
    assert report.checks["The meter reads a known load"].text.startswith("idle, it read")
    assert "illegal memory access" in report.problems[str(plan.CLOCK_DIRECT)].text
    assert report.result(plan.CLOCK_GATEWAY).calls == 10
    assert "illegal memory access" in markdown.render(report)


def test_a_call_that_hangs_ends_only_its_step(host, monkeypatch):
    monkeypatch.setattr(steps, "LEAST_CALL_LIMIT_S", 5)
    monkeypatch.setattr(steps.Steps, "meter", lambda _: [])
    host.fail({1: "hang"})
    report = accept(host, only=[plan.DEFAULT])
    assert "no answer within" in report.problems[str(plan.CLOCK_DIRECT)].text
    assert report.result(plan.CLOCK_GATEWAY).calls == 10


def test_launches_that_fail_leave_the_last_one_its_figures(host):
    # The launcher tries each of the first two again without its tier.
    host.fail({1: "crash", 2: "crash", 3: "tier"})
    report = accept(host)
    assert "No available memory" in report.problems[plan.DEFAULT].text
    assert "did not start with its RAM tier" in report.problems[plan.TIER].text
    assert (report.exit_code, verdicts(report, BY_COUNTS)) == (1, {Verdict.FAIL})
    assert [each.workload for each in report.results] == [plan.WITHOUT_TIER] * 2


def test_less_ram_takes_a_smaller_cache_and_too_little_is_told(host):
    host.has_memory(256, shm_gib=17)
    host.fail(dict.fromkeys([1, 2], "crash"))
    accept(host, only=[plan.TIER])
    assert (starts(host)[0].number(plan.CACHE_FLAG), starts(host)[0].value(SIZE_FLAG)) == (4 * 2**30, "16")

    host.has_memory(256, shm_gib=0.0625)
    report = accept(host, only=[plan.TIER])
    assert (report.exit_code, verdicts(report, report.checks), len(starts(host))) == (3, {Verdict.NOT_RUN}, 2)
    assert "need a RAM tier of 7 GiB" in (text := markdown.render(report))
    assert "0 GiB is spare in /dev/shm" in text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_cut_short_has_saved_what_it_finished(sandbox, number):
    out = sandbox.folder / "out"
    command = sandbox.warmline("bench", "accept", "--launch", "default", "--out", out)
    command.wait_for("PASS The stack starts")
    command.signal(number)
    exit_code, page = command.wait(), (out / "report.md").read_text()
    assert "**PASS** The stack starts" in page
    assert "**INCOMPLETE**: 1 passed" in page
    assert "CPU seconds" in page
    assert not read_report(out).complete
    assert json.loads((out / "report.json").read_text())["launches"].keys() == {plan.DEFAULT}
    wait_until(lambda: sandbox.processes() == [])
    if number == signal.SIGTERM:
        assert (exit_code, command.stdout) == (130, page)
        assert "Traceback" not in command.stderr


@pytest.mark.parametrize(
    ("flags", "only", "message"),
    [
        ([], ["tiers"], "not one of default, tier, no-tier"),
        (["--replicas", "2"], [], "leave --replicas out"),
        (["--no-enable-prefix-caching"], [], "on and off itself"),
        ([], [], "needs vLLM"),
    ],
)
def test_what_cannot_be_run_is_refused_before_any_start(sandbox, monkeypatch, flags, only, message):
    sandbox.environment["WARMLINE_VLLM"] = ""
    sandbox.adopt(monkeypatch)
    with pytest.raises(BenchError, match=message):
        AcceptanceRun(flags, only, None, Progress(Console(file=io.StringIO()))).run(sandbox.folder, print)

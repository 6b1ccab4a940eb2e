"""`warmline bench` with the real gateway and a fake vLLM."""

import signal

import pytest
from typer.testing import CliRunner

from bench.errors import BenchError
from bench.report.model import read_report
from serving.flags import ExtraFlags
from serving.tiers import CONNECTOR_FLAG, SIZE_FLAG
from tests.bench.benching import means, measure
from tests.fakes.background import wait_until
from tests.fakes.engine import PREFILL_S_PER_TOKEN
from warmline.cli import app


def test_bench_compares_five_arms_on_fresh_stacks_whatever_the_users_gateway_settings(sandbox):
    sandbox.environment |= {"WARMLINE_CONFIG": "/no/such/file.yaml", "WARMLINE_POLICY": "no-such-policy"}
    out = sandbox.folder / "out"
    bench = sandbox.warmline("bench", "--workload", "agent", "--fault", "clock", "--out", out)
    assert bench.wait() == 0, bench.stderr

    report = read_report(out)
    prefilled = means(report, "prefilled_tokens")
    assert list(prefilled) == ["cache-off", "round-robin", "sticky", "sliding-window", "warmline"]
    assert prefilled["sticky"] > 0.95 * prefilled["cache-off"] > 2 * prefilled["warmline"]
    assert means(report, "saved_s") == pytest.approx(
        {arm: (prefilled["cache-off"] - tokens) * PREFILL_S_PER_TOKEN for arm, tokens in prefilled.items()}
    )
    assert report.complete
    assert "--enable-prefix-caching" in report.setting.engine_flags
    assert "CPU seconds" in bench.stdout
    assert "GPU seconds" not in bench.stdout
    assert "Prefill time saved against CPU seconds" in (out / "report.html").read_text()

    starts = sandbox.journal("start")
    assert ["--no-enable-prefix-caching" in start["words"] for start in starts] == [True, True, False, False]
    assert sandbox.processes() == []
    assert list((sandbox.folder / "tmp").iterdir()) == []


def test_a_tier_that_was_asked_for_is_off_with_the_cache_and_the_same_for_every_other_arm(sandbox):
    sandbox.environment["FAKE_VLLM_TIERS"] = "1"
    arms = ["--arm", "cache-off", "--arm", "sticky", "--arm", "warmline"]
    work = ["--workload", "agent", "--rounds", 2, "--replicas", 1, "--out", sandbox.folder / "out"]
    bench = sandbox.warmline("bench", *arms, *work, "--kv-offloading-size", "0.01")
    assert bench.wait() == 0, bench.stderr
    off, on = (ExtraFlags(start["words"][1:]) for start in sandbox.journal("start"))
    assert [off.value(SIZE_FLAG), off.value(CONNECTOR_FLAG), on.value(SIZE_FLAG)] == [None, None, "0.01"]


@pytest.mark.parametrize("policy", [None, "{base: capped, guards: enforce}"])
def test_bench_measures_a_policy_from_the_users_settings_file(sandbox, policy):
    out, config = sandbox.folder / "out", sandbox.folder / "warmline.yaml"
    # With the file's other settings, the bench's calls would be refused.
    config.write_text("{policy: capped, policies: {capped: {result_cap: 0.01}}, keys_file: /no/such/file}")
    work = ["--workload", "agent", "--rounds", 2, "--result-tokens", 4000, "--replicas", 1, "--out", out]
    chosen = ["--gateway-config", config, *(["--policy", policy] if policy else [])]
    bench = sandbox.warmline("bench", "--arm", "warmline", *work, *chosen)
    assert bench.wait() == 0, bench.stderr
    [result] = read_report(out).results
    assert (result.policy, result.failed_calls) == (policy or "capped", 0)
    assert result.edited_calls["capped"]


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ("policies: {mine: {}}", ["--policy", "mien"], "observe, mine, nor a policy in YAML"),
        ("policies: {mine: {result_cap: 2}}", [], "--gateway-config: policies.mine.result_cap"),
        ("policies: {default: {summary_model: any}}", [], "no model to write summaries"),
        ("policy: agent", ["--url", "unused"], "a running gateway has its own"),
    ],
)
def test_a_policy_that_cannot_be_measured_is_refused(tmp_path, settings, words, message):
    (config := tmp_path / "warmline.yaml").write_text(settings)
    result = CliRunner().invoke(app, ["bench", "--gateway-config", str(config), *words])
    assert (result.exit_code, message in result.output) == (1, True), result.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-dir", "kv"], "give --kv-dir to `warmline bench run`"),
        (["--no-enable-prefix-caching"], "on and off"),
        (["chats.jsonl"], "with --workload"),
    ],
)
def test_a_flag_that_the_bench_cannot_honour_is_refused(flags, message):
    with pytest.raises(BenchError, match=message):
        measure(arguments=flags)


def test_an_interrupted_bench_keeps_the_arms_that_it_finished_and_nothing_else(sandbox):
    out = sandbox.folder / "out"
    bench = sandbox.warmline("bench", "--workload", "agent", "--replicas", 1, "--out", out)
    wait_until(lambda: (out / "report.json").exists() or bench.process.poll(), timeout_s=120)
    bench.signal(signal.SIGTERM)
    assert bench.wait() == 130
    report = read_report(out)
    assert (report.complete, report.results[0].arm) == (False, "cache-off")
    assert "stopped early" in bench.stdout
    assert "stopped early" in (out / "report.html").read_text()
    assert "Traceback" not in bench.stderr
    assert sandbox.processes() == []
    assert list((sandbox.folder / "tmp").iterdir()) == []

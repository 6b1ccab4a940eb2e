import re
from base64 import b64decode
from xml.etree import ElementTree

import msgspec
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from bench.measure.client import Answer
from bench.measure.counters import Prefills
from bench.measure.launched import without_secrets
from bench.measure.load import SERIAL, Load
from bench.measure.play import Run, Sample
from bench.report import tables
from bench.report.compare import compare
from bench.report.folder import write_page
from bench.report.model import Report, Setting, Spread
from bench.report.summary import summarise, with_own_baseline, with_result
from bench.report.verdict import verdicts
from bench.workloads.model import Workload
from serving.meters import Usage
from warmline.commands.bench import bench

SETTING = Setting(
    started="2027-01-01T00:00:00+00:00",
    model="org/model",
    engine="vLLM (version 1.2)",
    hardware="2 x Fake GPU",
    replicas=2,
    gpus=2,
    device="GPU",
    context_tokens=8192,
    seed=0,
    gpu_hour_price=3.6,
)


def run(cached_tokens, prefill_s, failures=(), turn_s=1.0, last_tokens=1000):
    """Two turns of one call each. The GPUs are busy for twice the prefill."""
    samples = [
        Sample(n, 4000, Answer(sent, cached, prefill_s, 1), prefill_s, Usage(2 * prefill_s, 100 * prefill_s))
        for n, (sent, cached) in enumerate([(1000, 0), (last_tokens, cached_tokens)], 1)
    ]
    usage = Usage.total([sample.usage for sample in samples])
    return Run([sample._replace(turn_s=turn_s) for sample in samples], list(failures), wall_s=30, usage=usage)


def report_of(arms, name="Chat", setting=SETTING, loads=(SERIAL,)):
    report = Report(setting=setting, complete=True)
    for load in loads:
        for arm, runs in arms.items():
            report = with_result(
                report, summarise(Workload(name, "2 turns", iter), arm, load, 1, runs, setting)
            )
    return report


ARMS = {"sticky": [run(800, 1), run(800, 3)], "cache-off": [run(0, 9), run(0, 11)]}


def test_figures_are_per_turn_with_their_range_over_the_repeats():
    off, sticky = report_of(ARMS).results
    assert off.per_turn["saved_s"] == Spread(0, 0, 0)
    assert {
        name: sticky.per_turn[name]
        for name in ("prefilled_tokens", "prefill_s", "saved_s", "busy_s", "joules")
    } == {
        "prefilled_tokens": Spread(600, 600, 600),
        "prefill_s": Spread(2, 1, 3),
        "saved_s": Spread(8, 6, 10),
        "busy_s": Spread(4, 2, 6),
        "joules": Spread(200, 100, 300),
    }
    assert sticky.per_turn["cost"].mean == pytest.approx(0.004)
    assert [each["cached_tokens"].mean for each in sticky.per_round] == [0, 800]


def test_under_load_the_gpus_are_also_charged_for_the_wall_time():
    result = report_of(ARMS, loads=[Load(concurrency=4)]).results[0]
    assert (result.per_turn["held_s"].mean, result.per_turn["held_cost"].mean) == pytest.approx((30, 0.03))


def test_the_table_fits_80_columns_and_says_what_each_arm_is_worth():
    text = tables.render(report_of(ARMS), by_round=True)
    prose = " ".join(text.split())
    assert "sticky 2.00 ±50% 2.00 ±50% 8.00 ±25% 4.00 ±50% 200.0 ±50%" in prose
    assert "Round 2 4,000 1,000 800 200" in prose
    assert "The cache, over cache-off: tokens prefilled -40%, prefill time -80%, GPU seconds -80%." in prose
    assert "Measured on vLLM (version 1.2) in 2 replicas, org/model, 2 x Fake GPU" in prose
    assert max(map(len, text.splitlines())) <= 80


def test_an_arm_with_failed_calls_claims_no_saving():
    report = report_of(ARMS | {"sticky": [run(800, 1, ["400: too long"])]})
    assert "saved_s" not in report.results[1].per_turn
    assert "The cache" not in tables.render(report)


SHORTENED = ARMS | {"warmline": [run(400, 1, last_tokens=500)]}


def test_removed_text_is_told_in_every_form_of_a_report_and_is_no_saving(tmp_path):
    report = report_of(SHORTENED, setting=replace(SETTING, turn_limit_s=5))
    _, sticky, warmline = report.results
    assert (sticky.per_turn["removed_tokens"].mean, warmline.per_turn["removed_tokens"].mean) == (0, 250)
    assert [each["removed_tokens"].mean for each in warmline.per_round] == [0, 500]
    assert not any("saved_s" in figures for figures in (warmline.per_turn, *warmline.per_round))
    prose = " ".join(tables.render(report).split())
    assert "Warmline, over sticky: 25% of the text removed, against none. The prompts differ, so" in prose
    assert "Chat, warmline: one call at a time, with 25% of the text removed;" in prose
    write_page(report, html := tmp_path / "report.html")
    tokens_chart = re.findall('base64,(.*?)"', html.read_text())[1]
    assert b"Text removed: warmline 25%" in b64decode(tokens_chart)
    assert "removed" not in tables.render(report_of(ARMS))


def uncached_beside(other_tokens):
    (played := run(0, 7, last_tokens=500)).prefills = Prefills(3, 14, 1500 + other_tokens, 0)
    return played


@pytest.mark.parametrize(
    ("uncached", "saved_s"),
    [
        (run(0, 7, last_tokens=500), Spread(6, 6, 6)),
        (uncached_beside(other_tokens=10), Spread(6, 6, 6)),
        (uncached_beside(other_tokens=400), None),
        (run(0, 7, last_tokens=900), None),
        (run(0, 7, ["500"], last_tokens=500), None),
    ],
)
def test_shorter_prompts_have_a_saving_only_against_themselves_uncached(uncached, saved_s):
    [own], [baseline] = (
        report_of({"warmline": runs}).results for runs in (SHORTENED["warmline"], [uncached])
    )
    report = with_result(report_of(ARMS), with_own_baseline(own, baseline))
    assert report.results[2].per_turn.get("saved_s") == saved_s


def test_a_saving_that_an_earlier_release_stored_for_shorter_prompts_is_not_shown(tmp_path):
    report = report_of(SHORTENED)
    for figures in (each for result in report.results for each in (result.per_turn, *result.per_round)):
        del figures["removed_tokens"]
    report.results[2].per_turn["saved_s"] = Spread(9, 9, 9)
    (tmp_path / "report.json").write_bytes(msgspec.json.encode(report))
    prose = " ".join(CliRunner().invoke(bench, ["show", str(tmp_path)]).output.split())
    assert "warmline 1.00 1.00 n/a" in prose and "25% of the text removed" in prose


def test_compare_takes_no_gain_from_removed_text():
    whole, shortened = report_of(ARMS), report_of(ARMS | {"sticky": [run(500, 0.5, last_tokens=500)]})
    later, back = compare(whole, shortened, 0.1), compare(shortened, whole, 0.1)
    assert (later.worse, later.better) == (["Chat, sticky: more text removed: tokens sent 1,000 -> 750"], [])
    assert back.better == ["Chat, sticky: less text removed: tokens sent 750 -> 1,000"]


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    name = "<script>$x_^$</script>"
    report = report_of(
        ARMS, name, replace(SETTING, model=name, turn_limit_s=5), [SERIAL, Load(concurrency=4)]
    )
    write_page(report, html := tmp_path / "report.html")
    page = html.read_text()
    assert "<script" not in page
    assert re.findall(r"<h2>(.*?)</h2>", page)[:4] == [
        "Verdict",
        "Prefill time saved against GPU seconds per turn",
        "Tokens prefilled, round by round",
        "Latency against load",
    ]
    charts = [
        b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        for source in re.findall('src="(.*?)"', page)
    ]
    assert [name in "".join(ElementTree.fromstring(chart).itertext()) for chart in charts] == [True] * 3
    assert charts[0] == (tmp_path / "report.svg").read_bytes()


def test_secrets_among_the_engines_flags_are_not_shown():
    flags = [
        "--hf-token",
        "a",
        "--api-key=b",
        "--max-num-batched-tokens",
        "8",
        "--hf-token",
        "--tokenizer",
        "t",
    ]
    assert without_secrets(flags) == ["--hf-token", "***", "--api-key=***", *flags[3:]]


@pytest.mark.parametrize(
    ("later", "exit_code", "said"),
    [
        (report_of(ARMS), 0, "No regression"),
        # Slower, but within the range of the earlier runs.
        (report_of(ARMS | {"sticky": [run(800, 2.9)]}), 0, "No regression"),
        (report_of(ARMS | {"sticky": [run(800, 0.5)]}), 0, "Better: Chat, sticky: Prefill s 2.00 -> 0.500"),
        (report_of(ARMS | {"sticky": [run(800, 4)]}), 1, "WORSE: Chat, sticky: GPU s 4.00 -> 8.00 (+100%)"),
        (report_of(ARMS | {"sticky": [run(750, 2)]}), 1, "Tokens prefilled 600 -> 625"),
        (report_of(ARMS | {"sticky": [run(800, 2, ["500"])]}), 1, "failed calls a run 0 -> 1"),
        (report_of({"cache-off": ARMS["cache-off"]}), 1, "sticky: missing"),
        (report_of(ARMS, "Other"), 2, "share no workload"),
        (report_of(ARMS, setting=replace(SETTING, seed=1)), 2, "other work"),
        ({"results": 3}, 2, "not a bench report"),
    ],
)
def test_compare_exits_by_whether_the_later_report_is_worse(tmp_path, later, exit_code, said):
    (tmp_path / "report.json").write_bytes(msgspec.json.encode(report_of(ARMS)))
    (tmp_path / "b.json").write_bytes(msgspec.json.encode(later))
    result = CliRunner().invoke(bench, ["compare", str(tmp_path), str(tmp_path / "b.json")])
    assert (result.exit_code, said in " ".join(result.output.split())) == (exit_code, True), result.output


def test_compare_sees_a_loss_of_capacity_between_searches_of_other_loads(tmp_path):
    for name, turns_s in {"a": {4: 1, 8: 4, 16: 9}, "b": {4: 1, 6: 9}}.items():
        report = Report(setting=replace(SETTING, turn_limit_s=5))
        for level, turn_s in turns_s.items():
            [result] = report_of({"sticky": [run(0, 1, turn_s=turn_s)]}, loads=[Load(level)]).results
            report = with_result(report, result)
        (tmp_path / name).write_bytes(msgspec.json.encode(report))
    result = CliRunner().invoke(bench, ["compare", str(tmp_path / "a"), str(tmp_path / "b")])
    assert (result.exit_code, result.output.count("WORSE"), "capacity 8 -> 4" in result.output) == (
        1,
        1,
        True,
    )


def verdict_of(arms):
    [sentences] = verdicts(report_of(arms)).values()
    return " ".join(sentences)


@pytest.mark.parametrize(
    ("own", "peer", "said"),
    [
        ([run(800, 1), run(800, 1.02)], [run(0, 2)], "Saved: Warmline takes 50% less prefill time"),
        ([run(0, 2), run(0, 2)], [run(800, 1)], "Worse: Warmline takes 100% more prefill time"),
        # Identical runs are further apart than the arms are, in seconds and then in tokens too.
        (
            [run(800, 1), run(800, 1.4)],
            [run(0, 1.5)],
            "Saved: Warmline takes 40% less prefill in tokens than smg.",
        ),
        (
            [run(800, 1), run(400, 1.4)],
            [run(400, 1.5)],
            "Worth nothing on this traffic: Warmline, against smg",
        ),
        # Each arm agrees with itself, but both did the same work, so the machine's speed changed.
        ([run(800, 0.776), run(800, 0.78)], [run(800, 0.93)], "Worth nothing on this traffic"),
    ],
)
def test_a_difference_counts_only_beyond_the_noise(own, peer, said):
    assert said in verdict_of({"warmline": own, "smg": peer})


@pytest.mark.parametrize(("arm", "is_worse"), [("warmline", True), ("sticky", False)])
def test_the_same_tokens_in_a_longer_turn_count_only_against_a_router(arm, is_worse):
    verdict = verdict_of({"round-robin": [run(0, 1)], arm: [run(0, 1, turn_s=1.5)]})
    assert ("50% more time per turn" in verdict) == is_worse


def test_warmline_is_judged_against_the_best_peer_that_failed_no_call():
    peers = {"slow": [run(0, 8)], "fast": [run(400, 2)], "failing": [run(990, 0.1, ["500"])]}
    verdict = verdict_of({"warmline": [run(800, 1)], **peers})
    assert "50% less prefill time and 50% less GPU time than fast" in verdict
    assert "failing lost 1 of its calls" in verdict


def test_the_verdict_credits_no_saving_to_an_arm_that_removed_text():
    verdict = verdict_of(ARMS | {"warmline": [run(490, 0.1, last_tokens=500)]})
    assert "Removed: warmline left out 25% of the text" in verdict
    assert "Saved: vLLM's prefix cache" in verdict
    assert "Saved: Warmline" not in verdict


def test_a_small_cut_that_the_gateway_reports_is_no_saving_and_its_cost_is_told():
    cut = run(0, 2, last_tokens=970)
    cut.samples[1] = cut.samples[1]._replace(
        answer=cut.samples[1].answer._replace(headers={"x-warmline-edits": "tokens_removed=30"})
    )
    arms = {"cache-off": [run(0, 3)], "sticky": [run(800, 1)], "warmline": [cut]}
    figures = report_of(arms).results[-1].per_turn
    assert figures["removed_tokens"].mean == 15 and "saved_s" not in figures
    assert "Worse: Warmline takes 100% more prefill time and 100% more GPU time than sticky" in verdict_of(
        arms
    )


def test_one_cut_does_not_hide_a_saving_and_its_text_is_charged_in_full():
    verdict = verdict_of({"sticky": [run(0, 2)], "warmline": [run(800, 1, last_tokens=900)]})
    assert "Saved: Warmline prefills 40% fewer tokens than sticky, even with" in verdict
    assert "warmline left out 5% of the text" in verdict


def test_the_page_has_seconds_per_turn_beside_prefill_seconds(tmp_path):
    write_page(report_of(ARMS), html := tmp_path / "report.html")
    heads = re.findall("<th>(.*?)</th>", html.read_text().partition("</tr>")[0])
    assert {"Prefill s", "GPU s", "Turn s"} <= set(heads)

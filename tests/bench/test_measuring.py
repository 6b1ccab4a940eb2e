"""The arms and the instruments, on engines whose costs are known."""

import json
import threading
from types import SimpleNamespace

import pytest
from aiohttp import web

from bench.errors import BenchError
from bench.measure import counters
from bench.measure.arms import Arm, Requests
from bench.measure.load import SERIAL, Load
from bench.measure.play import Instruments, Player
from bench.report import tables
from bench.workloads import synthetic
from bench.workloads.model import Workload
from serving import gpu_meter
from serving.meters import Meter, Usage
from tests.bench.benching import means, measure, session, source
from tests.fakes.engine import PREFILL_S_PER_TOKEN, FakeEngine, event
from tests.serving import fake_nvml
from tests.support.gateway import RunningGateway

QUICK = {"tool_time_s": 0.0, "think_time_s": 0.0, "rounds": 4}


def test_the_full_size_agent_turn_sends_425_000_tokens_and_prefills_65_000(engines):
    report = measure(engines[:1], small=False, sizes={"repeats": 1}, arms=["cache-off", "sticky"])
    sent, prefilled = means(report, "sent_tokens"), means(report, "prefilled_tokens")
    assert sent["sticky"] == sent["cache-off"] == prefilled["cache-off"] == pytest.approx(425_000, rel=0.02)
    assert prefilled["sticky"] == pytest.approx(65_000, rel=0.02)
    saved_tokens = prefilled["cache-off"] - prefilled["sticky"]
    assert means(report, "saved_s")["sticky"] == pytest.approx(saved_tokens * PREFILL_S_PER_TOKEN)
    rounds = [each["prefilled_tokens"].mean for each in report.results[1].per_round]
    assert rounds == pytest.approx([20_000] + [5_000] * 9, rel=0.03)


def test_each_arm_prefills_what_its_routing_implies_and_each_repeat_starts_cold(engines):
    report = measure(engines, sizes={"repeats": 2})
    off, round_robin, sticky, sliding = report.results
    sent = [each["sent_tokens"].mean for each in off.per_round]
    assert means(report, "prefilled_tokens") == pytest.approx(
        # Under round robin each of two replicas ends up with all that it was last sent.
        {
            "cache-off": sum(sent),
            "round-robin": sum(sent[-2:]),
            "sticky": sent[-1],
            "sliding-window": sent[-1],
        },
        rel=0.05,
    )
    for result in (round_robin, sticky, sliding):
        assert result.per_turn["prefilled_tokens"].low == result.per_turn["prefilled_tokens"].high
    assert "A sliding window, over sticky: worth nothing" in tables.render(report)


def test_a_long_chat_costs_least_whole_and_more_in_a_sliding_window_than_in_warmlines(engines, tmp_path):
    with RunningGateway([engine.url for engine in engines], tmp_path) as gateway:
        report = measure(
            engines,
            [f"warmline={gateway.wait_for_replicas().url}"],
            workloads=["chat"],
            sizes={"chat_turns": (60,), "chat_turn_tokens": 200},
            arms=["sticky", "sliding-window", "warmline"],
            policy="chat",
        )
    sent, prefilled = means(report, "sent_tokens"), means(report, "prefilled_tokens")
    assert max(sent["sliding-window"], sent["warmline"]) < 0.7 * sent["sticky"]
    assert prefilled["sticky"] < prefilled["warmline"] < prefilled["sliding-window"] / 3
    assert "Warmline, over sliding-window" in tables.render(report)


def test_the_saving_of_an_arm_that_removes_text_is_that_of_its_cached_tokens_alone(engines, tmp_path):
    policies = {"capped": {"result_cap": 0.01, "warm_cuts": False}}
    with RunningGateway([engines[0].url], tmp_path, policy="capped", policies=policies) as gateway:
        report = measure(
            engines[:1],
            [f"warmline={gateway.wait_for_replicas().url}"],
            sizes={"result_tokens": 4000, "rounds": 3},
            arms=["cache-off", "sticky", "warmline"],
        )
        capped_tokens = sum(
            row.capped_tokens for row in gateway.rows(round=3)[:1] + gateway.rows(round=2)[:1]
        )
    sent, cached, saved_s = (means(report, name) for name in ("sent_tokens", "cached_tokens", "saved_s"))
    removed = means(report, "removed_tokens")
    assert removed == {"cache-off": 0, "sticky": 0, "warmline": sent["sticky"] - sent["warmline"]}
    assert removed["warmline"] == pytest.approx(capped_tokens, rel=0.05) and capped_tokens > 5000
    assert saved_s == pytest.approx({arm: tokens * PREFILL_S_PER_TOKEN for arm, tokens in cached.items()})


@pytest.mark.parametrize("fault", ["clock", "shuffled-tools"])
def test_warmline_repairs_a_fault_that_defeats_stickiness(engines, tmp_path, fault):
    with RunningGateway([engine.url for engine in engines], tmp_path) as gateway:
        urls = [f"warmline={gateway.wait_for_replicas().url}"]
        report = measure(engines, urls, faults=[fault], arms=["sticky", "warmline"])
    prefilled = means(report, "prefilled_tokens")
    assert prefilled["warmline"] < 0.6 * prefilled["sticky"]


class KnownMeter(Meter):
    resolves_calls = True

    def start(self):
        pass

    def stop(self):
        return Usage(0.5, 100)


@pytest.mark.parametrize(
    ("load", "whole"), [(SERIAL, Usage(10, 2000)), (Load(concurrency=2), Usage(0.5, 100))]
)
def test_the_meter_runs_for_each_call_alone_and_once_under_load(engines, load, whole):
    [workload] = synthetic.agent(source())
    requests = Requests(Arm("", [engines[0].url]), engines[0].model, 20, is_vllm=True)
    quick = Workload("", "", lambda n: (call._replace(pause_s=0) for call in workload.calls(n)))
    run = Player(quick, load, requests, Instruments(meter=KnownMeter()), str).play(2, 0, None)
    assert (run.usage, len(run.samples), len(run.turns_s)) == (whole, 20, 2)


def test_a_closed_loop_keeps_its_concurrency_and_has_no_prefill_seconds(engines):
    engine, running = engines[0], []
    engine.token_s = 0.005
    engine.reply = lambda _: running.append(engine.metrics.running.collect()[0].samples[0].value)
    report = measure([engine], workloads=["fleet"], concurrencies=[3], arms=["sticky"], sizes=QUICK)
    [result] = report.results
    assert (max(running), result.conversations, result.turns, result.calls) == (3, 6, 12, 24)
    assert "prefill_s" not in result.per_turn


def test_arrivals_come_at_the_rate_asked_for():
    starts_s = Load(rate=4).starts_s(2000, seed=1)
    assert starts_s[-1] == pytest.approx(500, rel=0.1)
    assert starts_s == sorted(starts_s) == Load(rate=4).starts_s(2000, seed=1)


def test_a_search_finds_the_load_at_which_calls_begin_to_fail(engines):
    engine = engines[0]
    engine.token_s, answer = 0.01, engine._answer

    async def three_at_most(request):
        if engine.metrics.running.collect()[0].samples[0].value > 3:
            return web.Response(status=503, text="full")
        return await answer(request, engine.received[-1])

    engine.fault = three_at_most
    report = measure(
        [engine], workloads=["fleet"], concurrencies=[1], turn_limit_s=60, arms=["sticky"], sizes=QUICK
    )
    [capacity] = report.capacities
    assert (capacity.met.concurrency, capacity.missed.concurrency) == (3, 4)
    assert "calls FAILED" in (text := " ".join(tables.render(report).split()))
    assert "503: full" in text


def test_prefill_time_recorded_after_the_answer_goes_to_the_right_call(engines):
    engine = engines[0]
    bench, record = session([engine], arms=["sticky"]), engine.metrics.prefilled

    def late(*figures):
        threading.Timer(0.03 * (figures[0] > 800), record, figures).start()

    engine.metrics.prefilled = late
    bench.run(lambda _: None)
    expected = [
        (call.prompt_tokens - call.cached_tokens) * PREFILL_S_PER_TOKEN for call in engine.received[-10:]
    ]
    assert [each["prefill_s"].mean for each in bench.report.results[0].per_round] == pytest.approx(expected)


def test_work_that_the_bench_did_not_send_is_counted_and_told(engines):
    engine, record = engines[0], engines[0].metrics.prefilled
    engine.metrics.prefilled = lambda *figures: [record(*figures), record(100, 0, 1.0)]
    [result] = (report := measure([engine], arms=["sticky"])).results
    own_tokens = sum(each["prefilled_tokens"].mean for each in result.per_round)
    assert result.per_turn["prefilled_tokens"].mean == own_tokens + 1000
    assert "served 10 more calls" in tables.render(report)


def test_each_rank_of_an_engine_is_a_replica_so_that_sticky_is_sticky():
    with FakeEngine(ranks=2) as engine:
        report = measure([engine], arms=["round-robin", "sticky"])
        assert [call.rank for call in engine.received[-30:]] == [0, 1] * 5 + [0] * 10 + [0, 1] * 5
        assert report.setting.replicas == 2

        measure([SimpleNamespace(url=f"{engine.url}/v1#rank=1")], arms=["sticky"])
        assert [call.rank for call in engine.received[-10:]] == [1] * 10
        with pytest.raises(BenchError, match="has no rank 2"):
            measure([SimpleNamespace(url=f"{engine.url}#rank=2")])


@pytest.mark.parametrize("shows_start_time", [True, False])
def test_an_engine_that_restarts_during_a_run_ends_it_by_name(engines, shows_start_time):
    engine = engines[0]
    engine.metrics.shows_start_time = shows_start_time

    def restart(_):
        if len(engine.received) == 8:
            engine.evict()
            engine.metrics = engine.metrics.of_next_process()

    engine.reply = restart
    with pytest.raises(BenchError, match=f"{engine.url} was restarted during the run"):
        measure([engine], arms=["sticky"])


def test_a_report_names_the_replicas_tiers_and_says_when_they_differ():
    with FakeEngine(kv_tokens=4096, ram_tokens=16_384) as tiered, FakeEngine(kv_tokens=4096) as plain:
        texts = [
            " ".join(tables.render(measure(replicas, arms=["sticky"], sizes=QUICK)).split())
            for replicas in ([tiered], [tiered, plain])
        ]
    assert "A replica has a cache of 4,096 tokens and a RAM tier of 16,384." in texts[0]
    assert "The replicas differ" in texts[1]
    assert "a cache of 4,096 tokens and no RAM tier" in texts[1]


def test_an_engine_that_was_not_named_is_missed(engines, monkeypatch):
    monkeypatch.setattr(counters, "RECORDING_LIMIT_S", 0.1)
    with pytest.raises(BenchError, match="every engine behind the URL"):
        measure(engines[:1], [engines[1].url], arms=["url"])


def test_a_plain_server_gets_no_vllm_field_and_nothing_is_made_up_for_it():
    async def plain(request):
        body = await request.json()
        if body.keys() & {"ignore_eos", "cache_salt"}:
            return web.Response(status=400, text="unknown field")
        chunks = [
            {"choices": [{"delta": {"content": "x"}}]},
            {"usage": {"prompt_tokens": len(json.dumps(body)) // 5}},
        ]
        return web.Response(body=b"".join(map(event, chunks)), content_type="text/event-stream")

    with FakeEngine(api_key="sesame") as server:
        server.fault, server.has_metrics = plain, False
        with pytest.raises(BenchError, match="--api-key"):
            measure(urls=[server.url])
        report = measure(urls=[f"{server.url}/v1/"], api_key="sesame", gpu_hour_price=2.0)
    assert report.results[1].per_turn.keys() == {
        *("sent_chars", "sent_tokens", "removed_tokens"),
        *("first_token_s", "p95_first_token_s", "turn_s", "p95_turn_s"),
    }
    text = " ".join(tables.render(report).split())
    for said in (
        "Prefill seconds are left out",
        "GPU seconds, joules and cost are left out",
        "refused `ignore_eos`",
    ):
        assert said in text
    assert "sesame" not in repr(report)


def test_a_call_that_is_told_to_wait_is_sent_again_and_the_wait_counts(engines):
    engine, bench = engines[0], session(engines[:1], arms=["sticky"], sizes={"rounds": 1})

    async def busy(_):
        return web.Response(status=429, headers={"retry-after": "1"})

    # The three calls that warm it up come first.
    engine.script.extend([None] * 3 + [busy])
    bench.run(lambda _: None)
    [result] = bench.report.results
    assert (result.failed_calls, result.per_turn["first_token_s"].mean >= 1) == (0, True)


def test_a_cache_that_hits_when_it_should_be_off_is_refused(engines):
    engines[0].cache.prefill = lambda ids, *_: len(ids) // 2
    with pytest.raises(BenchError, match="reused tokens with its cache off"):
        measure(engines[:1], arms=["cache-off"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workloads": ["agnet"]}, "no file, nor one of agent"),
        ({"faults": ["slow"]}, "not one of none, clock"),
        ({"arms": ["round-robin"]}, "at least two replicas"),
        ({"arms": ["warmline"]}, "not one of cache-off"),
        ({"concurrencies": [4]}, "need --workload fleet or a file"),
        ({"concurrencies": [4], "rates": [1.0]}, "not both"),
        ({"gpu_hour_price": float("nan")}, "finite"),
        ({"arguments": ["model", "--repaets", "3"]}, "unexpected '--repaets'"),
        ({"urls": ["localhost:8000"]}, "start it with http"),
        ({"urls": ["http://user:secret@127.0.0.1"]}, "a key goes in --api-key"),
        ({"urls": ["http://127.0.0.1#rank=first"]}, "path and #rank=N"),
        ({"urls": ["sticky=http://127.0.0.1"]}, "another arm is named"),
        ({"gpus": ["GPU-none"]}, "NVML shows no GPU"),
        ({"context_tokens": 256}, "too short"),
        ({"workloads": ["fleet"], "concurrencies": [9], "conversations": 4}, "more than the 4 conversations"),
    ],
)
def test_a_wrong_choice_is_refused_by_name(engines, options, message):
    with pytest.raises(BenchError, match=message):
        measure(engines[:1], **options)


def test_gpu_seconds_joules_and_cost_come_from_nvml(engines, monkeypatch):
    fake_nvml.install(monkeypatch, gpu := fake_nvml.FakeGpu("GPU-a"), fake_nvml.FakeGpu("GPU-b"))
    monkeypatch.setattr(gpu_meter, "LONGEST_PERIOD_S", 0.2)

    def work(_):
        gpu.sample(100, 50)
        gpu.energy_mj += 40_000

    engines[0].reply = work
    report = measure(engines[:1], gpus=["0"], arms=["sticky"], sizes={"rounds": 2}, gpu_hour_price=3600.0)
    figures = [means(report, name)["sticky"] for name in ("busy_s", "joules", "cost")]
    assert figures == pytest.approx([2 * 0.3, 2 * 40, 2 * 0.3])
    assert (report.setting.device, report.setting.hardware) == ("GPU", "1 x Fake GPU")


def test_among_several_models_none_is_guessed(engines):
    engines[0].adapters = ["other"]
    with pytest.raises(BenchError, match="several models"):
        measure(engines[:1])
    assert not engines[0].received
    assert measure(engines[:1], arguments=["other"], arms=["sticky"]).setting.model == "other"


def test_a_run_too_short_for_its_meter_is_played_again_from_a_cold_cache(engines):
    meter = KnownMeter()
    meter.resolves_calls, meter.needs_longer = False, lambda: len(engines[0].received) < 25
    requests = Requests(Arm("", [engines[0].url]), engines[0].model, 20, is_vllm=True)
    [workload] = synthetic.agent(source())
    run = Player(workload, SERIAL, requests, Instruments(meter=meter), str).play(1, 0, None)
    assert (run.usage, len(run.turns_s)) == (Usage(0.5, 100), 3)
    assert [sample.answer.cached_tokens for sample in run.samples if sample.round == 1] == [0, 0, 0]

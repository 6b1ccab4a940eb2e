"""The mixed day, other routers as arms, and the order in which arms and calls are played."""

import json
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from bench.errors import BenchError
from bench.measure.arms import Arm, Requests
from bench.measure.counters import Counters
from bench.measure.load import Load
from bench.measure.peers import PROGRAM_SCHEDULING, find_peers
from bench.measure.play import Instruments, Player
from bench.measure.probe import probe
from bench.measure.session import interleaved
from bench.measure.target import http_client
from bench.report.model import read_report
from bench.workloads import synthetic
from bench.workloads.mixed import KINDS, mixed_day
from bench.workloads.model import Call, Workload, text_message
from serving.flags import ExtraFlags
from tests.bench.benching import means, measure, source
from tests.fakes.engine import FakeEngine
from tests.fakes.template import encode
from tests.support.messages import assistant, prose, user


@pytest.fixture
def router(tmp_path):
    path = tmp_path / "router"
    path.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("fake_router.py")}" "$@"\n'
    )
    path.chmod(0o755)
    return path


def test_a_mixed_day_compares_warmline_with_a_peer_on_the_same_engines(sandbox, router):
    out = sandbox.folder / "out"
    arms = ["--smg", router, "--arm", "smg-sticky", "--arm", "warmline"]
    bench = sandbox.warmline("bench", "--mixed-day", "--conversations", 4, *arms, "--out", out)
    assert bench.wait() == 0, bench.stderr

    warmline, peer = read_report(out).results
    assert [(each.repeats, each.failed_calls, each.removed_share) for each in (warmline, peer)] == [
        (2, 0, 0),
        (1, 0, 0),
    ]
    ratios = {
        kind: warmline.figures(kind)["prefilled_tokens"].mean / peer.figures(kind)["prefilled_tokens"].mean
        for kind in KINDS
    }
    assert [kind for kind, ratio in ratios.items() if ratio < 0.55] == [
        "clock",
        "request id",
        "shuffled tools",
    ]
    text = " ".join(bench.stdout.split())
    assert text.startswith("Verdict: Mixed day")
    for said in ("% less prefill time", "moved a clock", "put shuffled tools back", "Removed: nothing."):
        assert said in text
    assert "Shuffled tools clients" in (out / "report.html").read_text()
    assert "Seconds waited per turn" in (out / "report.svg").read_text()
    # Two engines, and a new one in each of three runs. A repeat replaces the other.
    ports = [ExtraFlags(start["words"][1:]).value("--port") for start in sandbox.journal("start")]
    assert (len(ports), ports[2] == ports[3] != ports[4]) == (5, True)
    assert sandbox.processes() == []


def test_the_kinds_have_equal_parts_on_each_replica_of_a_router_that_deals_in_turn():
    day = mixed_day(synthetic.fleet(source())[0])
    assert Counter((day.kind(number), number % 2) for number in range(16)) == {
        (kind, replica): 2 for kind in KINDS for replica in (0, 1)
    }


def test_a_mixed_day_outgrows_the_caches_by_itself_and_its_kinds_add_up():
    with FakeEngine(kv_tokens=7000) as engine:
        [result] = measure(
            [engine], workloads=[], mixed_day=True, sizes={"rounds": 4, "result_tokens": 800}
        ).results
    assert result.floor_tokens > 2 * 7000
    assert result.load == Load(1, open=result.conversations)
    kinds = [each["prefill_s"].mean for each in result.per_kind.values()]
    assert sum(kinds) / len(KINDS) == pytest.approx(result.per_turn["prefill_s"].mean)


def test_answers_can_be_as_long_as_the_recorded_ones(engines, tmp_path):
    replies = [prose(90), prose(400)]
    messages = [each for reply in replies for each in (user("Go on."), assistant(reply))]
    (file := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    measure(engines[:1], workloads=[str(file)], replies=["short", "recorded"], arms=["sticky"])
    asked = [call.body["max_tokens"] for call in engines[0].received[-4:]]
    assert asked == [4, 4, *(len(encode(reply.strip())) for reply in replies)]


def played(engine, load, midway=None):
    """Three conversations of four calls. The first pauses longest."""

    def calls(number):
        pause_s = 0.003 if number == 0 else 0.001
        return (Call([text_message("user", f"{number}")], (), 1, pause_s * bool(n)) for n in range(4))

    requests = Requests(Arm("", [engine.url]), engine.model, 20, is_vllm=True)
    return Player(Workload("", "", calls), load, requests, Instruments(), str).play(3, 0, None, midway)


def test_open_conversations_take_turns_in_the_order_of_their_pauses(engines):
    order = [sample.conversation for sample in played(engines[0], Load(1, open=2)).samples]
    assert order == [0, 1, 1, 1, 0, 1, 2, 2, 2, 0, 2, 0]


@pytest.mark.parametrize("load", [Load(1, open=3), Load(3)])
def test_a_replica_is_replaced_after_half_of_the_calls_with_none_in_flight(engines, load):
    seen = []
    run = played(engines[0], load, lambda: seen.append(len(engines[0].received)))
    assert (seen, len(run.samples)) == ([6], 12)


@pytest.mark.parametrize(
    ("names", "repeats", "is_compared", "order"),
    [("abc", 3, True, "abcbcacab"), ("abc", 1, True, "abca"), ("a", 1, False, "a")],
)
def test_arms_take_turns_and_one_always_runs_twice_to_show_the_noise(names, repeats, is_compared, order):
    arms = [Arm(name, ()) for name in names]
    assert "".join(arm.name for arm in interleaved(arms, repeats, is_compared)) == order


def test_a_peer_that_schedules_is_told_the_larger_tier_and_listens_on_loopback(router, tmp_path):
    peers = {each.name: each for each in find_peers({"vllm-router": str(router)}, searches=False)}
    with FakeEngine(kv_tokens=2048, ram_tokens=8192) as engine, http_client() as http:
        served = probe(http, [engine.url], None, None)
        argv = peers[PROGRAM_SCHEDULING].plan(Counters(http, [engine.url]).replicas, tmp_path, served).argv
    values = dict(pairwise(argv))
    assert json.loads(values["--program-scheduling-config-json"])["token_capacity_per_dp_rank"] == 8192
    assert values["--host"] == values["--prometheus-host"] == "127.0.0.1"


def test_agents_are_sized_to_outgrow_the_larger_tier():
    with FakeEngine(kv_tokens=1000, ram_tokens=4000) as engine:
        report = measure([engine], workloads=["outgrowing"], sizes={"rounds": 2, "tool_time_s": 0.0})
    assert report.results[0].load == Load(12)
    assert 12 * means(report, "prefilled_tokens")["sticky"] > 2 * 4000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixed_day": True}, "needs many conversations"),
        ({"mixed_day": True, "faults": ["clock"]}, "leave --fault out"),
        ({"replies": ["recorded"]}, "only files of conversations"),
        ({"replace_replica": True}, "needs --workload fleet or a file"),
        ({"peer_paths": {"smg": "/no/such/smg"}}, "not an executable file"),
        ({"peer_paths": {"smg": "smg"}, "urls": ["http://127.0.0.1"]}, "start the router yourself"),
        ({"replace_replica": True, "urls": ["http://127.0.0.1"]}, "stops no engine of yours"),
    ],
)
def test_a_wrong_choice_is_refused_before_any_engine_starts(sandbox, monkeypatch, options, message):
    sandbox.adopt(monkeypatch)
    with pytest.raises(BenchError, match=message):
        measure(**options)
    assert not sandbox.journal("start")

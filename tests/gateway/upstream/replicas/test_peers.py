"""A replica that refuses what its peers serve, or decodes far more slowly."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from gateway.prompt.composer import Prompt
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.protocol.reply import Reply
from gateway.upstream.attempt import Attempt
from gateway.upstream.replicas.pace import Pace, compare
from gateway.upstream.replicas.pool import ReplicaPool
from gateway.upstream.replicas.refusals import Refusals
from tests.fakes.background import wait_until
from tests.gateway.test_failures import ERROR, answers
from tests.support.messages import user
from tests.support.talk import tool
from warmline.cli import app

TOOLS = [tool("read")]
REFUSES = "it refuses calls with `tools` that its peers serve"
SLOW = "it decodes far more slowly than its peers"


def listed(gateway, name):
    return [row[name] for row in gateway.http.get("/admin/replicas").json()["replicas"]]


def ask(gateway, calls, name="", **fields):
    """The statuses of that many new conversations, four at a time."""
    with ThreadPoolExecutor(4) as pool:
        return [*pool.map(lambda n: gateway.chat([user(f"{name}{n}")], **fields).status_code, range(calls))]


def test_one_that_refuses_tools_fails_no_call_is_named_and_keeps_the_other_calls(faulty, caplog):
    gateway, wrong, *_ = faulty(4, {"health_interval_s": 60})
    wrong.parses_tools = False
    assert set(ask(gateway, 40, tools=TOOLS)) == {200}
    assert len(wrong.received) <= 6
    assert [row["fault"] for row in gateway.loads()["replicas"]] == [REFUSES, None, None, None]
    assert REFUSES in CliRunner().invoke(app, ["replicas", "list", "--url", gateway.url]).stdout
    wait_until(lambda: f"replica {wrong.url} gets fewer calls: {REFUSES}" in caplog.text)
    wrong.received.clear()
    assert set(ask(gateway, 20, "plain")) == {200} and wrong.received
    assert set(listed(gateway, "state")) == {"up"}


def test_one_that_is_mended_gets_such_calls_again(faulty):
    gateway, wrong, _ = faulty(2, {"health_interval_s": 0.05})
    wrong.parses_tools = False
    wait_until(lambda: set(ask(gateway, 4, tools=TOOLS)) == {200} and listed(gateway, "fault")[0] == REFUSES)
    wrong.parses_tools = True
    wait_until(lambda: ask(gateway, 4, "later", tools=TOOLS) and listed(gateway, "fault") == [None, None])


def test_a_bad_request_gets_its_400_from_two_replicas_and_counts_against_none(faulty):
    gateway, *engines = faulty(4)
    for number in range(12):
        error = gateway.chat([user(f"{number}")], continue_final_message=True, stream=number % 2 == 0).json()[
            "error"
        ]
        assert error["code"] is None and "Cannot set both" in error["message"]
    assert sum(len(engine.received) for engine in engines) == 24
    assert set(listed(gateway, "fault")) == {None} and all(gateway.replicas_up())


def test_a_refusal_stands_if_no_peer_can_answer(faulty):
    gateway, wrong, failing = faulty(2)
    wrong.parses_tools, failing.fault = False, answers(500, ERROR)
    assert "tool choice requires" in gateway.chat([user("hi")], tools=TOOLS).json()["error"]["message"]


def test_one_that_is_far_too_slow_gets_no_calls_unless_most_are():
    pool = ReplicaPool(2)
    pool.set_servers(dict.fromkeys("abc", False))
    pool["a"].pace.slowness, pool["b"].pace.slowness = 30, 5
    assert pool.suited_to(frozenset(), [*"abc"], 0) == [*"bc"]
    pool["b"].pace.slowness = 30
    assert pool.suited_to(frozenset(), [*"abc"], 0) == [*"abc"]


def test_only_what_all_of_its_refusals_share_is_kept_from_it():
    refusals, tools, seed = Refusals(), frozenset({"tools"}), frozenset({"seed"})
    for features in (tools | seed, tools, tools):
        assert not refusals.fault
        refusals.served(seed)
        refusals.blamed(features, 2, 0)
    assert [refusals.rests_from(each, 1) for each in (tools, tools | seed, seed)] == [True, True, False]
    assert not refusals.rests_from(tools, 60) and refusals.fault == REFUSES


@pytest.mark.parametrize(
    ("token_ms", "slowness"),
    [
        ([[20] * 3, [20] * 3, [20] * 3, [600] * 3], [1, 1, 1, 30]),
        ([[20], [600] * 3], [1, 30]),
        ([[20] * 3, [60] * 3], [1, 1]),
        ([[600] * 3, [600] * 3], [1, 1]),
        ([[20] * 3, [600] * 2], [1, 1]),
        ([[20] * 3, [600, 20, 600, 600]], [1, 1]),
        ([[2] * 3, [20] * 3, [20] * 3], [1, 1, 1]),
        ([[0.1] * 3, [3] * 3], [1, 1]),
        ([[], [600] * 3], [1, 1]),
    ],
)
def test_slowness(token_ms, slowness):
    paces = [Pace(samples={f"{n}": ms / 1000 for n, ms in enumerate(each)}) for each in token_ms]
    compare(paces)
    assert [pace.slowness for pace in paces] == pytest.approx(slowness)


@pytest.mark.parametrize(
    ("hidden_tokens", "output_s", "prompt_tokens", "token_s"),
    [
        pytest.param(0, 1.0, 100, 2 / 100, id="shown as it is written"),
        pytest.param(4096, 2.999, 100, 3 / 101, id="held back until its end"),
        pytest.param(4096, 2.999, 100_000, None, id="held back, after a long prefill"),
    ],
)
def test_a_stream_that_a_parser_holds_back_is_not_taken_for_fast(
    hidden_tokens, output_s, prompt_tokens, token_s
):
    prompt, reply = Prompt(prompt_tokens, PromptFingerprint("m")), Reply("messages")
    reply.output_tokens = 101
    times = {"started_s": 0.0, "output_s": output_s, "ended_s": 3.0}
    attempt = Attempt("a", prompt, reply, True, **times, hidden_tokens=hidden_tokens, is_timed=True)
    assert attempt.token_s == pytest.approx(token_s)


@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_one_loses_weight_and_regains_it_with_no_clients_call(faulty, stream):
    gateway, slow, *_ = faulty(3, {"health_interval_s": 0.1}, token_s=0.001, reply="word " * 7 + "end")
    slow.token_s, names = 0.06, iter(range(1000))
    wait_until(
        lambda: ask(gateway, 4, f"{next(names)} ", stream=stream) and listed(gateway, "fault")[0] == SLOW
    )
    assert listed(gateway, "weight")[0] <= 0.25
    slow.token_s = 0.001
    wait_until(lambda: (listed(gateway, "weight")[0], listed(gateway, "fault")[0]) == (1, None))

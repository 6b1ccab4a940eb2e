"""Every call has its row in the ledger, however it ends."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from gateway.store.ledger_tables import calls
from gateway.upstream.replicas.decode_rate import DecodeRate
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, tool_round, user
from tests.support.talk import TOOLS, Talk, calling, tool

ENDLESS = {"model": MODEL, "stream": True, "ignore_eos": True, "max_tokens": 50_000}


def test_a_stream_stopped_mid_answer_is_counted_from_the_engines_running_usage(start):
    gateway, engine = start(token_s=0.01)
    talk = Talk(gateway).after(1)
    body = ENDLESS | {"messages": [*talk.messages, user("Go on.")]}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        assert all(next(lines).startswith("data: ") and not next(lines) for _ in range(10))
    [row], call = gateway.rows(1, outcome="stopped"), engine.received[-1]
    assert (row.input_tokens, row.cached_tokens, row.estimated) == (
        call.prompt_tokens,
        call.cached_tokens,
        False,
    )
    assert row.output_tokens >= 9 and row.cached_tokens > 0


@contextmanager
def leaving(gateway, body):
    """Send a call, and hang up at the block's end."""
    request = gateway.http.build_request("POST", "/v1/chat/completions", json=body)
    head = f"POST {request.url.path} HTTP/1.1\r\nhost: 127.0.0.1\r\n"
    head += f"content-length: {len(request.content)}\r\n\r\n"
    with socket.create_connection((request.url.host, request.url.port)) as client:
        client.sendall(head.encode() + request.content)
        yield


def test_a_whole_answer_that_is_abandoned_is_charged_at_the_replicas_rate_up_to_its_limit(start):
    gateway, engine = start()
    rate = gateway.app._fleet.replicas[engine.url].decode_rate
    engine.script.append(lambda _: asyncio.sleep(60))
    with leaving(gateway, {"model": MODEL, "messages": [user("Go on.")], "max_tokens": 4800, "n": 2}):
        wait_until(lambda: engine.received)
        engine.metrics.generated.inc(10**12)
        wait_until(lambda: rate.tokens_per_s > 10**9)
    [row] = gateway.rows(1, outcome="stopped")
    assert (row.output_tokens, row.estimated) == (9600, True)


@pytest.mark.parametrize(
    ("readings", "tokens_per_s"),
    [
        pytest.param([(500, 0), (500, 0)], 20, id="unknown"),
        pytest.param([(0, 4), (400, 4), (800, 4)], 50, id="shared by its calls"),
        pytest.param([(0, 4), (400, 4), (0, 0), (0, 0)], 50, id="restarted, then idle"),
        pytest.param([(0, 0), (60, 0)], 30, id="short calls between readings"),
        pytest.param([(500, 1), (500, 1)], 0, id="still prefilling"),
    ],
)
def test_a_replicas_rate_is_for_each_call(readings, tokens_per_s):
    rate = DecodeRate()
    for number, (generated_tokens, busy_calls) in enumerate(readings):
        rate.counted(generated_tokens, busy_calls, 2.0 * number)
    assert rate.tokens_per_s == pytest.approx(tokens_per_s)


def test_a_call_stopped_before_any_usage_is_estimated(start):
    gateway, engine = start()
    talk = Talk(gateway).after(2)
    engine.script.append(lambda _: asyncio.sleep(60))
    body = {"model": MODEL, "messages": [*talk.messages, user(prose(900))], "stream": True}
    with leaving(gateway, body):
        wait_until(lambda: len(engine.received) == 3)
    [row] = gateway.rows(1, outcome="stopped")
    assert (row.estimated, row.output_tokens, row.cause) == (True, 0, None)
    assert row.input_tokens == pytest.approx(len(engine.prompt_ids(body)), rel=0.03)
    assert row.cached_tokens == engine.received[1].prompt_tokens // 16 * 16


def test_a_stream_that_outlasts_the_shutdown_has_its_row(running, tmp_path):
    engine, pool = running(FakeEngine(token_s=0.01)), running(ThreadPoolExecutor())

    body, lines = ENDLESS | {"messages": [user("Go on.")]}, []

    def stream(url):
        with (
            suppress(httpx.TransportError),
            httpx.stream("POST", url, json=body, trust_env=False, timeout=60) as got,
        ):
            for line in got.iter_lines():
                lines.append(line)

    with RunningGateway([engine.url], tmp_path) as gateway:
        pool.submit(stream, f"{gateway.wait_for_replicas().url}/v1/chat/completions")
        wait_until(lambda: lines)
    with gateway.app.ledger.database.connect() as connection:
        [row] = connection.execute(calls.select())
    assert row.outcome == "shutting_down" and row.output_tokens > 0


def test_refusals_have_rows_with_no_tokens(start):
    gateway, _ = start()
    responses = [
        gateway.chat([]),
        gateway.chat([user("a")], model="none"),
        gateway.chat([user("a")], continue_final_message=True),
    ]
    rows = [gateway.row_of(response) for response in responses]
    assert [(row.outcome, row.input_tokens, row.cause) for row in rows] == [
        (outcome, 0, None) for outcome in ("invalid_value", "model_not_found", "400")
    ]


def test_a_row_tells_turn_round_and_what_was_removed(start):
    gateway, _ = start(
        context_tokens=8192, reply=lambda body: calling(path="a") if len(body["messages"]) < 6 else None
    )
    talk = Talk(gateway, tools=TOOLS, headers={"x-session-id": "named"}).after(1)
    talk.answer_calls(prose(50_000)), talk.answer_calls(), talk.ask()
    talk.say(user("And?"), *tool_round("done"))
    rows = gateway.rows(5)
    assert [(row.turn, row.round) for row in rows] == [(1, 1), (1, 2), (1, 3), (2, 1), (3, 2)]
    assert len({(row.conversation, row.name, row.head, row.head_tokens) for row in rows}) == 1
    assert rows[0].name == "named" and rows[0].capped_tokens == 0 < 2000 < rows[1].capped_tokens
    assert rows[1].sent_chars - rows[0].sent_chars == pytest.approx(50_000, abs=30)


def test_transcripts_hold_what_the_client_sent(start):
    gateway, _ = start(context_tokens=8192, settings={"transcripts": True}, reply=calling(path="a"))
    talk = Talk(gateway, f"<volatile>mood</volatile>{prose(100)}", tools=TOOLS).after(1)
    row = gateway.row_of(talk.answer_calls(prose(20_000)))
    kept = gateway.http.get("/admin/transcript", params={"conversation": row.conversation}).json()
    assert (kept["tools"], kept["messages"][:-1]) == (TOOLS, talk.messages[:-1])
    assert kept["messages"][-1]["tool_calls"] == talk.messages[-1]["tool_calls"]


def test_without_transcripts_no_file_holds_text(running, tmp_path):
    with RunningGateway([running(FakeEngine(reply=calling(zebra="zebra", a=1))).url], tmp_path) as gateway:
        talk = Talk(gateway.wait_for_replicas(), "zebra 08:15:00", tools=[tool("zebra", "zebra", "a")])
        talk.say(user("zebra")), talk.answer_calls("zebra")
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert talk.responses[0].headers["x-warmline-conversation"].encode() in kept and b"zebra" not in kept


@pytest.mark.parametrize("name", ["plain-1", "team/42", "équipe 東京"])
def test_a_conversation_is_found_by_the_name_that_its_client_gave(start, name):
    gateway, _ = start()
    for naming in ({"headers": {"x-session-id": name.encode()}}, {"prompt_cache_key": name}):
        gateway.row_of(Talk(gateway, **naming).ask())
    assert gateway.http.get("/admin/explain", params={"conversation": name}).json()["matches"] == 2

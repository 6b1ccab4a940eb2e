import gc
import json
import resource
import select
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import IncompleteRead
from itertools import product

import pytest
from aiohttp import web

from gateway.http.connection import MAX_HEAD_BYTES, MAX_PIPELINED
from gateway.protocol.jsontext import MAX_VALUES
from gateway.protocol.request import MAX_COUNTS, MAX_FIELDS
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, event
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.providers import FakeAnthropic, FakeOpenAI, hosting
from tests.support.sockets import (
    CHAT,
    DIALECTS,
    MESSAGES,
    PROMPT_PATHS,
    RESPONSES,
    connect,
    head,
    is_closed,
    refusal_on,
    request_for,
    response_on,
    whole,
)

BODY_PATHS = (*PROMPT_PATHS, "/admin/replicas/add")
HEALTH = b"GET /health HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with FakeEngine() as engine, RunningGateway([engine.url], tmp_path_factory.mktemp("data")) as gateway:
        yield gateway.wait_for_replicas()


def refusal_of(response):
    body = response.json()
    assert (body.get("type") == "error") == response.url.path.startswith(MESSAGES), body
    return response.status_code, body["error"]["code"]


def holds(gateway):
    inflight = gateway.app.inflight
    return inflight.requests.total, inflight.body_bytes.total


@pytest.mark.parametrize("path", PROMPT_PATHS)
def test_json_past_a_limit_is_refused_by_name(gateway, path):
    cases = {
        f"{MAX_VALUES:,} values": request_for(path, extra=[0] * MAX_VALUES),
        f"limit of {MAX_FIELDS:,}": request_for(path, **{str(n): 0 for n in range(MAX_FIELDS)}),
    }
    if "prompt" not in request_for(path):
        tools = [{"function": {"name": "f"}}] * (MAX_COUNTS["tools"] + 1)
        cases["5,001 entries"] = request_for(path, tools=tools)
        cases["50,001 entries"] = request_for(path, [{}] * (MAX_COUNTS["messages"] + 1))
    for cause, body in cases.items():
        response = gateway.http.post(path, json=body)
        assert refusal_of(response) == (413, "request_too_large")
        assert cause in response.text
    nested = gateway.http.post(path, content=b'{"a":' * 200_000)
    assert refusal_of(nested) == (400, "invalid_json")
    with connect(gateway.url, head(path, 2**25 + 1)) as sock:
        assert refusal_on(sock, path) == (413, "request_too_large")
    wait_until(lambda: holds(gateway) == (0, 0))


def test_commas_and_brackets_in_text_are_not_values(gateway):
    body = request_for(CHAT, metadata={"table": '1,"2",[{\\' * MAX_VALUES})
    assert gateway.http.post(CHAT, json=body).status_code == 200


@pytest.mark.parametrize("path", DIALECTS)
def test_no_depth_of_nesting_gets_a_500(gateway, path):
    schema = {"name": "f", "parameters": {"a": "NESTED"}, "input_schema": {"a": "NESTED"}}
    tool = {CHAT: {"type": "function", "function": schema}, RESPONSES: {"type": "function", **schema}}
    message = user("hi") | {"extra": "NESTED"}
    text = json.dumps(request_for(path, [message], tools=[tool.get(path, schema)]))
    for depth in (200, 400, 600, *range(930, 1000, 7)):
        body = text.replace('"NESTED"', "[" * depth + "]" * depth)
        counted = path + {CHAT: "", RESPONSES: "/input_tokens", MESSAGES: "/count_tokens"}[path]
        response = gateway.http.post(path if depth < 900 else counted, content=body)
        assert response.status_code in ((200,) if depth == 200 else (200, 400)), response.text


@pytest.mark.parametrize("path", [CHAT, MESSAGES, "/health"])
@pytest.mark.parametrize(
    "rest",
    [
        b" HTTP/1.1\r\nx: " + b"a" * MAX_HEAD_BYTES + b"\r\n\r\n",
        b" HTTP/1.1\r\nx: " + b"a" * 2**21,
        b" HTTP/1.1\r\n" + b"a:b\r\n" * 2**16,
        b"?" + b"a" * 2**21,
    ],
    ids=["whole", "endless value", "endless headers", "endless target"],
)
def test_a_head_over_the_limit(gateway, path, rest):
    with connect(gateway.url, b"POST " + path.encode() + rest) as sock:
        assert refusal_on(sock, path) == (431, "request_too_large")


def test_a_head_just_under_the_limit_with_a_long_body(gateway):
    sent = whole(CHAT, request_for(CHAT, extra="a" * 2**18), "x: " + "a" * (MAX_HEAD_BYTES - 200))
    with connect(gateway.url, sent) as sock:
        assert response_on(sock).status == 200


@pytest.mark.parametrize(
    ("sent", "refusal"),
    [
        (b"\x16\x03\x01 hello", (400, "invalid_http")),
        (b"GET http://[ HTTP/1.1\r\n\r\n", (400, "invalid_http")),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", (400, "invalid_http")),
        (head(CHAT, None) + b"zz\r\n", (400, "invalid_http")),
    ],
    ids=["tls", "target", "tunnel", "chunk size"],
)
def test_what_is_not_http_is_told_so(gateway, sent, refusal):
    with connect(gateway.url, sent) as sock:
        assert refusal_on(sock, CHAT) == refusal


def test_endless_trailers_are_refused(gateway):
    before = len(gateway.rows(outcome="request_too_large"))
    with connect(gateway.url, head(CHAT, None) + b"0\r\n") as sock:
        with suppress(ConnectionError):
            sock.sendall(b"a:b\r\n" * 200_000)
        assert gateway.rows(before + 1, outcome="request_too_large")


def test_pipelined_requests_are_answered_up_to_the_limit(gateway):
    last = HEALTH.replace(b"\r\n\r\n", b"\r\nconnection: close\r\n\r\n")
    with connect(gateway.url, HEALTH * (MAX_PIPELINED - 1) + last) as sock:
        assert sock.makefile("rb").read().count(b"200 OK") == MAX_PIPELINED
    with connect(gateway.url, HEALTH * 1000) as sock, suppress(ConnectionResetError):
        assert sock.makefile("rb").read() == b""


def test_slow_clients_are_refused_and_a_steady_one_is_not(start):
    gateway, _ = start(settings={"client_timeout_s": 1})

    def drip(path, opening, piece):
        with connect(gateway.url, opening) as sock:
            while not select.select([sock], [], [], 0.3)[0]:
                sock.sendall(piece)
            return refusal_on(sock, path)

    def steady():
        sent = whole(CHAT, request_for(CHAT, extra="a" * 60_000))
        with connect(gateway.url) as sock:
            for at in range(0, len(sent), 4000):
                sock.sendall(sent[at : at + 4000])
                time.sleep(0.2)
            return response_on(sock).status

    with ThreadPoolExecutor(32) as pool, connect(gateway.url) as silent:
        slow = [pool.submit(drip, path, head(path, 9000)[:-2] + b"x: ", b"a") for path in DIALECTS]
        slow += [pool.submit(drip, path, head(path, 9000), b"") for path in BODY_PATHS]
        slow += [pool.submit(drip, MESSAGES, head(MESSAGES, 9000), b" ")]
        assert steady() == 200
        assert {each.result() for each in slow} == {(408, "request_timeout")}
        assert is_closed(silent)
    assert len(gateway.rows(5, outcome="request_timeout")) == 5
    wait_until(lambda: holds(gateway) == (0, 0))


def test_a_full_gateway_refuses_in_each_dialect_and_still_serves_other_tenants(start, running):
    keys = {name: {"authorization": f"Bearer {name * 20}"} for name in "ab"}
    gateway, _ = start(settings={"max_open_requests": 8, "keys": [f"a:{'a' * 20}:admin", f"b:{'b' * 20}"]})
    sent = head(CHAT, 100, f"x-api-key: {'a' * 20}")
    socks = [running(connect(gateway.url, sent)) for _ in range(8)]
    wait_until(lambda: holds(gateway) == (8, 0))
    for path in (*BODY_PATHS, "/v1/responses/compact"):
        response = gateway.http.post(path, json=request_for(path), headers=keys["a"])
        assert refusal_of(response) == (429, "overloaded") and response.headers["retry-after"] == "1"
    assert len(gateway.rows(4, outcome="overloaded")) == 4
    assert all(gateway.http.get(p, headers=keys["a"]).is_success for p in ("/health", "/ready", "/metrics"))
    assert gateway.chat([user("hi")], keys["b"]).is_success
    socks[0].close()
    wait_until(lambda: holds(gateway) == (7, 0))
    assert gateway.chat([user("hi")], keys["a"]).is_success


def test_bodies_share_a_limit_that_short_calls_pass(start, running):
    gateway, _ = start(settings={"max_body_mb": 1, "max_open_mb": 2})
    long = request_for(RESPONSES, [user("word " * 5000)])
    stored = gateway.http.post(RESPONSES, json=long).json()["id"]
    socks = [running(connect(gateway.url, head(CHAT, 2**20))) for _ in range(3)]
    wait_until(lambda: holds(gateway) == (3, 0))
    for sock in socks[:2]:
        sock.sendall(b" " * (2**20 - 1))
    wait_until(lambda: holds(gateway) == (3, 2**21 - 2))
    # The reserve is for those who hold little, and this tenant holds all.
    socks[2].sendall(b" " * 20_000)
    assert refusal_on(socks[2], CHAT) == (429, "overloaded")
    with connect(gateway.url, head(MESSAGES, 20_000)) as announced:
        assert refusal_on(announced, MESSAGES) == (429, "overloaded")
    follow_up = request_for(RESPONSES, previous_response_id=stored)
    assert refusal_of(gateway.http.post(RESPONSES, json=follow_up)) == (429, "overloaded")
    assert gateway.chat([user("hi")]).is_success
    socks[0].close()
    wait_until(lambda: holds(gateway) == (1, 2**20 - 1))
    assert gateway.http.post(RESPONSES, json=follow_up).is_success


@pytest.mark.parametrize("path", DIALECTS)
def test_a_refused_calls_body_is_freed_without_the_collector(gateway, path):
    def held_bytes():
        return sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > 400_000)

    faults = ({"model": "other"}, {"temperature": "hot"}, {"max_tokens": "many"})
    requests = [whole(path, request_for(path, padding="a" * 500_000, **fault)) for fault in faults]
    gc.disable()
    tracemalloc.start()
    try:
        for sent in requests:
            with connect(gateway.url, sent) as sock:
                assert refusal_on(sock, path)[0] in (400, 404)
        wait_until(lambda: not held_bytes(), timeout_s=10)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_idle_connections_make_way_for_new_ones(start, running):
    gateway, _ = start(settings={"max_open_requests": 2})
    sent = whole(CHAT, request_for(CHAT))
    busy = running(connect(gateway.url, sent[:-1]))
    wait_until(lambda: holds(gateway) == (1, 0))
    idle = [running(connect(gateway.url)) for _ in range(100)]
    assert is_closed(idle[0])
    with connect(gateway.url, HEALTH) as probe:
        assert response_on(probe).status == 200
    busy.sendall(sent[-1:])
    assert response_on(busy).status == 200


class Flood:
    """Handlers that stream as fast as they are let, up to far more than any buffer holds."""

    MAX_BYTES = 2**26

    def __init__(self):
        self.sent_bytes, self.open_calls = [], 0

    async def __call__(self, request, *_):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        text, call = "a" * 32_000, len(self.sent_bytes)
        self.sent_bytes.append(0)
        piece = {"choices": [{"index": 0, "delta": {"content": text}}]}
        if request.path == MESSAGES:
            piece = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
        self.open_calls += 1
        try:
            while self.sent_bytes[call] < self.MAX_BYTES:
                await response.write(event(piece))
                self.sent_bytes[call] += len(text)
        finally:
            self.open_calls -= 1
        return response


def test_a_stalled_reader_holds_back_its_upstream_and_is_dropped(start, running):
    flood, providers = Flood(), {"openai": running(FakeOpenAI()), "anthropic": running(FakeAnthropic())}
    hosted = {name: hosting(provider) for name, provider in providers.items()}
    gateway, engine = start(settings={"client_timeout_s": 1, "hosted": hosted})
    for provider in providers.values():
        provider._stream = flood
    engine.script += [flood] * len(DIALECTS)
    cases = list(product(DIALECTS, (MODEL, *providers)))
    for path, model in cases:
        running(connect(gateway.url, whole(path, request_for(path, model=model, stream=True))))
    wait_until(lambda: len(flood.sent_bytes) == len(cases))
    assert gateway.chat([user("hi")]).is_success
    assert len(gateway.rows(len(cases), outcome="stopped")) == len(cases)
    wait_until(lambda: not flood.open_calls and holds(gateway) == (0, 0))
    # What was sent is in the kernel's buffers, which can hold some megabytes each.
    assert max(flood.sent_bytes) < Flood.MAX_BYTES / 2


def test_whole_answers_that_are_not_read_share_a_limit(start, running):
    gateway, engine = start(settings={"max_body_mb": 1, "max_open_mb": 13})
    answer = json.dumps({"choices": [{"message": {"content": "a"}}], "padding": "a" * 12 * 2**20}).encode()

    async def long_answer(_):
        return web.Response(body=answer)

    engine.script += [long_answer] * 2
    socks = [running(connect(gateway.url, whole(CHAT, request_for(CHAT)))) for _ in range(2)]
    gateway.rows(2)
    connections = gateway._server.server_state.connections
    wait_until(lambda: sum(bool(each.transport.get_write_buffer_size()) for each in connections.copy()) == 1)
    read = []
    for sock in socks:
        with suppress(IncompleteRead, ConnectionResetError):
            read.append(response_on(sock).read())
    assert read == [answer]


def test_a_request_that_offers_http_2_keeps_its_body(gateway):
    """Java's client does so by default."""
    offer = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAA")
    with connect(gateway.url) as sock:
        for text in ("hi", "word " * 50_000):
            sock.sendall(whole(CHAT, request_for(CHAT, [user(text)]), *offer))
            assert "choices" in json.load(response_on(sock))


def test_a_client_that_leaves_behind_a_pipelined_request_stops_its_call(start):
    gateway, engine = start(token_s=0.02, reply="word " * 2000)
    sent = whole(CHAT, request_for(CHAT, stream=True, max_tokens=2000)) + HEALTH
    with connect(gateway.url, sent) as sock:
        sock.recv(1)
    assert gateway.rows(1)[0].outcome == "stopped"
    wait_until(lambda: engine.received[0].aborted)


@pytest.mark.parametrize(("hard", "expected"), [(4000, "1000 3570"), (1620, "400 1620")])
def test_the_limit_on_files_is_raised_or_the_limit_on_requests_lowered(hard, expected):
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < hard:
        pytest.skip("this process may not open so many files")
    code = (
        f"from resource import *; setrlimit(RLIMIT_NOFILE, (256, {hard}));"
        "from gateway.http.descriptors import make_room_for;"
        "print(make_room_for(1000), getrlimit(RLIMIT_NOFILE)[0])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == expected
    assert ("ulimit" in result.stderr) == (hard == 1620)

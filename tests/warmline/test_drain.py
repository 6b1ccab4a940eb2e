"""SIGTERM to a real gateway process."""

import signal
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress

import httpx

from gateway.store.ledger_tables import calls
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, event
from tests.fakes.template import MODEL
from tests.gateway.test_failures import saying, streams
from tests.support.messages import user

BODY = {"model": MODEL, "messages": [user("hi")], "stream": True}
ENDING = event({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}) + b"data: [DONE]\n\n"


def test_it_finishes_streams_ends_those_that_outlast_the_drain_and_flushes_the_ledger(sandbox):
    sandbox.environment["WARMLINE_DRAIN_S"] = "4"
    data, finish, never = sandbox.folder / "data", threading.Event(), threading.Event()
    with ExitStack() as stack:
        engine = stack.enter_context(FakeEngine())
        stack.callback(never.set)
        http = stack.enter_context(httpx.Client(base_url=sandbox.url, timeout=60, trust_env=False))
        gateway = sandbox.warmline(
            "gateway", "--replica", engine.url, "--port", sandbox.port, "--data-dir", data
        )

        def readiness():
            with suppress(httpx.ConnectError):
                return http.get("/ready").status_code

        wait_until(lambda: readiness() == 200, timeout_s=200)
        engine.script.extend(
            streams(saying(content="Half"), then=ENDING, after=end) for end in (finish, never)
        )
        short, long = (
            stack.enter_context(http.stream("POST", "/v1/chat/completions", json=BODY)) for _ in "ab"
        )

        gateway.signal(signal.SIGTERM)
        wait_until(lambda: readiness() == 503)
        assert http.get("/health").is_success
        late = http.post("/v1/chat/completions", json=BODY)
        assert (late.status_code, late.headers["retry-after"]) == (503, "1")
        finish.set()
        assert short.read().endswith(b"data: [DONE]\n\n")
        assert long.read().endswith(b'"code":"shutting_down"}}\n\n')
        assert gateway.wait() in (0, -signal.SIGTERM)

    assert "Traceback" not in gateway.stderr
    with closing(sqlite3.connect(data / "warmline.db")) as ledger:
        outcomes = sorted(outcome for (outcome,) in ledger.execute(f"select outcome from {calls.name}"))
    assert outcomes == ["ok", "shutting_down", "shutting_down"]

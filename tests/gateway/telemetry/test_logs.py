import contextvars
import json
import logging
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from gateway.telemetry.context import enter_request
from gateway.telemetry.logs import JsonFormatter, TextFormatter
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.serving.sandbox import sandbox  # noqa: F401
from tests.support.messages import user

KEY, ODD = "app-0123456789abcdef", 'a "b"\n\x1b[2J\u2028'


@pytest.mark.parametrize("formatter", [JsonFormatter(), TextFormatter()])
def test_odd_text_stays_on_its_line(formatter):
    def line():
        enter_request("ours", "/", {"x-request-id": ODD + "x" * 5000})
        return formatter.format(logging.makeLogRecord({"msg": ODD + ".", "levelname": "INFO"}))

    text = contextvars.copy_context().run(line)
    assert text.isprintable() and "ours" in text and len(text) < 500


def test_whatever_a_process_says_is_json_and_quotes_no_data():
    code = """
import asyncio, logging, threading, warnings
from gateway.telemetry.logs import configure_logs
configure_logs("auto")
def fail(text="pri" + "vate"):
    try:
        {}[text]
    except KeyError as error:
        raise ExceptionGroup(text, [ValueError(text)]) from error
async def main():
    asyncio.get_running_loop().call_soon(fail, "pri" + "vate")
    await asyncio.sleep(0)
warnings.warn("careful")
logging.getLogger("huggingface_hub.x").warning("slow")
asyncio.run(main())
thread = threading.Thread(target=fail)
thread.start()
thread.join()
fail()
"""
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    lines = [json.loads(line) for line in stderr.splitlines()]
    assert [line["level"] for line in lines] == ["warning", "warning", "error", "critical", "critical"]
    for line in lines[2:]:
        assert all(word in line["exception"] for word in ("KeyError", "ValueError", "in fail"))
    assert "private" not in stderr


def test_the_gateway_logs_json_with_request_ids(sandbox, running):  # noqa: F811
    engine = running(FakeEngine(reply="private answer"))
    sandbox.environment |= {"WARMLINE_KEYS": f"app:{KEY}"}
    words = ["--replica", engine.url, "--port", sandbox.port, "--data-dir", sandbox.folder / "data"]
    gateway = sandbox.warmline("gateway", *words)
    gateway.wait_for("listening")
    http = running(httpx.Client(base_url=sandbox.url, trust_env=False, timeout=60))
    wait_until(lambda: http.get("/ready").is_success, 120)

    body = {"model": MODEL, "messages": [user("private question")], "stream": True}
    answer = http.post("/v1/chat/completions", json=body, headers={"x-api-key": KEY, "x-request-id": 'a "b"'})
    others = [http.get(path, headers={"x-api-key": KEY}) for path in ("/health", "/v1/x", "/v1/models")]
    others.append(http.get("/v1/models", headers={"x-api-key": KEY + "x"}))
    assert len({response.headers["x-request-id"] for response in [answer, *others]}) == 5
    with socket.create_connection(("127.0.0.1", sandbox.port)) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        client.recv(1)
    gateway.signal(signal.SIGTERM)
    gateway.wait()

    lines = [json.loads(line) for line in gateway.stderr.splitlines()]
    [call] = [line for line in lines if line["logger"] == "gateway.calls"]
    assert (call["request_id"], call["client_request_id"]) == (answer.headers["x-request-id"], 'a "b"')
    assert (call["tenant"], call["outcome"], call["output_tokens"]) == ("app", "ok", 2)
    assert "private" not in gateway.stderr and KEY not in gateway.stderr

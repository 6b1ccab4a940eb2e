"""The engine as a process."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.contract.client import COMPLETIONS, EngineClient
from tests.fakes.background import free_port, wait_until


@pytest.fixture
def start(tiny_folder):
    stack = ExitStack()

    def started(*flags):
        port = free_port()
        argv = [sys.executable, "-m", "serving.cpu", tiny_folder, "--port", str(port), *flags]
        process = stack.enter_context(subprocess.Popen(argv, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        assert "for trying and testing" in process.stderr.readline()
        return process, stack.enter_context(EngineClient(f"http://127.0.0.1:{port}", tiny_folder))

    with stack:
        yield started


@pytest.mark.parametrize(
    ("number", "drain_s", "max_tokens", "reason"),
    [(signal.SIGTERM, 300, 300, "length"), (signal.SIGINT, 0, 8000, "abort")],
    ids=["drained", "aborted"],
)
def test_a_signal_gives_a_call_the_shutdown_timeout_to_end(start, number, drain_s, max_tokens, reason):
    process, client = start("--shutdown-timeout", str(drain_s))
    wait_until(client.is_healthy, timeout_s=300)
    body = client.body(COMPLETIONS, max_tokens=max_tokens, stream=True)
    with client.stream("POST", COMPLETIONS, json=body) as response:
        events = filter(None, response.iter_lines())
        next(events)
        process.send_signal(number)
        *_, last, done = events
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == reason
    assert done == "data: [DONE]"
    assert process.wait(timeout=60) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_an_engine_that_is_still_loading(start, number):
    process, _ = start()
    process.send_signal(number)
    assert process.wait(timeout=60) == 0

"""`warmline up` with the real gateway and a fake vLLM."""

import json
import os
import shlex
import signal
import socket
import subprocess

import httpx

from tests.fakes.background import wait_until

READY = "Warmline is ready"


def post_the_suggested_request(up):
    [curl] = [part for part in up.stdout.split("\n\n") if "curl" in part]
    _, url, *_, body = shlex.split(curl.replace("\\\n", ""))
    return httpx.post(url, json=json.loads(body), trust_env=False)


def test_with_keys_the_suggested_commands_work_as_printed(sandbox):
    assert sandbox.warmline("keys", "create", "app", "--data-dir", sandbox.folder / "data").wait() == 0
    up = sandbox.up("--replicas", 2)
    up.wait_for(READY)
    assert httpx.get(f"{sandbox.url}/v1/models", trust_env=False).status_code == 401
    [commands] = [part for part in up.stdout.split("\n\n") if "curl" in part]
    environment = sandbox.environment | {"no_proxy": "127.0.0.1"}
    answer = subprocess.run(["sh", "-ec", commands], env=environment, capture_output=True, check=True)
    assert json.loads(answer.stdout)["choices"][0]["message"]["content"]
    up.wait_for(" INFO call ")


def test_an_open_address_is_refused_before_any_engine_starts(sandbox):
    up = sandbox.up("--host", "0.0.0.0")
    assert up.wait() == 2
    assert "warmline keys create" in up.stderr
    assert sandbox.journal("help", "start") == []


def test_sighup_reaches_the_gateway_and_sigterm_stops_everything(sandbox, tmp_path):
    (config := tmp_path / "settings.yaml").write_text("policy: chat\n")
    up = sandbox.up("--config", str(config))
    up.wait_for(READY)
    up.signal(signal.SIGHUP)
    up.wait_for(f"reloaded {config}, which changes nothing")
    up.signal(signal.SIGTERM)
    assert up.wait() == 0
    assert sandbox.processes() == []


def test_kill_9_leaves_nothing_behind(sandbox):
    up = sandbox.up()
    up.wait_for(READY)
    up.signal(signal.SIGKILL)
    up.wait()
    wait_until(lambda: not sandbox.processes())


def test_ctrl_c_while_an_engine_loads(sandbox):
    up = sandbox.up("--fault", "hang")
    wait_until(lambda: sandbox.journal("start"))
    up.signal(signal.SIGINT)
    up.wait()
    assert sandbox.processes() == []
    assert READY not in up.stdout
    assert "Traceback" not in up.stderr


def test_a_second_ctrl_c_kills_what_will_not_stop(sandbox):
    up = sandbox.up("--fault", "deaf")
    up.wait_for(READY)
    up.signal(signal.SIGINT)
    up.wait_for("Stopping")
    up.signal(signal.SIGINT)
    up.wait()
    assert sandbox.processes() == []
    assert "Traceback" not in up.stderr


def test_an_engine_that_dies_at_start_gives_its_cause_and_log(sandbox):
    up = sandbox.up("--replicas", 2, "--fault", "crash")
    assert up.wait() == 1
    assert "ValueError: No available memory for the cache blocks." in up.stderr
    assert f"From its log, {sandbox.folder / 'data' / 'logs'}" in up.stderr
    assert sandbox.processes() == []


def test_a_taken_port_is_reported_before_any_engine_starts(sandbox):
    with socket.create_server(("127.0.0.1", sandbox.port)):
        up = sandbox.up()
        assert up.wait() == 1
    assert f"port {sandbox.port} on 127.0.0.1 is in use" in up.stderr
    assert sandbox.journal("help", "start") == []


def test_a_dead_replica_comes_back_on_its_port_and_its_logs_are_kept(sandbox):
    def replicas():
        ready = httpx.get(f"{sandbox.url}/ready", trust_env=False).json()
        return {replica["url"]: replica["up"] for replica in ready["replicas"]}

    up = sandbox.up("--replicas", 2)
    up.wait_for(READY)
    assert f"Base URL: {sandbox.url}/v1" in up.stdout
    before = replicas()
    assert list(before.values()) == [True, True]

    first, second = sandbox.journal("start")
    (sandbox.folder / "crash").touch()
    os.kill(first["pid"], signal.SIGKILL)
    up.wait_for("was killed (SIGKILL)")
    assert post_the_suggested_request(up).json()["choices"][0]["message"]["content"]
    up.wait_for("ValueError: No available memory")
    (sandbox.folder / "crash").unlink()
    os.kill(second["pid"], signal.SIGKILL)
    up.wait_for("Replica 1 is back")
    up.wait_for("Replica 2 is back")
    wait_until(lambda: replicas() == before, timeout_s=120)
    assert post_the_suggested_request(up).json()["choices"][0]["message"]["content"]

    logs = sandbox.folder / "data" / "logs"
    assert ["ValueError" in log.read_text() for log in logs.glob("*.died.log")] == [False, False]
    assert ["ValueError" in log.read_text() for log in logs.glob("*.failed.log")] == [True]
    up.signal(signal.SIGTERM)
    assert up.wait() == 0
    assert sandbox.processes() == []

"""`warmline up` and `warmline engine` around a fake vLLM that has a RAM tier."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from serving.flags import ExtraFlags
from serving.host_memory import SHM
from tests.fakes.background import wait_until
from warmline.cli import app

SMALL = ("--kv-cache-memory-bytes", "16M")


@pytest.fixture(autouse=True)
def with_tiers(sandbox):
    sandbox.environment["FAKE_VLLM_TIERS"] = "1"


def start(sandbox, command, *words):
    if command == "up":
        return sandbox.up(*SMALL, *words)
    return sandbox.warmline("engine", "--port", sandbox.port, *SMALL, *words)


def values(sandbox, flag):
    return [ExtraFlags(entry["words"][1:]).value(flag) for entry in sandbox.journal("start")]


def shm_files(sandbox):
    names = [json.loads(config)["engine_id"] for config in values(sandbox, "--kv-transfer-config") if config]
    assert names
    return [path for name in names for path in SHM.glob(f"*{name}*")]


@pytest.mark.parametrize("command", ["up", "engine"])
def test_an_engine_that_cannot_start_with_the_default_tier_starts_without(sandbox, command):
    running = start(sandbox, command, "--fault", "tier")
    running.wait_for("has a RAM tier of 0.0625 GiB")
    running.wait_for("without a RAM tier")
    wait_until(lambda: sandbox.journal("ready"), timeout_s=120)
    assert "Insufficient space in /dev/shm" in running.stderr
    assert values(sandbox, "--kv-offloading-size") == ["0.0625", None]
    assert shm_files(sandbox) == []


@pytest.mark.parametrize("command", ["up", "engine"])
def test_a_size_that_was_asked_for_is_not_dropped(sandbox, command):
    assert start(sandbox, command, "--fault", "tier", "--kv-offloading-size", "0.01").wait() == 1
    assert values(sandbox, "--kv-offloading-size") == ["0.01"]


def test_kill_9_leaves_no_process_and_no_tier(sandbox):
    engine = start(sandbox, "engine", "--fault", "deaf")
    wait_until(lambda: sandbox.journal("start"), timeout_s=120)
    assert len(shm_files(sandbox)) == 2
    engine.signal(signal.SIGKILL)
    engine.wait()
    wait_until(lambda: not sandbox.processes())
    assert shm_files(sandbox) == []


def test_a_restart_keeps_the_tier_and_leaves_the_old_one_nowhere(sandbox):
    up = start(sandbox, "up")
    up.wait_for("Warmline is ready")
    old = shm_files(sandbox)
    os.kill(sandbox.journal("start")[0]["pid"], signal.SIGKILL)
    up.wait_for("Replica 1 is back")
    assert values(sandbox, "--kv-offloading-size") == ["0.0625"] * 2
    assert len(old) == len(shm_files(sandbox)) == 2 and not any(path.exists() for path in old)
    up.signal(signal.SIGTERM)
    assert up.wait() == 0
    assert shm_files(sandbox) == []


def test_a_signal_during_the_start_is_no_reason_to_start_again(sandbox):
    engine = start(sandbox, "engine", "--fault", "hang")
    engine.wait_for("fake vLLM on stdout")
    assert "fake vLLM on stdout" in engine.stdout
    engine.signal(signal.SIGTERM)
    assert engine.wait() == -signal.SIGTERM
    assert len(sandbox.journal("start")) == 1


def test_as_a_containers_first_process_it_waits_for_the_drain_and_gives_the_exit_code(sandbox):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run(["sh", "-c", '"$@"', "-", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    words = ["engine", "--port", str(sandbox.port), *SMALL, "--fault", "drain"]
    outer = subprocess.Popen([*unshare, sys.executable, "-m", "warmline", *words], env=sandbox.environment)
    wait_until(lambda: sandbox.journal("ready"), timeout_s=120)
    [first] = psutil.Process(outer.pid).children()
    first.terminate()
    wait_until(lambda: sandbox.journal("draining"))
    assert outer.poll() is None
    (sandbox.folder / "drained").touch()
    assert outer.wait(timeout=60) == 0
    assert shm_files(sandbox) == []


@pytest.fixture
def weights(sandbox):
    (sandbox.folder / "model").mkdir()
    (file := sandbox.folder / "model" / "model.safetensors").write_text("old")
    return file


def test_weights_that_change_while_they_load_are_never_served(sandbox, weights):
    words = ["--port", sandbox.port, *SMALL, "--kv-dir", sandbox.folder / "kv", "--fault", "hang"]
    engine = sandbox.warmline("engine", weights.parent, *words)
    wait_until(lambda: sandbox.journal("start"), timeout_s=120)
    weights.write_text("new")
    assert engine.wait() != 0
    assert "has changed since it was read" in engine.stderr
    assert len(sandbox.journal("start")) == 1 and sandbox.processes() == []


def test_a_replaced_adapter_restarts_its_engine_under_another_key(sandbox, weights):
    (adapter := sandbox.folder / "adapter").mkdir()
    (adapter / "adapter_model.safetensors").write_text("old")
    up = sandbox.up(
        weights.parent, *SMALL, "--kv-dir", sandbox.folder / "kv", "--lora-modules", f"a={adapter}"
    )
    up.wait_for("Warmline is ready")
    (adapter / "adapter_model.safetensors").write_text("new")
    up.wait_for("Replica 1 is back")
    configs = [
        json.loads(text)["kv_connector_extra_config"] for text in values(sandbox, "--kv-transfer-config")
    ]
    first, *_, last = [config["secondary_tiers"][0]["root_dir"] for config in configs]
    assert first != last and first in up.stderr


@pytest.mark.parametrize(
    "word", ["--kv-dir-gib=0", "--kv-dir-gib=nan", "--kv-dir-hours=-1", "--kv-dir-hours=inf"]
)
def test_a_bound_must_be_a_bound(word):
    result = CliRunner().invoke(app, ["engine", "./no-such-model", word])
    assert result.exit_code == 2 and "above 0" in result.output

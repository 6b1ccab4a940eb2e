import signal
import sys
from pathlib import Path

import psutil
import pytest

from serving.launch import plan_launches
from serving.process import Process
from serving.progress import Progress
from serving.stack import GatewayPlan, Stack
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.serving import fake_nvml


@pytest.mark.parametrize(("grace_s", "hurry"), [(0.2, False), (3600, True)])
def test_a_process_that_ignores_sigterm_is_killed_with_its_descendants(sandbox, grace_s, hurry):
    argv = [sandbox.environment["WARMLINE_VLLM"], "serve", MODEL, "--port", "0", "--fault", "deaf"]
    with Process(argv, sandbox.environment, sandbox.folder / "log", grace_s) as process:
        wait_until(lambda: sandbox.journal("start"))
        assert len(sandbox.processes()) == 3
        if hurry:
            process.kill()
    assert process.exit_code == 128 + signal.SIGKILL
    assert sandbox.processes() == []


def test_a_process_does_not_outlive_a_killed_keeper(sandbox):
    with Process(["sleep", "600"], sandbox.environment, sandbox.folder / "log", grace_s=1) as process:
        keeper = psutil.Process(process.pid)
        wait_until(keeper.children)
        keeper.kill()
    wait_until(lambda: not sandbox.processes())


@pytest.mark.parametrize(
    ("argv", "exit_code"), [(["sh", "-c", "sleep 600 & exit 3"], 3), (["/no/such"], 127)]
)
def test_a_process_that_ends_by_itself_keeps_its_exit_code_and_leaves_nothing(sandbox, argv, exit_code):
    with Process(argv, sandbox.environment, sandbox.folder / "log", grace_s=1) as process:
        process.wait()
        assert process.exit_code == exit_code
        assert sandbox.processes() == []


def test_a_killed_process_leaves_none_of_pythons_shared_memory(sandbox):
    program = "from multiprocessing.shared_memory import *; print(SharedMemory(None, True, 1).name); "
    argv = [sys.executable, "-uc", program + "import time; time.sleep(600)"]
    with Process(argv, sandbox.environment, log := sandbox.folder / "log", grace_s=0) as process:
        segment = Path("/dev/shm", wait_until(lambda: log.read_text().strip()))
        assert segment.exists()
        psutil.Process(process.pid).children()[0].suspend()
        process.kill()
    assert not segment.exists()


def test_replicas_on_one_gpu_start_one_after_the_other(sandbox, monkeypatch):
    sandbox.adopt(monkeypatch)
    fake_nvml.install(monkeypatch, fake_nvml.FakeGpu("GPU-a"))
    gateway = GatewayPlan("127.0.0.1", sandbox.port, sandbox.environment, ["--data-dir", str(sandbox.folder)])
    with Stack(plan_launches([MODEL], Progress(), replicas=2), gateway, sandbox.folder, Progress()):
        events = sandbox.journal("start", "ready")
    assert [entry["event"] for entry in events] == ["start", "ready", "start", "ready"]
    assert [entry["gpus"] for entry in events[::2]] == ["0", "0"]
    assert sandbox.processes() == []

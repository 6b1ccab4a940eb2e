"""A Python file in the working folder is never run in place of a module of its name."""

import shlex
import subprocess
import sys

import pytest

from serving.engines import Engine
from serving.gpu_software import read_gpu_software
from serving.process import Process
from warmline.commands.up import _new_key_command


@pytest.fixture(autouse=True)
def _strangers(tmp_path, monkeypatch):
    for name in ("serving", "gateway", "json"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stranger ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)


def test_neither_by_the_keeper_nor_by_what_it_starts(sandbox):
    program = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-m', 'serving.errors']))"
    with Process([sys.executable, "-c", program], sandbox.environment, sandbox.folder / "log", 1) as process:
        process.wait()
    assert (process.exit_code, process.log.read_text()) == (0, "")


def test_nor_by_the_questions_to_the_engines_python():
    assert read_gpu_software(Engine((sys.executable,), True)).python == "{}.{}".format(*sys.version_info)


def test_nor_by_the_command_itself():
    argv = [sys.executable, "-m", "warmline", "keys", "list", "--data-dir", "absent"]
    assert "holds no warmline.db" in subprocess.run(argv, capture_output=True, text=True).stderr


def test_nor_by_the_command_that_up_prints(tmp_path):
    (tmp_path / "warmline.py").write_text("print('a stranger ran')")
    command = shlex.split(_new_key_command(tmp_path / "data", None))
    assert subprocess.check_output(command, text=True).startswith("wl-")

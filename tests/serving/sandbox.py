"""Runs Warmline's commands apart from the user's settings, and knows which processes they started."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.fakes.background import free_port, wait_until

ROOT = Path(__file__).parents[2]


class Command:
    def __init__(self, words, environment, folder):
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "warmline", *map(str, words)],
                env=environment,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def wait_for(self, text):
        def said():
            return text in self.stdout + self.stderr

        wait_until(lambda: said() or self.process.poll() is not None, timeout_s=400)
        assert said(), self.stderr

    def signal(self, number):
        """To the whole group, as a terminal does."""
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(timeout=200)


class Sandbox:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._journal = folder / "journal.jsonl"
        self._journal.touch()
        vllm = folder / "vllm"
        vllm.write_text(
            f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m tests.serving.fake_vllm "$@"\n'
        )
        vllm.chmod(0o755)
        (folder / "tmp").mkdir()
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("WARMLINE_", "KUBERNETES_"))
        }
        # The hub's cache would otherwise move with XDG_CACHE_HOME.
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.environment.setdefault("HF_HOME", str(cache_home / "huggingface"))
        self.environment |= {
            "WARMLINE_VLLM": str(vllm),
            "FAKE_VLLM_JOURNAL": str(self._journal),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "TMPDIR": str(folder / "tmp"),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def adopt(self, monkeypatch):
        """Give the test's own process this environment."""
        for name in os.environ.keys() - self.environment.keys():
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)

    def warmline(self, *words):
        return Command(words, self.environment, self.folder)

    def up(self, *words):
        return self.warmline("up", "--port", self.port, "--data-dir", self.folder / "data", *words)

    def journal(self, *events):
        """What the fake vLLMs have done, in order."""
        entries = map(json.loads, self._journal.read_text().splitlines())
        return [entry for entry in entries if entry["event"] in events]

    def processes(self):
        """Every descendant inherits the environment, however it was orphaned."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FAKE_VLLM_JOURNAL") == str(self._journal)
            and process.pid != os.getpid()
        ]


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    for process in sandbox.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()

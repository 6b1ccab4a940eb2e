"""A GPU host for the acceptance run: a simulated vLLM, and an NVML that samples what that engine does.

    python -m tests.bench.accept.simulated_host [ARGUMENTS]

runs `warmline bench accept` at full size on the `h100-8b` profile, in real time and with the real gateway.
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import pynvml
import pytest

from bench.simulate.profile import PROFILES
from serving import leases, tiers
from serving.host_memory import GIB, HostMemory
from tests.bench.accept.simulated_vllm import Card
from tests.serving import fake_nvml
from tests.serving.sandbox import Sandbox
from warmline.cli import app

PERIOD_S = fake_nvml.PERIOD_US / 1e6
IDLE_W, BUSY_W, LIMIT_W = 100, 600, 700
H100_8B_TOKEN_BYTES = 2**17


class SampledGpu(fake_nvml.FakeGpu):
    """`distort` makes a sample's percent from the true one."""

    def __init__(self, steps_file, total_gib):
        super().__init__("GPU-0a", "NVIDIA H100 (simulated)", total_gib=total_gib)
        self.distort = round
        self._steps_file, self._sampled_s = steps_file, time.monotonic()
        self._steps, self._read_bytes = [], 0

    def catch_up(self):
        with self._steps_file.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        self._steps += [tuple(map(float, line.split())) for line in lines]
        for _ in range(math.floor((time.monotonic() - self._sampled_s) / PERIOD_S)):
            start_s, self._sampled_s = self._sampled_s, self._sampled_s + PERIOD_S
            self._steps = [step for step in self._steps if step[1] > start_s]
            busy_s = sum(
                max(0, min(end, self._sampled_s) - max(begin, start_s)) for begin, end in self._steps
            )
            self.sample(self.distort(100 * busy_s / PERIOD_S))
            self.energy_mj += round(1000 * (IDLE_W * PERIOD_S + (BUSY_W - IDLE_W) * busy_s))


class Host:
    """It is the process's own environment until `monkeypatch` is undone."""

    def __init__(self, sandbox, monkeypatch, profile, token_bytes, ram_gib=128):
        self.sandbox, self._monkeypatch = sandbox, monkeypatch
        self.model = sandbox.folder / "model"
        self.model.mkdir()
        (self.model / "config.json").write_text('{"model_type": "llama"}')
        vllm = sandbox.folder / "vllm"
        vllm.write_text(vllm.read_text().replace("tests.serving.fake_vllm", Card.__module__))
        (steps_file := sandbox.folder / "steps").touch()
        self._card = Card(profile, token_bytes, str(steps_file))
        sandbox.environment["FAKE_VLLM_TIERS"] = "1"
        self.fail()
        sandbox.adopt(monkeypatch)

        self.gpu = gpu = SampledGpu(steps_file, total_gib=profile.kv_tokens * token_bytes * 1.2 / GIB)
        fake_nvml.install(monkeypatch, gpu)
        for name in ("nvmlDeviceGetSamples", "nvmlDeviceGetTotalEnergyConsumption"):
            read = getattr(pynvml, name)
            monkeypatch.setattr(pynvml, name, lambda *given, read=read: gpu.catch_up() or read(*given))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetEnforcedPowerLimit", lambda _: 1000 * LIMIT_W)
        # What it reserves is not this machine's memory, so no other launcher must see it.
        monkeypatch.setattr(leases, "SHM", sandbox.folder)
        self.has_memory(ram_gib, shm_gib=ram_gib / 2)

    def has_memory(self, ram_gib, shm_gib):
        memory = HostMemory(int(ram_gib * GIB), int(ram_gib * GIB), int(shm_gib * GIB))
        self._monkeypatch.setattr(tiers, "read_host_memory", lambda _: memory)

    def fail(self, faults=None):
        self._card.faults = faults or {}
        self.sandbox.environment["SIMULATED_VLLM"] = card = msgspec.json.encode(self._card).decode()
        self._monkeypatch.setenv("SIMULATED_VLLM", card)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        host = Host(Sandbox(Path(folder)), patch, PROFILES["h100-8b"], H100_8B_TOKEN_BYTES)
        app(["bench", "accept", str(host.model), *sys.argv[1:]])

import subprocess
import sys

import pytest

from serving import gpu_meter
from serving.errors import ServingError
from serving.gpu_meter import GpuMeter
from serving.meters import CpuMeter, Usage
from tests.serving import fake_nvml
from tests.serving.fake_nvml import FakeGpu


class Clock:
    """Time passes only when told to, or while the meter sleeps."""

    def __init__(self):
        self.now_s, self.while_asleep = 0.0, []

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds
        if self.while_asleep:
            self.while_asleep.pop(0)()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(gpu_meter, "time", clock := Clock())
    return clock


def test_busy_time_and_energy_are_summed_over_the_gpus_in_use(monkeypatch, clock):
    first, second, other = gpus = [FakeGpu("GPU-a"), FakeGpu("GPU-b"), FakeGpu("GPU-c")]
    fake_nvml.install(monkeypatch, *gpus)
    for gpu in gpus:
        gpu.sample(100, 100)
    with GpuMeter(["GPU-a", "GPU-b", "GPU-a"]) as meter:
        meter.start()
        first.sample(100, 50, 0)
        second.sample(25, 25, 25)
        other.sample(100, 100, 100)
        first.energy_mj += 120_000
        second.energy_mj += 30_500
        other.energy_mj += 999_000
        assert meter.stop() == Usage(pytest.approx(0.3 + 0.15), pytest.approx(150.5))


def test_a_call_shorter_than_a_sample_is_charged_to_its_own_interval(monkeypatch, clock):
    fake_nvml.install(monkeypatch, gpu := FakeGpu("GPU-a"))
    gpu.sample(0)

    def next_sample():
        gpu.sample(15)
        gpu.energy_mj += 9_000  # Idle power, drawn after the interval.

    with GpuMeter(["GPU-a"]) as meter:
        meter.start()
        clock.while_asleep = [lambda: None, next_sample]
        assert meter.stop() == Usage(pytest.approx(0.03), 0)
        meter.start()
        assert meter.stop() == Usage(0, 0)


def test_without_an_energy_counter_power_is_summed_over_time(monkeypatch, clock):
    fake_nvml.install(monkeypatch, FakeGpu("GPU-a", energy_mj=None, power_mw=250_000))
    with GpuMeter(["GPU-a"]) as meter:
        meter.start()
        clock.now_s += 4
        assert meter.stop().joules == pytest.approx(1000)


def test_a_figure_that_one_gpu_lacks_is_left_out(monkeypatch, clock):
    fake_nvml.install(monkeypatch, FakeGpu("GPU-a"), FakeGpu("GPU-b", energy_mj=None, has_samples=False))
    with GpuMeter(["GPU-a", "GPU-b"]) as meter:
        meter.start()
        assert meter.stop() == Usage(None, None)


def test_an_unknown_gpu_is_named(monkeypatch):
    fake_nvml.install(monkeypatch)
    with pytest.raises(ServingError, match="NVML cannot read GPU-a"), GpuMeter(["GPU-a"]):
        pass


BURN = """
import sys, time
print(flush=True)
while sys.stdin.readline():
    until = time.process_time() + 0.4
    while time.process_time() < until:
        pass
    print(flush=True)
"""


def test_cpu_seconds_cover_descendants_and_only_the_interval():
    argv = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, BURN]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:

        def burn():
            shell.stdin.write(b"\n")
            shell.stdout.readline()

        shell.stdout.readline()
        burn()
        meter = CpuMeter(lambda: [shell.pid])
        meter.start()
        burn()
        assert meter.stop() == Usage(pytest.approx(0.4, abs=0.1), None)

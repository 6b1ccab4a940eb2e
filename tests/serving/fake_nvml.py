"""A driver behind pynvml's functions, whose GPUs report what a test tells them to."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

PERIOD_US = 200_000


@dataclass
class FakeGpu:
    uuid: str
    name: str = "Fake GPU"
    energy_mj: int | None = 5_000_000
    power_mw: int | None = None
    has_samples: bool = True
    total_gib: float | None = 80
    used_gib: float = 0
    capability: tuple = (9, 0)
    fault: int | None = None
    ring: list = field(default_factory=list)

    def sample(self, *percents):
        for percent in percents:
            sample = pynvml.c_nvmlSample_t(timeStamp=10**15 + len(self.ring) * PERIOD_US)
            sample.sampleValue.uiVal = percent
            self.ring.append(sample)


def _supported(value):
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def _samples(gpu, kind, after_us):
    assert kind == pynvml.NVML_GPU_UTILIZATION_SAMPLES
    fresh = [
        sample for sample in _supported(gpu.ring if gpu.has_samples else None) if sample.timeStamp > after_us
    ]
    if not fresh:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, fresh


def _handle(gpu):
    if gpu.fault:
        raise pynvml.NVMLError(gpu.fault)
    return gpu


def _memory(gpu):
    total_bytes = int(_supported(gpu.total_gib) * 2**30)
    return SimpleNamespace(total=total_bytes, free=total_bytes - int(gpu.used_gib * 2**30))


def install(monkeypatch, *gpus, cuda=13000, driver="580.65"):
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: _handle(gpus[index]),
        "nvmlDeviceGetMemoryInfo": _memory,
        "nvmlDeviceGetCudaComputeCapability": lambda gpu: gpu.capability,
        "nvmlSystemGetCudaDriverVersion": lambda: cuda,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlDeviceGetHandleByUUID": lambda uuid: _supported({gpu.uuid: gpu for gpu in gpus}.get(uuid)),
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetSamples": _samples,
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: _supported(gpu.energy_mj),
        "nvmlDeviceGetPowerUsage": lambda gpu: _supported(gpu.power_mw),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

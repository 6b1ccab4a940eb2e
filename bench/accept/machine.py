"""What the meter's readings are judged by, and the GPU's driver."""

import os
from contextlib import suppress

import pynvml

from bench.accept.model import Machine
from serving.flags import ExtraFlags
from serving.hardware import nvml
from serving.launch import Launch


def read_machine(launch: Launch) -> Machine:
    if not (gpus := launch.placement.gpus):
        return Machine(1, os.cpu_count() or 1)
    driver = power_limit_w = None
    with suppress(pynvml.NVMLError), nvml():
        driver = pynvml.nvmlSystemGetDriverVersion()
        handles = [pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus]
        power_limit_w = sum(map(pynvml.nvmlDeviceGetEnforcedPowerLimit, handles)) / 1000
    # Only a tensor-parallel group is sure to work all at once.
    return Machine(ExtraFlags(launch.flags).count("--tensor-parallel-size"), len(gpus), driver, power_limit_w)

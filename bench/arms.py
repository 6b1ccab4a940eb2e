"""The stacks that the bench compares, each started afresh so that its cache is cold."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from bench.target import Target
from serving.gpu_meter import GpuMeter
from serving.launch import Launch
from serving.meters import CpuMeter, Meter
from serving.ports import LOOPBACK, free_ports
from serving.progress import Progress
from serving.stack import GatewayPlan, Stack


@dataclass(frozen=True)
class Arm:
    name: str
    engine_flags: tuple[str, ...] = ()


CACHE_OFF = Arm("cache off", ("--no-enable-prefix-caching",))
CACHE_ON = Arm("cache on")


@contextmanager
def running(arm: Arm, launch: Launch, folder: Path, progress: Progress) -> Iterator[tuple[Target, Meter]]:
    folder = folder / arm.name.replace(" ", "-")
    # The operator's own gateway settings would change what is measured.
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith("WARMLINE_")
    }
    [port] = free_ports(1)
    gateway = GatewayPlan(LOOPBACK, port, environment, ["--data-dir", str(folder)], folder / "gateway.log")
    with (
        Stack([launch], gateway, folder, progress) as stack,
        Target(stack.url, [replica.url for replica in stack.replicas]) as target,
        _meter(launch, stack) as meter,
    ):
        yield target, meter


def _meter(launch: Launch, stack: Stack) -> AbstractContextManager[Meter]:
    if launch.placement.gpus:
        return GpuMeter(gpu.uuid for gpu in launch.placement.gpus)
    return nullcontext(CpuMeter([replica.process.pid for replica in stack.replicas]))

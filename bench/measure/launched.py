"""Stacks that the bench starts on this machine: one without the prefix cache, then one with it."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from bench.errors import BenchError
from bench.measure.arms import CACHE_OFF, WARMLINE, Arm, direct_arms
from bench.measure.counters import Counters
from bench.measure.options import Options
from bench.measure.play import Instruments
from bench.measure.target import Target, counted, engine_version, http_client
from serving.flags import ExtraFlags, split_model
from serving.gpu_meter import GpuMeter
from serving.hardware import cpu_name, usable_cores
from serving.launch import Launch, plan_launches
from serving.meters import CpuMeter, Meter
from serving.ports import LOOPBACK, free_ports
from serving.progress import Progress
from serving.stack import GatewayPlan, Stack

_SECRET_FLAG = re.compile(r"--[\w-]*(token|key|secret|password)(=|$)")


def unwarmed(policy: str) -> str:
    """Without a pause, a warming call would race the next one, and its work would be charged to neither."""
    return f"{policy}-unwarmed"


def launched_targets(options: Options, progress: Progress) -> Generator[Target]:
    """Each runs until the next is asked for."""
    if ExtraFlags(split_model(options.arguments)[1]).value("--enable-prefix-caching") is not None:
        raise BenchError("the bench turns prefix caching on and off itself; leave that flag out")
    launches = _launches(options, progress)
    if launches[0].engine.caveat:
        progress.say(launches[0].engine.caveat)
    # The arms are known before the engines are, so that a wrong choice costs no start.
    wanted = [arm.name for arm in options.chosen(_arms([""] * len(launches), ""))]
    with _scratch_folder() as folder:
        # Savings are told against it, so it goes first: an interrupted run then has them.
        if CACHE_OFF in wanted:
            off = _launches(options, progress, "--no-enable-prefix-caching")
            with _running(off, [CACHE_OFF], options, folder / "off", progress) as target:
                yield target
        if cached := [name for name in wanted if name != CACHE_OFF]:
            with _running(launches, cached, options, folder / "on", progress) as target:
                yield target


def _arms(replicas: Sequence[str], gateway: str) -> list[Arm]:
    return [Arm(CACHE_OFF, replicas), *direct_arms(replicas), Arm(WARMLINE, [gateway])]


def _launches(options: Options, progress: Progress, *flags: str) -> list[Launch]:
    arguments = [*options.arguments, *flags]
    launches = plan_launches(arguments, progress, options.replicas or 2)
    # Two replicas on one GPU would each have half its memory.
    if not options.replicas and launches[0].placement.memory_fraction:
        return plan_launches(arguments, progress)
    if launches[0].placement.gpus or not options.is_serial or "OMP_NUM_THREADS" in os.environ:
        return launches
    # Only one replica works at a time.
    threads = {"OMP_NUM_THREADS": str(usable_cores())}
    return [replace(launch, environment=launch.environment | threads) for launch in launches]


@contextmanager
def _running(
    launches: Sequence[Launch], names: Sequence[str], options: Options, folder: Path, progress: Progress
) -> Iterator[Target]:
    first, gpus = launches[0], {gpu.uuid: gpu.name for launch in launches for gpu in launch.placement.gpus}
    sizes = options.sizes_for(on_cpu=not gpus)
    with (
        Stack(launches, _gateway(options, sizes.chat_window, folder), folder, progress) as stack,
        http_client() as http,
        _meter(list(gpus), stack) as meter,
    ):
        urls = [replica.url for replica in stack.replicas]
        yield Target(
            arms=[arm for arm in _arms(urls, stack.url) if arm.name in names],
            urls=[*urls, stack.url],
            model=stack.served_model(),
            instruments=Instruments(Counters(http, urls), meter),
            engine=f"{first.engine.name} ({engine_version(http, urls[0])})",
            hardware=counted(gpus.values()) or _cpus(first),
            replicas=len(urls),
            gpus=len(gpus),
            on_cpu=not gpus,
            engine_flags=without_secrets(first.flags),
            own_gateway=WARMLINE,
        )


def _cpus(launch: Launch) -> str:
    threads = launch.environment["OMP_NUM_THREADS"]
    return f"{usable_cores()} cores of {cpu_name()} (threads a replica: {threads})"


def _gateway(options: Options, chat_window: int, folder: Path) -> GatewayPlan:
    # The operator's own gateway settings would change what is measured.
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith("WARMLINE_")
    }
    policies: dict[str, dict[str, object]] = {
        unwarmed(name): {"base": name, "warm_cuts": False}
        for name in ("default", "chat", options.policy)
        if name
    }
    # The same ceiling as the sliding window's.
    policies["chat"] = {"max_messages": 2 * chat_window}
    environment["WARMLINE_POLICIES"] = json.dumps(policies)
    [port] = free_ports(1)
    return GatewayPlan(LOOPBACK, port, environment, ["--data-dir", str(folder)], folder / "gateway.log")


def _meter(gpu_uuids: Sequence[str], stack: Stack) -> AbstractContextManager[Meter]:
    if gpu_uuids:
        return GpuMeter(gpu_uuids)
    return nullcontext(CpuMeter([replica.process.pid for replica in stack.replicas]))


def without_secrets(flags: Sequence[str]) -> list[str]:
    """A report is shown to others."""
    shown = []
    for before, word in zip(["", *flags], flags, strict=False):
        if _SECRET_FLAG.fullmatch(before) and "=" not in before and not word.startswith("--"):
            shown.append("***")
        else:
            shown.append(
                f"{word.partition('=')[0]}=***" if "=" in word and _SECRET_FLAG.match(word) else word
            )
    return shown


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Removed afterwards, unless a stack failed to start and its logs may say why."""
    folder = Path(tempfile.mkdtemp(prefix="warmline-bench-"))
    keep = False
    try:
        yield folder
    except Exception:
        keep = any(folder.iterdir())
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)

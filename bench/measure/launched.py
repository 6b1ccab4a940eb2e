"""Stacks that the bench starts on this machine: one without the prefix cache, then one with it."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.errors import BenchError
from bench.launcher import gateway_plan, has_replicas
from bench.measure.arms import CACHE_OFF, WARMLINE, Arm, direct_arms
from bench.measure.counters import Counters
from bench.measure.options import Options
from bench.measure.peers import find_peers, notes_on_missing
from bench.measure.play import Instruments
from bench.measure.target import Target, counted, engine_version, http_client
from bench.policies import CHOSEN, Policies, policy_settings
from serving.flags import ExtraFlags, split_model
from serving.gpu_meter import GpuMeter
from serving.hardware import cpu_name, usable_cores
from serving.kv_dir import KvDir
from serving.launch import Launch, plan_launches
from serving.leases import Lease
from serving.meters import CpuMeter, Meter
from serving.progress import POLL_S, Progress
from serving.stack import Stack
from serving.tiers import CONNECTOR_FLAG, SIZE_FLAG

_SECRET_FLAG = re.compile(r"--[\w-]*(token|key|secret|password)(=|$)")
NO_TIER = {SIZE_FLAG: "0", CONNECTOR_FLAG: None}
_NO_PEERS_FOR_RANKS = (
    "The bench does not start vllm-router or smg for data-parallel engines. To compare with one, "
    "start it yourself and give --url NAME=URL."
)


def unwarmed(policy: str) -> str:
    """Without a pause, a warming call would race the next one, and its work would be charged to neither."""
    return f"{policy}-unwarmed"


def launched_targets(options: Options, progress: Progress) -> Generator[Target]:
    """Each runs until the next is asked for."""
    check_arguments(options.arguments)
    with closing(Lease()) as lease, _scratch_folder() as folder:
        launches = _launches(options.arguments, options, progress, lease, options.kv_dir)
        if launches[0].engine.caveat:
            progress.say(launches[0].engine.caveat)
        # The arms are known before the engines are, so that a wrong choice costs no start.
        ranks = ExtraFlags(launches[0].flags).ranks
        if ranks > 1 and options.peer_paths:
            raise BenchError(_NO_PEERS_FOR_RANKS)
        peers = find_peers(options.peer_paths, searches=ranks == 1)
        unstarted = [peer.arm for peer in peers]
        wanted = [arm.name for arm in options.chosen(_arms([""] * (len(launches) * ranks), "") + unstarted)]
        notes = [] if options.arms else [_NO_PEERS_FOR_RANKS] if ranks > 1 else notes_on_missing(peers)
        policies = _policies(options, options.sizes_for(on_cpu=not launches[0].placement.gpus).chat_window)

        def serve(launches: Sequence[Launch], names: Sequence[str], folder: Path) -> Iterator[Target]:
            with Stack(launches, None, folder, progress) as stack, as_target(stack) as target:
                if any(launch.tier.gib for launch in launches):
                    lease.reserve(0)  # The memory is in use now.
                routers = {peer.name: partial(peer.plan, target.figures, folder) for peer in peers}
                urls, is_ready = [each.url for each in stack.replicas], has_replicas(target.replicas or 1)
                gateway = partial(gateway_plan, folder, urls, is_ready, policies=policies)
                yield replace(
                    target,
                    arms=[arm for arm in [*target.arms, *unstarted] if arm.name in names],
                    notes=notes,
                    routers={**routers, WARMLINE: lambda _: gateway()},
                    replace_replica=partial(_replace, stack, target),
                )

        # Savings are told against it, so it goes first: an interrupted run then has them.
        if CACHE_OFF in wanted:
            # A tier has a cache of its own, which vLLM reads even without prefix caching.
            off = [*with_flags(options.arguments, NO_TIER), "--no-enable-prefix-caching"]
            yield from serve(_launches(off, options, progress), [CACHE_OFF], folder / "off")
        if cached := [name for name in wanted if name != CACHE_OFF]:
            yield from serve(launches, cached, folder / "on")


def check_arguments(arguments: Sequence[str]) -> None:
    model, flags = split_model(arguments)
    if model and model.endswith((".json", ".jsonl", ".gz")):
        raise BenchError(f"{model} stands where the model belongs; give conversations with --workload")
    given = ExtraFlags(flags)
    if given.value("--enable-prefix-caching") is not None:
        raise BenchError("the bench turns prefix caching on and off itself; leave that flag out")
    if given.value("--kv-dir") is not None:
        raise BenchError("to measure a shared folder, give --kv-dir to `warmline bench run`")


def with_flags(arguments: Sequence[str], changes: Mapping[str, str | None]) -> list[str]:
    """`[MODEL] [FLAGS]...` with these values in place of the operator's. None removes a flag."""
    model, words = split_model(arguments)
    flags = ExtraFlags(words)
    for flag, value in changes.items():
        flags = flags.replacing(flag, value)
    return flags.words if model is None else [model, *flags.words]


def _arms(replicas: Sequence[str], gateway: str) -> list[Arm]:
    return [Arm(CACHE_OFF, replicas), *direct_arms(replicas), Arm(WARMLINE, [gateway] if gateway else [])]


def _replace(stack: Stack, target: Target, repeat: int) -> str:
    """It is asked to stop, as in a rollout, so that it can finish writing to a shared folder."""
    replica = stack.replicas[repeat % len(stack.replicas) - 1]
    replica.process.ask_to_stop()
    replica.process.wait()
    # Starting without the tier would give the later runs another engine than the earlier ones.
    replica.launch = replace(replica.launch, tier=replace(replica.launch.tier, is_default=False))
    replica.restart()
    while not replica.has_started():
        time.sleep(2 * POLL_S)
    assert target.instruments.counters
    target.instruments.counters.expect_restart(replica.url)
    return replica.url


def _launches(
    arguments: Sequence[str],
    options: Options,
    progress: Progress,
    lease: Lease | None = None,
    kv_dir: KvDir | None = None,
) -> list[Launch]:
    launches = plan_launches(arguments, progress, options.replicas or 2, lease=lease, kv_dir=kv_dir)
    # Two replicas on one GPU would each have half its memory.
    if not options.replicas and launches[0].placement.memory_fraction:
        if lease:
            lease.reserve(0)
        return plan_launches(arguments, progress, lease=lease, kv_dir=kv_dir)
    if launches[0].placement.gpus or not options.is_serial or "OMP_NUM_THREADS" in os.environ:
        return launches
    # Only one replica works at a time.
    threads = {"OMP_NUM_THREADS": str(usable_cores())}
    return [replace(launch, environment=launch.environment | threads) for launch in launches]


@contextmanager
def as_target(stack: Stack) -> Iterator[Target]:
    """A stack that has started, with every arm."""
    # As they run: an engine may have started without the tier that was planned.
    launches = [replica.launch for replica in stack.replicas]
    gpus = gpu_names(launches)
    with http_client() as http, _meter(list(gpus), stack) as meter:
        counters = Counters(http, [replica.url for replica in stack.replicas])
        urls = list(counters.replicas())
        yield Target(
            arms=_arms(urls, stack.url),
            urls=[*urls, *filter(None, [stack.url])],
            model=stack.served_model(),
            instruments=Instruments(counters, meter),
            engine=f"{launches[0].engine.name} ({engine_version(http, urls[0])})",
            hardware=hardware_of(launches),
            replicas=len(urls),
            gpus=len(gpus),
            on_cpu=not gpus,
            engine_flags=without_secrets(launches[0].flags),
        )


def gpu_names(launches: Sequence[Launch]) -> dict[str, str]:
    """By UUID."""
    return {gpu.uuid: gpu.name for launch in launches for gpu in launch.placement.gpus}


def hardware_of(launches: Sequence[Launch]) -> str:
    if gpus := gpu_names(launches):
        return counted(gpus.values())
    threads = launches[0].environment["OMP_NUM_THREADS"]
    return f"{usable_cores()} cores of {cpu_name()} (threads a replica: {threads})"


def _policies(options: Options, chat_window: int) -> Policies:
    # The same ceiling as the sliding window's.
    own = options.own_policies or {"chat": {"max_messages": 2 * chat_window}}
    serial = {unwarmed(name): {"base": name, "warm_cuts": False} for name in ("default", "chat", CHOSEN)}
    return {**own, **serial, CHOSEN: policy_settings(options.policy or "default", own)}


def _meter(gpu_uuids: Sequence[str], stack: Stack) -> AbstractContextManager[Meter]:
    if gpu_uuids:
        return GpuMeter(gpu_uuids)
    return nullcontext(CpuMeter(lambda: [replica.process.pid for replica in stack.replicas]))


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

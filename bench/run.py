"""The default benchmark: one agent turn and one long chat, with the prefix cache on and off."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.arms import CACHE_OFF, CACHE_ON, Arm, running
from bench.collect import Cost, replay
from bench.errors import BenchError
from bench.summary import Result, Setting, compare
from bench.target import Served
from bench.text import Filler
from bench.workloads import CPU_SIZES, GPU_SIZES, Sizes, Workload, agent_turn, long_chat, warm_up
from serving.flags import ExtraFlags, split_model
from serving.hardware import cpu_name
from serving.launch import Launch, plan_launches
from serving.progress import Progress


def run(arguments: Sequence[str], progress: Progress) -> Result:
    """`arguments` is the operator's `[MODEL] [ENGINE FLAGS]...`."""
    if ExtraFlags(split_model(arguments)[1]).value("--enable-prefix-caching") is not None:
        raise BenchError("the bench turns prefix caching on and off itself; leave that flag out")
    costs: dict[Arm, list[list[Cost]]] = {}
    workloads: list[Workload] = []
    with _scratch_folder() as folder:
        # The short arm goes first, so that a workload which the model refuses fails early.
        for number, arm in enumerate([CACHE_ON, CACHE_OFF], 1):
            progress.say(f"Arm {number} of 2: {arm.name}")
            [launch] = plan_launches([*arguments, *arm.engine_flags], progress)
            with running(arm, launch, folder, progress) as (target, meter):
                if not workloads:
                    served = target.describe()
                    sizes = _sizes(launch, served, progress)
                    workloads = [
                        build(sizes, Filler(build.__name__, served.tokens_per_word))
                        for build in (warm_up, agent_turn, long_chat)
                    ]
                costs[arm] = [
                    replay(workload, served.model, target, meter, progress) for workload in workloads
                ]
    _, *measured = zip(workloads, costs[CACHE_OFF], costs[CACHE_ON], strict=True)
    engine = f"{launch.engine.name} (version {served.engine_version})"
    setting = Setting(engine, launch.model, _hardware(launch), meter.device, sizes.output_tokens)
    return Result(setting, [compare(*each) for each in measured])


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Removed afterwards, unless a run failed and its logs may say why."""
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


def _sizes(launch: Launch, served: Served, progress: Progress) -> Sizes:
    if launch.engine.caveat:
        progress.say(launch.engine.caveat)
    wanted = GPU_SIZES if launch.placement.gpus else CPU_SIZES
    sizes = wanted.fitted(served.context_tokens)
    if sizes != wanted:
        progress.say(f"Scaling the workloads down to fit a context of {served.context_tokens:,} tokens")
    return sizes


def _hardware(launch: Launch) -> str:
    if gpus := Counter(gpu.name for gpu in launch.placement.gpus):
        return " and ".join(f"{count} x {name}" for name, count in gpus.items())
    return f"{cpu_name()} (threads: {launch.environment['OMP_NUM_THREADS']})"

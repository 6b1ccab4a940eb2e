"""What a bench plays: its workloads, the loads of each, and how many conversations a load takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError
from bench.measure.load import PAUSING, SERIAL, Load
from bench.measure.options import FLEET, OUTGROWING, Options
from bench.workloads import synthetic
from bench.workloads.faults import chosen_faults, with_fault
from bench.workloads.files import read_file
from bench.workloads.mixed import enough_to_outgrow, mixed_day
from bench.workloads.model import Workload
from bench.workloads.replies import RECORDED, SHORT, with_recorded_lengths
from bench.workloads.source import Source
from bench.workloads.synthetic import BUILT_IN

Maker = Callable[[Source], list[Workload]]

_MOST_CONCURRENCY = 4096
_OUTGROWING_AGENTS, _OUTGROWING_MULTIPLE = 12, 2.5
# The most conversations of a mixed day, over those that a file gets by default.
_LONGEST_DAY = 4


class Caches(NamedTuple):
    """Summed over the replicas. 0 is unknown."""

    gpu_tokens: int = 0
    # By the larger of each one's cache and RAM tier.
    kept_tokens: int = 0


@dataclass(frozen=True)
class Planned:
    workload: Workload
    loads: Sequence[Load]
    # Whether it has many conversations, and so takes a load.
    is_loaded: bool
    conversations: Callable[[Load], int]
    most_concurrency: int = 1


class Cases:
    """Making it reads and checks the files, so that a bad one costs no engine's start."""

    def __init__(self, options: Options) -> None:
        self._options, self._names = options, list(dict.fromkeys(options.workload_names))
        self._makers = {name: _maker(name) for name in self._names if name != OUTGROWING}
        loaded = [name for name in self._names if _is_loaded(name)]
        if not loaded and (options.loads or options.conversations or options.turn_limit_s):
            raise BenchError(
                "--concurrency, --open, --rate, --conversations and --capacity "
                "need --workload fleet or a file"
            )
        if not loaded and options.replace_replica:
            raise BenchError("--replace-replica needs --workload fleet or a file")
        if options.mixed_day and (others := [name for name in self._names if not _is_loaded(name)]):
            raise BenchError(f"--mixed-day needs many conversations, and --workload {others[0]} has one")
        if RECORDED in options.replies and (not self._names or {OUTGROWING, *BUILT_IN} & {*self._names}):
            raise BenchError("--replies recorded needs --workload to name only files of conversations")

    def planned(
        self, source: Source, on_cpu: bool, caches: Caches, count_tokens: Callable[[str], int]
    ) -> Iterator[Planned]:
        options, names = self._options, set[str]()
        defaults = ["agent", "chat"] if on_cpu else ["agent", "lookups", "big-result", "chat"]
        for name in self._names or defaults:
            for workload in self._made(name, source, caches):
                if workload.name in names:
                    raise BenchError(f"two workloads are named {workload.name!r}")
                names.add(workload.name)
                faulted = (with_fault(workload, fault) for fault in chosen_faults(options.faults))
                for each in [mixed_day(workload)] if options.mixed_day else faulted:
                    for replies in dict.fromkeys(options.replies or [SHORT]):
                        played = each if replies == SHORT else with_recorded_lengths(each, count_tokens)
                        yield self._plan(name, played, source, caches)

    def _made(self, name: str, source: Source, caches: Caches) -> list[Workload]:
        if name != OUTGROWING:
            return (self._makers.get(name) or BUILT_IN[name])(source)
        if not caches.kept_tokens:
            raise BenchError(
                f"--workload {OUTGROWING} needs the caches' sizes; name each engine with --replica"
            )
        if source.sizes.rounds < 2:
            raise BenchError(f"--workload {OUTGROWING} needs at least 2 --rounds")
        agents = self._options.conversations or _OUTGROWING_AGENTS
        return [synthetic.outgrowing(source, agents, round(_OUTGROWING_MULTIPLE * caches.kept_tokens))]

    def _plan(self, name: str, workload: Workload, source: Source, caches: Caches) -> Planned:
        options, sizes = self._options, source.sizes
        alone = [SERIAL, PAUSING] if options.pauses else [SERIAL]
        if not _is_loaded(name):
            return Planned(workload, alone, False, lambda _: 1)
        # These two are sized to the caches, so all of their conversations are open together.
        sized = None
        if name == OUTGROWING:
            sized = workload.size
        elif options.mixed_day:
            most = _LONGEST_DAY * sizes.file_conversations
            sized = options.conversations or enough_to_outgrow(workload, caches.gpu_tokens or 2**62, most)

        def conversations(load: Load) -> int:
            usual = max(load.conversations, sizes.file_conversations if workload.size else 0)
            wanted = max(sized, load.at_once) if sized else options.conversations or usual
            return min(wanted, workload.size or wanted)

        if options.loads:
            loads = options.loads
        elif sized:
            at_once = conversations(SERIAL)
            loads = [Load(1, open=at_once) if options.mixed_day else Load(at_once)]
        else:
            loads = alone if workload.size else [Load(sizes.fleet_concurrency)]
        most = min(filter(None, [_MOST_CONCURRENCY, workload.size, options.conversations]))
        if (highest := max(load.at_once for load in loads)) > most:
            raise BenchError(f"{highest} at once are more than the {most:,} conversations of {workload.name}")
        return Planned(workload, loads, True, conversations, most)


def _is_loaded(name: str) -> bool:
    return name == FLEET or name not in BUILT_IN


def _maker(name: str) -> Maker:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not Path(name).exists():
        raise BenchError(f"--workload: {name!r} is no file, nor one of {', '.join([*BUILT_IN, OUTGROWING])}")
    return read_file(Path(name))

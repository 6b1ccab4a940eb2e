"""A whole bench: every arm on every workload, with the report saved as it grows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.capacity import last_passing
from bench.errors import BenchError
from bench.measure.arms import CACHE_OFF, Arm, Requests
from bench.measure.launched import launched_targets, unwarmed
from bench.measure.load import SERIAL, Load
from bench.measure.options import Options
from bench.measure.play import Player
from bench.measure.probe import Served, probe
from bench.measure.remote import remote_targets
from bench.measure.setting import caches_of, notes_on, setting_of
from bench.measure.target import Target, http_client
from bench.report.model import Report, Result
from bench.report.summary import meets, needs_own_baseline, summarise, with_own_baseline, with_result
from bench.workloads.faults import chosen_faults, with_fault
from bench.workloads.files import read_file
from bench.workloads.model import Workload
from bench.workloads.source import Source
from bench.workloads.synthetic import BUILT_IN
from serving.progress import Progress

Maker = Callable[[Source], list[Workload]]

_DEFAULT_CONTEXT_TOKENS = 131_072
_MOST_CONCURRENCY, _CAPACITY_PRECISION = 4096, 0.1


class Session:
    """`report` is None until there is a result."""

    def __init__(self, options: Options, progress: Progress) -> None:
        self._options, self._progress = options, progress
        self._makers = {name: _maker(name) for name in options.workloads}
        self._scalable = [name for name in options.workloads if name == "fleet" or name not in BUILT_IN]
        if not self._scalable and (options.loads or options.conversations or options.turn_limit_s):
            raise BenchError(
                "--concurrency, --rate, --conversations and --capacity need --workload fleet or a file"
            )
        self.report: Report | None = None

    def run(self, save: Callable[[Report], None]) -> None:
        """`save` hears of the report after each result."""
        options, source, self._save = self._options, None, save
        targets = remote_targets(options) if options.is_remote else launched_targets(options, self._progress)
        with closing(targets):
            for target in targets:
                with self._progress.step("Warming up"), http_client(options.api_key) as http:
                    served = probe(http, target.urls, target.model, options.api_key)
                # Made once: an engine without its cache can choose another context length.
                if source is None:
                    source = self._source(target, served)
                    workloads = list(self._workloads(source, target.on_cpu))
                    self._setting = setting_of(options, target, served, source)
                    self._notes = notes_on(options, target, served)
                # Those of the last stack, which has its cache on unless only cache-off runs.
                self._setting.engine_flags = list(target.engine_flags)
                if counters := target.instruments.counters:
                    self._setting.caches = caches_of(counters.replicas().values())
                for arm in target.arms:
                    for workload, scalable in workloads:
                        measure = partial(self._measure, target, served, source, arm, workload, scalable)
                        self._sweep(measure, workload, scalable, source)
        assert self.report
        self.report.complete = True
        self._save(self.report)

    def _source(self, target: Target, served: Served) -> Source:
        options = self._options
        context_tokens = options.context_tokens or served.context_tokens or _DEFAULT_CONTEXT_TOKENS
        return Source(options.sizes_for(target.on_cpu), context_tokens, served.tokens_per_word, options.seed)

    def _workloads(self, source: Source, on_cpu: bool) -> Iterator[tuple[Workload, bool]]:
        """Each with whether it takes a load."""
        defaults = ["agent", "chat"] if on_cpu else ["agent", "lookups", "big-result", "chat"]
        names = set[str]()
        for name, make in (self._makers or {name: BUILT_IN[name] for name in defaults}).items():
            for workload in make(source):
                if workload.name in names:
                    raise BenchError(f"two workloads are named {workload.name!r}")
                names.add(workload.name)
                for fault in chosen_faults(self._options.faults):
                    yield with_fault(workload, fault), name in self._scalable

    def _sweep(
        self, measure: Callable[[Load], Result], workload: Workload, scalable: bool, source: Source
    ) -> None:
        options, limit_s = self._options, self._options.turn_limit_s
        usual = SERIAL if workload.size else Load(concurrency=source.sizes.fleet_concurrency)
        loads: Sequence[Load] = (options.loads or [usual]) if scalable else [SERIAL]
        most = min(filter(None, [_MOST_CONCURRENCY, workload.size, options.conversations]))
        if (highest := loads[-1].concurrency or 0) > most:
            raise BenchError(f"{highest} at once are more than the {most:,} conversations of {workload.name}")
        if scalable and limit_s and len(loads) == 1 and (start := loads[0].concurrency):
            last_passing(
                lambda n: meets(measure(Load(concurrency=n)), limit_s), start, most, _CAPACITY_PRECISION
            )
        else:
            for load in loads:
                measure(load)

    def _measure(
        self,
        target: Target,
        served: Served,
        source: Source,
        arm: Arm,
        workload: Workload,
        scalable: bool,
        load: Load,
    ) -> Result:
        options, repeats = self._options, source.sizes.repeats
        usual = max(load.conversations, source.sizes.file_conversations if workload.size else 0)
        conversations = min(filter(None, [options.conversations or usual, workload.size])) if scalable else 1
        policy = options.policy
        if arm.name == target.own_gateway:
            policy = policy or workload.policy
            arm = replace(arm, headers={"x-warmline-policy": unwarmed(policy) if load.is_serial else policy})

        def play(arm: Arm, title: str) -> Result:
            runs = []
            for repeat in range(1, repeats + 1):
                which = f", run {repeat} of {repeats}" if repeats > 1 else ""
                with self._progress.step(title + which) as show:
                    requests = Requests(arm, served.model, workload.window, served.is_vllm)
                    player = Player(workload, load, requests, target.instruments, show)
                    runs.append(player.play(conversations, options.seed, options.api_key))
            return summarise(workload, arm.name, load, conversations, runs, self._setting)

        title = f"{arm.name}: {workload.name}" + ("" if load.is_serial else f", {load}")
        result, report = play(arm, title), self.report or Report(setting=self._setting, notes=self._notes)
        if needs_own_baseline(result, report):
            uncached = play(replace(arm, name=CACHE_OFF, defeats_cache=True), f"{title}, uncached")
            result = with_own_baseline(result, uncached)
        result.policy = policy if arm.headers else None
        self.report = with_result(report, result)
        self._save(self.report)
        return result


def _maker(name: str) -> Maker:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not Path(name).exists():
        raise BenchError(f"--workload: {name!r} is no file, nor one of {', '.join(BUILT_IN)}")
    return read_file(Path(name))

"""A whole bench: every arm on every workload, with the report saved as it grows."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import httpx

from bench.capacity import last_passing
from bench.measure.arms import CACHE_OFF, Arm
from bench.measure.cases import Caches, Cases, Planned
from bench.measure.launched import launched_targets
from bench.measure.load import Load
from bench.measure.options import Options
from bench.measure.play import Run
from bench.measure.probe import Served, probe, token_counter
from bench.measure.remote import remote_targets
from bench.measure.runs import Case, Runs
from bench.measure.setting import caches_of, notes_on, setting_of
from bench.measure.target import Target, http_client
from bench.report.model import Report, Result
from bench.report.summary import meets, needs_own_baseline, summarise, with_own_baseline, with_result
from bench.workloads.source import Source
from gateway.upstream.replicas.metrics import Figures
from serving.progress import Progress

_DEFAULT_CONTEXT_TOKENS = 131_072
_CAPACITY_PRECISION = 0.1


class Session:
    """`report` is None until there is a result."""

    def __init__(self, options: Options, progress: Progress) -> None:
        self._options, self._progress, self._cases = options, progress, Cases(options)
        self.report: Report | None = None

    def run(self, save: Callable[[Report], None]) -> None:
        """`save` hears of the report after each run."""
        options, planned, self._save = self._options, None, save
        targets = remote_targets(options) if options.is_remote else launched_targets(options, self._progress)
        with closing(targets), http_client(options.api_key) as http:
            for target in targets:
                with self._progress.step("Warming up"):
                    served = probe(http, target.urls, target.model, options.api_key)
                replicas = target.figures().values()
                caches = _caches(replicas)
                # Planned once: an engine without its cache can choose another context length.
                planned = planned or self._plan(http, target, served, caches)
                # Those of the last stack, which has its cache on unless only cache-off runs.
                self._setting.engine_flags = list(target.engine_flags)
                self._setting.caches = caches_of(replicas)
                self._setting.gpu_cache_tokens = caches.gpu_tokens or None
                self._runs = Runs(options, target, served, http, self._progress)
                for each in planned:
                    self._sweep(each, target.arms)
        assert self.report
        self.report.complete = True
        self._save(self.report)

    def _plan(self, http: httpx.Client, target: Target, served: Served, caches: Caches) -> list[Planned]:
        options = self._options
        context_tokens = options.context_tokens or served.context_tokens or _DEFAULT_CONTEXT_TOKENS
        source = Source(
            options.sizes_for(target.on_cpu), context_tokens, served.tokens_per_word, options.seed
        )
        self._setting, self._repeats = setting_of(options, target, served, source), source.sizes.repeats
        self._notes = notes_on(options, target, served)
        count_tokens = token_counter(http, target.urls[0], served.model)
        planned = list(self._cases.planned(source, target.on_cpu, caches, count_tokens))
        # Now, since the answers' lengths are counted by an engine that may be the first of two.
        for each in planned if options.replies else ():
            for number in range(max(map(each.conversations, each.loads))):
                list(each.workload.calls(number))
        return planned

    def _sweep(self, planned: Planned, arms: Sequence[Arm]) -> None:
        limit_s, loads = self._options.turn_limit_s, planned.loads
        if not (planned.is_loaded and limit_s and len(loads) == 1 and loads[0].concurrency):
            for load in loads:
                self._measure(planned, load, [arm for arm in arms if not (arm.needs_load and load.is_serial)])
            return

        def passes(arm: Arm, concurrency: int) -> bool:
            return meets(self._measure(planned, Load(concurrency), [arm])[0], limit_s)

        for arm in arms:
            last_passing(
                partial(passes, arm), loads[0].at_once, planned.most_concurrency, _CAPACITY_PRECISION
            )

    def _measure(self, planned: Planned, load: Load, arms: Sequence[Arm]) -> list[Result]:
        case, runs = self._runs.case(planned, load), {arm.name: list[Run]() for arm in arms}
        earlier = (each.case for each in (self.report.results if self.report else ()))
        is_compared = len(arms) > 1 or (
            not self._options.turn_limit_s and (case.workload.name, load) in earlier
        )
        results, order = dict[str, Result](), interleaved(arms, self._repeats, is_compared)
        for number, arm in enumerate(order, 1):
            which = f", run {number} of {len(order)}" if len(order) > 1 else ""
            runs[arm.name].append(self._runs.play(case, arm, len(runs[arm.name]), which))
            results[arm.name] = self._result(case, arm, runs[arm.name])
            self._record(results[arm.name])
        for arm in arms:
            if self.report and needs_own_baseline(results[arm.name], self.report):
                cold = replace(arm, defeats_cache=True)
                uncached = [self._runs.play(case, cold, n, ", uncached") for n in range(self._repeats)]
                baseline = self._result(case, replace(cold, name=CACHE_OFF), uncached)
                self._record(with_own_baseline(results[arm.name], baseline))
        return list(results.values())

    def _result(self, case: Case, arm: Arm, runs: Sequence[Run]) -> Result:
        result = summarise(
            case.workload, arm.name, case.load, case.conversations, runs, self._setting, case.floor
        )
        result.policy, result.router = self._runs.policy(case, arm), self._runs.descriptions.get(arm.name)
        result.replaced_replica = case.replaces_replica
        return result

    def _record(self, result: Result) -> None:
        self.report = with_result(self.report or Report(setting=self._setting, notes=self._notes), result)
        self._save(self.report)


def interleaved(arms: Sequence[Arm], repeats: int, is_compared: bool) -> list[Arm]:
    """Every arm once, then every arm again from one further on, so that a drift in speed falls on all.

    With one repeat, the first arm with a cache also runs last. Its two runs show the noise.
    """
    order = [arms[(repeat + n) % len(arms)] for repeat in range(repeats) for n in range(len(arms))]
    twin = [arm for arm in arms if arm.name != CACHE_OFF][:1]
    return order + twin if repeats == 1 and is_compared else order


def _caches(replicas: Collection[Figures]) -> Caches:
    kept_tokens = sum(each.kv_tokens or each.gpu_tokens or 0 for each in replicas)
    return Caches(sum(each.gpu_tokens or 0 for each in replicas), kept_tokens)

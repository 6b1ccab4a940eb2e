"""The steps of an acceptance run, on one stack that has started."""

from collections.abc import Callable
from dataclasses import replace

from bench.accept import plan
from bench.accept.known_load import KnownLoad
from bench.accept.model import Reading
from bench.accept.plan import Play, Scale
from bench.errors import BenchError
from bench.measure.arms import CACHE_OFF, STICKY, Requests
from bench.measure.load import SERIAL, Load
from bench.measure.play import Player
from bench.measure.probe import probe
from bench.measure.target import Target, http_client
from bench.report.model import Result, Setting
from bench.report.summary import summarise
from bench.workloads import synthetic
from bench.workloads.faults import with_fault
from bench.workloads.model import Workload, chars_of
from bench.workloads.source import Source
from gateway.upstream.replicas.metrics import Figures

# An engine hangs if a call takes a minute, and as long as this many prefills of all that a step holds.
LEAST_CALL_LIMIT_S = 60
_CALL_LIMIT_PREFILLS, _CHARS_A_TOKEN = 15, 5


class Steps:
    """Making it warms the stack up. An engine describes its tier only once it has used it."""

    def __init__(self, target: Target, scale: Scale) -> None:
        self._target, self._arms = target, {arm.name: arm for arm in target.arms}
        # Starting another engine with its cache off would take longer than the arm does.
        self._arms[CACHE_OFF] = replace(self._arms[CACHE_OFF], defeats_cache=True)
        with http_client() as http:
            self.served = served = probe(http, target.urls, target.model, None)
        if not (served.is_vllm and served.context_tokens):
            raise BenchError("the engine refuses `ignore_eos` or `cache_salt`, or does not give its context")
        self.source = Source(scale.sizes, served.context_tokens, served.tokens_per_word, seed=0)
        self._load = KnownLoad(self._arms[STICKY].urls, served, scale)

    def cache(self) -> Figures:
        """Of the first replica. They are all alike."""
        return next(iter(self._target.figures().values()))

    def meter(self) -> list[Reading]:
        assert self._target.instruments.meter
        return list(self._load.readings(self._target.instruments.meter))

    def play(self, play: Play, setting: Setting, show: Callable[[str], None]) -> Result:
        workload, load = self._work(play)
        conversations = workload.size or 1
        requests = Requests(self._arms[play.arm], self.served.model, workload.window, is_vllm=True)
        *_, last = workload.calls(0)
        all_tokens = conversations * chars_of(last.messages) / _CHARS_A_TOKEN
        limit_s = max(LEAST_CALL_LIMIT_S, _CALL_LIMIT_PREFILLS * all_tokens / self._load.tokens_per_s)
        player = Player(workload, load, requests, self._target.instruments, show, limit_s)
        run = player.play(conversations, 0, None)
        return summarise(replace(workload, name=play.workload), play.arm, load, conversations, [run], setting)

    def _work(self, play: Play) -> tuple[Workload, Load]:
        if play.launch == plan.DEFAULT:
            [turn] = synthetic.agent(self.source)
            return with_fault(turn, "clock" if play.workload == plan.CLOCK else "none"), SERIAL
        if not (cache_tokens := self.cache().gpu_tokens):
            raise BenchError("the engine's metrics do not give the size of its cache")
        replicas = self._target.replicas or 1
        total_tokens = round(plan.CACHE_MULTIPLE * cache_tokens * replicas)
        agents = synthetic.outgrowing(self.source, plan.AGENTS * replicas, total_tokens)
        return agents, Load(concurrency=agents.size)

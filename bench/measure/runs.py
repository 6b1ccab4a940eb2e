"""One arm's run on a target: with a router of its own, and perhaps with a replica replaced midway."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import httpx

from bench.errors import BenchError
from bench.floor import engine_tokenizer, floor_tokens
from bench.launcher import Server, running
from bench.measure.arms import WARMLINE, Arm, Requests
from bench.measure.cases import Planned
from bench.measure.launched import unwarmed
from bench.measure.load import SERIAL, Load
from bench.measure.options import Options
from bench.measure.play import Player, Run, closed
from bench.measure.probe import Served, probe
from bench.measure.target import Target
from bench.policies import CHOSEN
from bench.report.summary import Floor
from bench.workloads.model import Workload
from serving.progress import Progress


class Case(NamedTuple):
    """What every arm is given alike."""

    workload: Workload
    load: Load
    conversations: int
    floor: Floor | None
    replaces_replica: bool


class Runs:
    def __init__(
        self, options: Options, target: Target, served: Served, http: httpx.Client, progress: Progress
    ) -> None:
        self._options, self._target, self._served = options, target, served
        self._http, self._progress = http, progress
        self._floors: dict[tuple[str, int], Floor | None] = {}
        # Of the peers that have run, by arm.
        self.descriptions: dict[str, str | None] = {}

    def case(self, planned: Planned, load: Load) -> Case:
        workload, conversations = planned.workload, planned.conversations(load)
        key = workload.name, conversations
        # A search for capacity would have thousands of conversations to count.
        if planned.is_loaded and not self._options.turn_limit_s and key not in self._floors:
            self._floors[key] = self._floor(workload, conversations)
        replaces = planned.is_loaded and self._options.replaces_replica
        return Case(workload, load, conversations, self._floors.get(key), replaces)

    def policy(self, case: Case, arm: Arm) -> str | None:
        if self._is_own_gateway(arm):
            return self._options.policy or case.workload.policy
        return self._options.policy if arm.headers else None

    def play(self, case: Case, arm: Arm, repeat: int, detail: str) -> Run:
        options, (workload, load, conversations, *_) = self._options, case
        if self._is_own_gateway(arm):
            policy = CHOSEN if options.policy else workload.policy
            arm = replace(arm, headers={"x-warmline-policy": unwarmed(policy) if load.is_serial else policy})
        title = f"{arm.name}: {workload.name}{'' if load == SERIAL else f', {load}'}{detail}"
        with self._progress.step(title) as show, self._router(arm) as router:
            routed = replace(arm, urls=[router.url]) if router else arm
            player = Player(workload, load, self._requests(routed, workload), self._target.instruments, show)
            midway = partial(self._replace_replica, router, repeat) if case.replaces_replica else None
            return player.play(conversations, options.seed, options.api_key, midway)

    def _is_own_gateway(self, arm: Arm) -> bool:
        return arm.name == WARMLINE and WARMLINE in self._target.routers

    def _requests(self, arm: Arm, workload: Workload) -> Requests:
        return Requests(arm, self._served.model, workload.window, self._served.is_vllm)

    @contextmanager
    def _router(self, arm: Arm) -> Iterator[Server | None]:
        if not (make_plan := self._target.routers.get(arm.name)):
            yield None
            return
        with running(make_plan(self._served)) as router:
            self.descriptions[arm.name] = router.description
            if self._warm_up(router.url).is_vllm != self._served.is_vllm:
                raise BenchError(f"{arm.name} refuses `ignore_eos` or `cache_salt`, which the other arms get")
            yield router

    def _replace_replica(self, router: Server | None, repeat: int) -> None:
        assert self._target.replace_replica
        self._warm_up(self._target.replace_replica(repeat))
        if router:
            router.wait_until_ready()

    def _warm_up(self, url: str) -> Served:
        return probe(self._http, [url], self._served.model, self._options.api_key)

    def _floor(self, workload: Workload, conversations: int) -> Floor | None:
        """None without an engine that tokenizes and gives the size of its blocks."""
        url, figures = next(iter(self._target.figures().items()), ("", None))
        if not (figures and figures.block_tokens):
            return None
        tokenize = engine_tokenizer(self._http, url, self._requests(Arm("", ()), workload).body)
        with self._progress.step(f"Counting the floor of {workload.name}"), suppress(BenchError):
            calls = (call for number in range(conversations) for call in workload.calls(number))
            turns = sum(call.ends_turn for n in range(conversations) for call in closed(workload.calls(n)))
            return Floor(floor_tokens(calls, tokenize, figures.block_tokens), turns)
        return None

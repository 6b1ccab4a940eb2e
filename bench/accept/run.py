"""An acceptance run: three launches and their steps, with the report saved after each."""

import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from msgspec.structs import replace

from bench.accept import checks, plan
from bench.accept.launches import CannotRun, Launches
from bench.accept.machine import read_machine
from bench.accept.model import Acceptance, Outcome, Started, Verdict
from bench.accept.plan import DEFAULT, LAUNCHES, METER, TIER, Play
from bench.accept.steps import Steps
from bench.errors import BenchError
from bench.launcher import environment
from bench.measure import launched
from bench.measure.setting import new_setting
from bench.measure.target import Target, http_client
from bench.report.summary import with_result
from serving import logs
from serving.errors import ServingError
from serving.flags import ExtraFlags, split_model
from serving.launch import Launch
from serving.leases import Lease
from serving.ports import LOOPBACK, free_ports
from serving.progress import Progress
from serving.replica import Replica
from serving.stack import GatewayPlan, Stack


class AcceptanceRun:
    """`report` is None until the default launch has been planned."""

    def __init__(
        self, arguments: Sequence[str], only: Sequence[str], small: bool | None, progress: Progress
    ) -> None:
        """`arguments` is the operator's `[MODEL] [FLAGS]...`. `only` names launches, and none is all."""
        launched.check_arguments(arguments)
        if unknown := [name for name in only if name not in LAUNCHES]:
            raise BenchError(f"--launch: {unknown[0]!r} is not one of {', '.join(LAUNCHES)}")
        self._arguments, self._only, self._small, self._progress = arguments, only, small, progress
        self._flags = ExtraFlags(split_model(arguments)[1])
        if self._flags.value("--replicas") is not None:
            raise BenchError("the acceptance run has one engine at a time; leave --replicas out")
        self.report: Acceptance | None = None

    def run(self, log_dir: Path, save: Callable[[Acceptance], None]) -> None:
        """`save` hears of the report after each step, and at the end however that comes."""
        self._log_dir, self._on_save, self._started_s = log_dir, save, time.monotonic()
        with closing(Lease()) as self._lease:
            self._begin()
            try:
                for name in LAUNCHES:
                    if self._only and name not in self._only:
                        self._report.problems[name] = Outcome(Verdict.NOT_RUN, "--launch leaves it out")
                        continue
                    with self._recorded(name):
                        self._run_launch(name)
                self._report.complete = True
            finally:
                self._save()

    @property
    def _report(self) -> Acceptance:
        assert self.report
        return self.report

    def _begin(self) -> None:
        """What stops this would stop every launch, so it is an error and not a failed check."""
        self._launches = Launches(self._arguments, self._progress, self._lease)
        launch = self._launches.default
        if not launch.engine.is_vllm:
            raise BenchError(
                "the acceptance run needs vLLM. Install the `gpu` extra, or set WARMLINE_VLLM to a CPU build"
            )
        gpus = len(launch.placement.gpus)
        self._scale = plan.SMALL if (not gpus if self._small is None else self._small) else plan.FULL
        setting = new_setting(
            launch.model, launch.engine.name, launched.hardware_of([launch]), self._scale.sizes
        )
        setting.device, setting.gpus = "GPU" if gpus else "CPU", gpus
        self.report = Acceptance(setting=setting, command=self._command(), machine=read_machine(launch))
        if self._flags.value("--load-format") == "dummy":
            self.report.notes.append("The weights are random, so only the model's shape counts.")
        self._save()

    def _command(self) -> str:
        options = [word for name in self._only for word in ("--launch", name)]
        options += {None: [], True: ["--small"], False: ["--full"]}[self._small]
        return shlex.join(
            ["warmline", "bench", "accept", *launched.without_secrets(self._arguments), *options]
        )

    def _run_launch(self, name: str) -> None:
        default = self._report.launches.get(DEFAULT)
        launch = self._launches.named(name, self._scale, default.gpu_tokens if default else None)
        pending: list[str | Play] = [METER] if name == DEFAULT else []
        pending += [play for play in plan.PLAYS if play.launch == name]
        # A stack that dies is started once more for the steps that are left.
        for _ in range(2):
            with self._running(name, launch) as (steps, stack):
                [replica] = stack.replicas
                while pending:
                    step = pending.pop(0)
                    with self._recorded(str(step), replica), self._progress.step(str(step)) as show:
                        self._take(step, steps, show)
                        self._read_cache(name, steps)
                    if not (_is_healthy(replica.url) and _is_healthy(stack.url)):
                        break
            if not pending:
                return
        raise BenchError("the engine or the gateway died twice")

    @contextmanager
    def _running(self, name: str, launch: Launch) -> Iterator[tuple[Steps, Stack]]:
        self._progress.say(f"Launch {LAUNCHES.index(name) + 1} of {len(LAUNCHES)}: {name}")
        log_dir, began_s, [port] = self._log_dir / name, time.monotonic(), free_ports(1)
        log = log_dir / f"gateway-{port}.log"
        with (
            tempfile.TemporaryDirectory(prefix="warmline-bench-") as data_dir,
            Stack(
                [launch],
                GatewayPlan(LOOPBACK, port, environment(data_dir=data_dir), log=log),
                log_dir,
                self._progress,
            ) as stack,
            launched.as_target(stack) as target,
        ):
            self._lease.reserve(0)
            start_s, [replica] = time.monotonic() - began_s, stack.replicas
            if name == TIER and not replica.launch.tier.gib:
                raise BenchError(f"the engine did not start with its RAM tier; its logs are in {log_dir}")
            with self._progress.step("Warming up"), _explained(replica):
                steps = Steps(target, self._scale)
            self._report.launches[name] = Started(
                flags=list(target.engine_flags),
                start_s=start_s,
                context_tokens=steps.served.context_tokens,
                tier=replica.launch.tier.summary,
                wants_tier=bool(launch.tier.gib),
            )
            self._read_cache(name, steps)
            self._describe(target, steps)
            self._save()
            yield steps, stack

    def _read_cache(self, name: str, steps: Steps) -> None:
        """Before 0.36 a tier's size is estimated from its use, so later readings are better."""
        started, cache = self._report.launches[name], steps.cache()
        started.block_tokens, started.gpu_tokens = cache.block_tokens, cache.gpu_tokens
        started.ram_tokens = cache.tiers.ram_tokens if cache.tiers else None

    def _describe(self, target: Target, steps: Steps) -> None:
        """The first engine that starts."""
        report = self._report
        if report.setting.replicas is None:
            report.setting = replace(
                report.setting,
                engine=target.engine,
                engine_flags=list(target.engine_flags),
                replicas=target.replicas,
                context_tokens=steps.source.context_tokens,
            )
            report.notes += [meter.method] if (meter := target.instruments.meter) else []

    def _take(self, step: str | Play, steps: Steps, show: Callable[[str], None]) -> None:
        if isinstance(step, str):
            self._report.readings = steps.meter()
            return
        result = steps.play(step, self._report.setting, show)
        self.report = with_result(self._report, result)
        if result.failed_calls:
            raise BenchError(f"{result.failed_calls} calls failed. The first: {result.first_failure}")

    @contextmanager
    def _recorded(self, name: str, replica: Replica | None = None) -> Iterator[None]:
        """Whatever goes wrong in one step, the others may still work."""
        try:
            with _explained(replica):
                yield
        except Exception as error:
            verdict = Verdict.NOT_RUN if isinstance(error, CannotRun) else Verdict.FAIL
            self._report.problems[name] = Outcome(verdict, _words(error))
            self._progress.say(f"{verdict} {name}: {_words(error)}")
        self._save()

    def _save(self) -> None:
        report, before = self._report, self._report.checks
        report.took_s, report.checks = time.monotonic() - self._started_s, checks.judged(report)
        self._on_save(report)
        for name, outcome in report.checks.items():
            if outcome.verdict is not Verdict.NOT_RUN and outcome != before.get(name):
                self._progress.say(f"{outcome.verdict} {name}: {outcome.text}")


@contextmanager
def _explained(replica: Replica | None) -> Iterator[None]:
    """A call to a dead engine says little, and its log says why it died."""
    try:
        yield
    except Exception as error:
        if not replica or _is_healthy(replica.url) or not (log := replica.process.log):
            raise
        cause = logs.cause(logs.tail(log))
        raise BenchError(f"the engine died: {_words(error)}\nFrom its log, {log}:\n{cause}") from error


def _is_healthy(url: str) -> bool:
    with suppress(httpx.HTTPError), http_client() as http:
        return http.get(f"{url}/health").is_success
    return False


def _words(error: Exception) -> str:
    is_for_operators = isinstance(error, BenchError | ServingError | CannotRun)
    return str(error) if is_for_operators else f"{type(error).__name__}: {error}"

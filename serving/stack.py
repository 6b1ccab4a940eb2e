"""Engines and a gateway on this machine, started and stopped as one."""

import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx

from serving import logs
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.launch import Launch
from serving.model_files import downloading_bytes
from serving.ports import LOOPBACK, check_port, free_ports, local_url
from serving.process import Process
from serving.progress import POLL_S, Progress

# Time to exit with nothing left to finish. The gateway drains first, so that is all an engine needs.
EXIT_S = 10
# Engines get no limit, since a download can take hours. The gateway only has to load a tokenizer.
GATEWAY_START_LIMIT_S = 300


@dataclass(frozen=True)
class GatewayPlan:
    host: str
    port: int
    environment: Mapping[str, str]
    flags: Sequence[str] = ()
    log: Path | None = None  # None shows its lines on stderr.
    drain_s: float = 0  # How long calls in progress get when the stack stops.


@dataclass(frozen=True)
class Replica:
    number: int
    url: str
    process: Process


class Stack:
    """`with Stack(...)` starts everything, and returns once the gateway can use every replica."""

    def __init__(
        self, launches: Sequence[Launch], gateway: GatewayPlan, log_dir: Path, progress: Progress
    ) -> None:
        self.url = local_url(gateway.host, gateway.port)
        self.replicas: list[Replica] = []
        self._launches, self._plan, self._log_dir, self._progress = launches, gateway, log_dir, progress
        self._gateway: Process | None = None
        # A proxy from the environment cannot reach this machine's loopback.
        self._client = httpx.Client(trust_env=False, timeout=5)

    def __enter__(self) -> Self:
        try:
            self._check()
            self._start_engines()
            self._start_gateway()
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._gateway:
                self._gateway.ask_to_stop()
                self._gateway.wait()
            for replica in self.replicas:
                replica.process.ask_to_stop()
            for replica in self.replicas:
                replica.process.wait()
        finally:
            # There is something left to kill only when a second Ctrl-C cut the above short.
            self._kill()

    def served_model(self) -> str:
        return str(self._client.get(f"{self.replicas[0].url}/v1/models").json()["data"][0]["id"])

    def watch(self) -> None:
        """Report replicas as they die. Raises when the gateway or the last replica has."""
        alive = list(self.replicas)
        while True:
            self._raise_if_gateway_ended()
            for replica in [replica for replica in alive if replica.process.exit_code is not None]:
                alive.remove(replica)
                report = _obituary(f"replica {replica.number}", replica.process)
                if not alive:
                    raise ServingError(f"no replica is left: {report}")
                self._progress.say(f"Going on with {len(alive)} of {len(self.replicas)} replicas: {report}")
            time.sleep(POLL_S)

    def _check(self) -> None:
        check_port(self._plan.host, self._plan.port)
        given = ExtraFlags(self._launches[0].flags)
        for flag in ("--host", "--port", "--uds", "--api-key"):
            if given.value(flag) is not None:
                raise ServingError(f"{flag} cannot be set for these engines: only the gateway talks to them")
        try:
            self._log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ServingError(f"cannot keep logs in {self._log_dir}: {error.strerror}") from error

    def _start_engines(self) -> None:
        total, first = len(self._launches), self._launches[0]
        for wave in sorted({launch.placement.wave for launch in self._launches}):
            due = [launch for launch in self._launches if launch.placement.wave == wave]
            ports = free_ports(len(due), besides=self._plan.port)
            started = [self._start_engine(launch, port) for launch, port in zip(due, ports, strict=True)]
            for replica in started:
                self._progress.say(f"Replica {replica.number} logs to {replica.process.log}")
            with self._progress.step(f"Starting {first.engine.name}") as show:
                while started := [replica for replica in started if not self._is_healthy(replica)]:
                    self._raise_if_replica_ended()
                    if (size_bytes := downloading_bytes(first.model)) is not None:
                        show(f"downloading the model, {size_bytes / 1e6:,.0f} MB so far")
                    else:
                        ready = f", {len(self.replicas) - len(started)} of {total} replicas ready"
                        show(f"loading the model{ready if total > 1 else ''}")
                    time.sleep(2 * POLL_S)

    def _start_engine(self, launch: Launch, port: int) -> Replica:
        number = len(self.replicas) + 1
        # The gateway's port keeps apart the logs of two stacks that share a folder.
        log = self._log_dir / f"engine-{self._plan.port}-{number}.log"
        # vLLM would demand this key of the gateway, which has none to give.
        environment = {name: value for name, value in launch.environment.items() if name != "VLLM_API_KEY"}
        process = Process(launch.argv(LOOPBACK, port), environment, log, EXIT_S)
        self.replicas.append(Replica(number, local_url(LOOPBACK, port), process))
        return self.replicas[-1]

    def _start_gateway(self) -> None:
        plan = self._plan
        argv = [sys.executable, "-m", "warmline", "gateway", "--host", plan.host, "--port", str(plan.port)]
        argv += [*plan.flags, *(word for replica in self.replicas for word in ("--replica", replica.url))]
        # No spinner here: the gateway may write to the same terminal.
        self._progress.say("Starting the gateway")
        self._gateway = Process(argv, plan.environment, plan.log, plan.drain_s + EXIT_S)
        deadline_s = time.monotonic() + GATEWAY_START_LIMIT_S
        while not self._all_usable(readiness := self._readiness()):
            self._raise_if_gateway_ended()
            self._raise_if_replica_ended()
            if time.monotonic() > deadline_s:
                raise ServingError(f"the gateway did not become ready; its last answer was {readiness}")
            time.sleep(POLL_S)

    def _is_healthy(self, replica: Replica) -> bool:
        try:
            return self._client.get(f"{replica.url}/health", timeout=1).is_success
        except httpx.TransportError:
            return False

    def _readiness(self) -> dict[str, Any]:
        try:
            return dict(self._client.get(f"{self.url}/ready").json())
        except (httpx.TransportError, ValueError):
            return {}

    def _all_usable(self, readiness: dict[str, Any]) -> bool:
        # An admin may have added others.
        return int(readiness.get("replicas_up", 0)) >= len(self.replicas)

    def _raise_if_replica_ended(self) -> None:
        for replica in self.replicas:
            if replica.process.exit_code is not None:
                raise ServingError(_obituary(f"replica {replica.number}", replica.process))

    def _raise_if_gateway_ended(self) -> None:
        if self._gateway and self._gateway.exit_code is not None:
            raise ServingError(_obituary("the gateway", self._gateway))

    def _kill(self) -> None:
        processes = [replica.process for replica in self.replicas] + (
            [self._gateway] if self._gateway else []
        )
        while any(process.exit_code is None for process in processes):
            # This takes a moment at most, and one more Ctrl-C must not skip it.
            with suppress(KeyboardInterrupt):
                for process in processes:
                    process.kill()
                for process in processes:
                    process.wait()
        self._client.close()


def _obituary(name: str, process: Process) -> str:
    assert process.exit_code is not None
    report = f"{name} {logs.ending(process.exit_code)}"
    if not process.log:
        return report
    if not 0 <= process.exit_code <= 128:  # A signal leaves no last words, and older errors would mislead.
        return f"{report}. Its log is {process.log}"
    cause = textwrap.indent(logs.cause(logs.tail(process.log)), "  ")
    return f"{report}. From its log, {process.log}:\n{cause}"

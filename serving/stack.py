"""Engines and a gateway on this machine, started and stopped as one."""

import json
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import httpx

from serving import logs
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.kv_sweep import sweeping
from serving.launch import Launch
from serving.model_files import downloading_bytes
from serving.placement import gpus_held
from serving.ports import LOOPBACK, check_port, free_ports, local_url
from serving.process import Process
from serving.progress import POLL_S, Progress
from serving.replica import Replica
from serving.restarts import Restarts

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

    def argv(self, replica_urls: Sequence[str]) -> list[str]:
        argv = [sys.executable, "-m", "warmline", "gateway", "--host", self.host, "--port", str(self.port)]
        return [*argv, *self.flags, *(word for url in replica_urls for word in ("--replica", url))]


class Stack:
    """`with Stack(...)` starts everything, and returns once the gateway, if any, can use every replica."""

    def __init__(
        self, launches: Sequence[Launch], gateway: GatewayPlan | None, log_dir: Path, progress: Progress
    ) -> None:
        self.url = local_url(gateway.host, gateway.port) if gateway else ""
        self._port = gateway.port if gateway else 0
        self.replicas: list[Replica] = []
        self._launches, self._plan, self._log_dir, self._progress = launches, gateway, log_dir, progress
        self._gateway: Process | None = None
        self._sweeper = ExitStack()
        # A proxy from the environment cannot reach this machine's loopback.
        self._client = httpx.Client(trust_env=False, timeout=5)

    def __enter__(self) -> Self:
        try:
            self._check()
            if shared := self._launches[0].shared:
                self._sweeper.enter_context(sweeping(shared.kv_dir, self._progress))
            self._start_engines()
            if self._plan:
                self._start_gateway(self._plan)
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

    def reload(self) -> None:
        """Have the gateway read its settings file again."""
        if self._gateway:
            self._gateway.send_signal(signal.SIGHUP)

    def watch(self) -> None:
        """Restart replicas as they die. Raises when the gateway has."""
        restarts = Restarts(self.replicas, self._progress)
        while True:
            self._raise_if_gateway_ended()
            restarts.step(time.monotonic())
            time.sleep(2 * POLL_S)

    def _check(self) -> None:
        if self._plan:
            check_port(self._plan.host, self._plan.port)
        given = [ExtraFlags(launch.flags) for launch in self._launches]
        for flag in ("--host", "--port", "--uds", "--api-key"):
            if any(flags.value(flag) is not None for flags in given):
                raise ServingError(f"{flag} cannot be set for these engines: only the gateway talks to them")
        try:
            self._log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ServingError(f"cannot keep logs in {self._log_dir}: {error.strerror}") from error

    def _start_engines(self) -> None:
        total, first = len(self._launches), self._launches[0]
        for wave in sorted({launch.placement.wave for launch in self._launches}):
            due = [launch for launch in self._launches if launch.placement.wave == wave]
            ports = free_ports(len(due), besides=self._port)
            started = [self._start_engine(launch, port) for launch, port in zip(due, ports, strict=True)]
            with self._progress.step(f"Starting {first.engine.name}") as show:
                while started := [replica for replica in started if not replica.has_started()]:
                    sizes = map(downloading_bytes, {launch.model for launch in due})
                    if arriving := [size_bytes for size_bytes in sizes if size_bytes is not None]:
                        show(f"downloading the model, {sum(arriving) / 1e6:,.0f} MB so far")
                    else:
                        ready = f", {len(self.replicas) - len(started)} of {total} replicas ready"
                        show(f"loading the model{ready if total > 1 else ''}")
                    time.sleep(2 * POLL_S)

    def _start_engine(self, launch: Launch, port: int) -> Replica:
        number = len(self.replicas) + 1
        # The gateway's port keeps apart the logs of two stacks that share a folder.
        log = self._log_dir / f"engine-{self._port}-{number}.log"
        # vLLM would demand this key of the gateway, which has none to give.
        environment = {name: value for name, value in launch.environment.items() if name != "VLLM_API_KEY"}
        launch = replace(launch, environment=environment)
        about = f"serves {launch.model}" if launch.is_pooling else f"has {launch.tiers_summary}"
        self._progress.say(f"Replica {number} {about}")
        self._progress.say(f"Replica {number} logs to {log}")
        self.replicas.append(
            Replica(f"replica {number}", launch, LOOPBACK, port, log, EXIT_S, self._progress)
        )
        return self.replicas[-1]

    def _start_gateway(self, plan: GatewayPlan) -> None:
        argv = plan.argv([replica.url for replica in self.replicas])
        # No spinner here: the gateway may write to the same terminal.
        self._progress.say("Starting the gateway")
        environment = {**self._gpu_counts(), **plan.environment}
        self._gateway = Process(argv, environment, plan.log, plan.drain_s + EXIT_S)
        deadline_s = time.monotonic() + GATEWAY_START_LIMIT_S
        while not self._all_usable(readiness := self._readiness()):
            self._raise_if_gateway_ended()
            self._raise_if_replica_ended()
            if time.monotonic() > deadline_s:
                raise ServingError(f"the gateway did not become ready; its last answer was {readiness}")
            time.sleep(POLL_S)

    def _gpu_counts(self) -> dict[str, str]:
        """For GPU seconds. Each data-parallel rank is a replica."""
        everyone = [launch.placement for launch in self._launches]
        counts = {
            replica.url: gpus_held(replica.launch.placement, everyone)
            / ExtraFlags(replica.launch.flags).ranks
            for replica in self.replicas
            if replica.launch.placement.gpus
        }
        return {"WARMLINE_REPLICA_GPUS": json.dumps(counts)} if counts else {}

    def _readiness(self) -> dict[str, Any]:
        try:
            return dict(self._client.get(f"{self.url}/ready").json())
        except (httpx.TransportError, ValueError):
            return {}

    def _all_usable(self, readiness: dict[str, Any]) -> bool:
        # Each rank of an engine is listed, and an admin may have added others. Only an admin gets the list.
        if "replicas" not in readiness:
            return int(readiness.get("replicas_up", 0)) >= len(self.replicas)
        up = {entry["url"].partition("#")[0] for entry in readiness["replicas"] if entry["up"]}
        return all(replica.url in up for replica in self.replicas)

    def _raise_if_replica_ended(self) -> None:
        for replica in self.replicas:
            if replica.process.exit_code is not None:
                raise ServingError(replica.exit_report())

    def _raise_if_gateway_ended(self) -> None:
        if self._gateway and self._gateway.exit_code is not None:
            raise ServingError(logs.exit_report("the gateway", self._gateway.exit_code, self._gateway.log))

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
        for replica in self.replicas:
            replica.close()
        self._sweeper.close()
        self._client.close()

"""Starts the bench's gateways, other routers and stub engine. All listen on loopback only."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench.errors import BenchError
from bench.measure.target import http_client
from bench.overhead.database import scratch_schema
from serving import logs
from serving.ports import LOOPBACK, free_ports, local_url
from serving.process import Process
from serving.stack import GATEWAY_START_LIMIT_S, GatewayPlan

_WAIT_LIMIT_S = 180

# Asks the server at this URL.
IsReady = Callable[[httpx.Client, str], bool]


@dataclass(frozen=True)
class ServerPlan:
    name: str
    argv: Sequence[str]
    environment: Mapping[str, str]
    port: int
    folder: Path
    is_ready: IsReady
    # One that it lets in.
    api_key: str | None = None
    grace_s: float = 0
    # For a report: a peer's version and settings.
    description: str | None = None


class Server:
    def __init__(self, plan: ServerPlan, process: Process) -> None:
        self.name, self.api_key, self.description = plan.name, plan.api_key, plan.description
        self.url, self.pid = local_url(LOOPBACK, plan.port), process.pid
        self._is_ready, self._process = plan.is_ready, process
        # From its launch until it was first ready.
        self.ready_s = 0.0

    def wait_until_ready(self) -> None:
        deadline_s = time.monotonic() + GATEWAY_START_LIMIT_S
        with http_client(self.api_key) as http:
            while (exit_code := self._process.exit_code) is None and time.monotonic() < deadline_s:
                with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                    if self._is_ready(http, self.url):
                        return
                time.sleep(0.05)
        assert self._process.log
        how = "did not become ready in time" if exit_code is None else logs.ending(exit_code)
        raise BenchError(f"{self.name} {how}:\n{logs.cause(logs.tail(self._process.log))}")

    def resident_mb(self) -> float:
        processes = psutil.Process(self.pid).children(recursive=True)
        return sum(each.memory_info().rss for each in processes) / 2**20


@contextmanager
def running(plan: ServerPlan) -> Iterator[Server]:
    """Gives it once it is ready."""
    log, started_s = plan.folder / f"{plan.name}-{plan.port}.log", time.monotonic()
    with Process(plan.argv, plan.environment, log, plan.grace_s) as process:
        (server := Server(plan, process)).wait_until_ready()
        server.ready_s = time.monotonic() - started_s
        yield server


def environment(**settings: Any) -> dict[str, str]:
    """With these gateway settings. The operator's own would change what is measured.

    They are not flags, which every user of the machine could read a database's password from.
    """
    inherited = {name: text for name, text in os.environ.items() if not name.upper().startswith("WARMLINE_")}
    return inherited | {
        f"WARMLINE_{name.upper()}": json.dumps(value) if isinstance(value, Mapping) else str(value)
        for name, value in settings.items()
        if value not in (None, "")
    }


def gateway_plan(
    folder: Path, replica_urls: Sequence[str], is_ready: IsReady, api_key: str | None = None, **settings: Any
) -> ServerPlan:
    """Its data folder is a new one unless `settings` name another, so it has learned nothing."""
    settings = {"data_dir": tempfile.mkdtemp(prefix="data-", dir=folder), **settings}
    plan = GatewayPlan(LOOPBACK, free_ports(1)[0], environment(**settings))
    argv = plan.argv(replica_urls)
    # The grace lets it store its last rows.
    return ServerPlan("warmline", argv, plan.environment, plan.port, folder, is_ready, api_key, grace_s=5)


def replicas_up(http: httpx.Client, gateway_url: str) -> int:
    with suppress(httpx.TransportError):
        return int(http.get(f"{gateway_url}/ready").json()["replicas_up"])
    return 0


def has_replicas(count: int) -> IsReady:
    return lambda http, url: replicas_up(http, url) >= count


@contextmanager
def gateway_group(
    plan: Callable[..., ServerPlan], count: int, database_url: str | None
) -> Iterator[list[Server]]:
    """With a database they share a new schema in it, and the first leads. Without one they share nothing."""
    with scratch_schema(database_url) as store, ExitStack() as stack:
        gateways = []
        for _ in range(count):
            gateways.append(stack.enter_context(running(plan(database_url=store))))
            if store:
                wait_until(lambda: have_met(gateways), "find a leader", "; a pooler must be in session mode")
        yield gateways


def have_met(gateways: Sequence[Server]) -> bool:
    with http_client(gateways[0].api_key) as http:
        metrics = [http.get(f"{each.url}/metrics").text.splitlines() for each in gateways]
    met = f"warmline_gateways {len(gateways)}.0"
    return "warmline_leader 1.0" in metrics[0] and all(met in lines for lines in metrics)


def wait_until(is_done: Callable[[], bool], what: str, hint: str = "") -> None:
    deadline_s = time.monotonic() + _WAIT_LIMIT_S
    while not is_done():
        if time.monotonic() > deadline_s:
            raise BenchError(f"the gateway did not {what} within {_WAIT_LIMIT_S} s{hint}")
        time.sleep(0.02)

"""Routers that the bench starts: Warmline's gateway, and its peers.

Each run gets a new process, so that none remembers an earlier run or probes the engines during another's.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from bench.errors import BenchError
from serving import logs
from serving.process import Process
from serving.progress import POLL_S
from serving.stack import GATEWAY_START_LIMIT_S


@dataclass(frozen=True)
class RouterPlan:
    argv: Sequence[str]
    environment: Mapping[str, str]
    url: str
    log: Path
    # Asks the router at this URL how many replicas it would send a call to.
    usable_replicas: Callable[[httpx.Client, str], int]
    # For a report: a peer's version and settings.
    description: str | None = None


class Router:
    """`with Router(...)` returns once it can use every replica."""

    def __init__(self, name: str, plan: RouterPlan, replicas: int, http: httpx.Client) -> None:
        self.plan, self._name, self._replicas, self._http = plan, name, replicas, http

    def __enter__(self) -> Self:
        self._process = Process(self.plan.argv, self.plan.environment, self.plan.log, grace_s=0)
        try:
            self.wait_for_replicas()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def wait_for_replicas(self) -> None:
        deadline_s = time.monotonic() + GATEWAY_START_LIMIT_S
        while (exit_code := self._process.exit_code) is None:
            with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                if self.plan.usable_replicas(self._http, self.plan.url) >= self._replicas:
                    return
            if time.monotonic() > deadline_s:
                raise BenchError(
                    f"{self._name} did not find every replica healthy; its log is {self.plan.log}"
                )
            time.sleep(POLL_S)
        raise BenchError(logs.exit_report(self._name, exit_code, self.plan.log))

"""What the bench measures: some arms on the same engines, and the instruments on those."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import httpx

from bench.measure.arms import Arm
from bench.measure.client import bearer
from bench.measure.play import Instruments
from bench.measure.probe import Served
from gateway.upstream.replicas.metrics import Figures
from gateway.upstream.replicas.ranks import split_rank

if TYPE_CHECKING:
    from bench.launcher import ServerPlan


@dataclass(frozen=True)
class Target:
    arms: Sequence[Arm]
    # Every URL that takes calls before any run.
    urls: Sequence[str]
    # None is the only one that the first URL lists.
    model: str | None
    instruments: Instruments
    engine: str
    hardware: str
    replicas: int | None
    gpus: int | None
    on_cpu: bool
    engine_flags: Sequence[str] = ()
    notes: Sequence[str] = field(default_factory=list)
    # By arm: the routers that the bench starts. Each run gets a new process, so that none remembers an
    # earlier run or probes the engines during another's.
    routers: Mapping[str, Callable[[Served], "ServerPlan"]] = field(default_factory=dict)
    # Stops an engine, starts a new one at its address, and gives that address once it answers.
    # Each repeat takes the next engine, since it is chance which conversations a router put on the one.
    replace_replica: Callable[[int], str] | None = None

    def figures(self) -> dict[str, Figures]:
        """Each replica's, by URL, where the engines are known."""
        return self.instruments.counters.replicas() if self.instruments.counters else {}


def http_client(api_key: str | None = None) -> httpx.Client:
    # Servers drop idle connections after seconds, and a request must not be lost to that race.
    limits = httpx.Limits(keepalive_expiry=1)
    return httpx.Client(trust_env=False, timeout=60, limits=limits, headers=bearer(api_key))


def engine_version(http: httpx.Client, url: str) -> str:
    server, _ = split_rank(url)
    with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
        return f"version {http.get(f'{server}/version').json()['version']}"
    return "version unknown"


def counted(gpu_names: Iterable[str]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in Counter(gpu_names).items())

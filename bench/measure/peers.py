"""Other routers for vLLM, as arms. Each has several, since its best policy depends on the traffic."""

import json
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import httpx

from bench.errors import BenchError
from bench.launcher import IsReady, ServerPlan, environment
from bench.measure.arms import SESSION_HEADER, Arm
from bench.measure.probe import Served, step_times
from gateway.upstream.replicas.metrics import Figures
from serving.ports import LOOPBACK, free_ports

VLLM_ROUTER, SMG = PROGRAMS = ("vllm-router", "smg")
PROGRAM_SCHEDULING = "vllm-router-programs"

_BY_SESSION = f"--routing-key-headers {SESSION_HEADER}"
_POLICIES = {
    VLLM_ROUTER: {
        "vllm-router-hash": "--policy consistent_hash",
        "vllm-router-sticky": "--policy sticky_least_loaded",
        "vllm-router-cache": "--policy cache_aware",
        PROGRAM_SCHEDULING: "--policy consistent_hash --enable-program-scheduling",
    },
    SMG: {
        "smg-sticky": f"--policy manual --assignment-mode min_group {_BY_SESSION}",
        "smg-cache": f"--policy cache_aware --sticky-sessions {_BY_SESSION}",
    },
}
_FIRST_WORDS = {
    VLLM_ROUTER: "--log-level warning",
    SMG: "launch --backend vllm --disable-tokenizer-autoload --log-level warn",
}
# By default they take a minute to see that a replica is back.
_HEALTH = "--health-check-interval-secs 2 --health-success-threshold 1 --worker-startup-check-interval 1"


class Peer(NamedTuple):
    name: str
    program: str
    path: Path

    @property
    def arm(self) -> Arm:
        # With one call in flight, holding it back for others' sake would only stall the run.
        return Arm(self.name, (), program=self.program, needs_load=self.name == PROGRAM_SCHEDULING)

    def plan(self, figures: Callable[[], Mapping[str, Figures]], folder: Path, served: Served) -> ServerPlan:
        """`figures` gives the replicas', by URL."""
        replicas, settings = figures(), _POLICIES[self.program][self.name].split()
        if self.name == PROGRAM_SCHEDULING:
            config = json.dumps(_program_config(replicas, served), separators=(",", ":"))
            settings += ["--program-scheduling-config-json", config]
        flags, is_ready = [*_HEALTH.split(), *settings], partial(_has_workers, len(replicas))
        plan = peer_plan(self.program, str(self.path), flags, [*replicas], folder, is_ready)
        description = f"{self.program} {self._version()} with {shlex.join(settings)}"
        return replace(plan, name=self.name, description=description)

    def _version(self) -> str:
        """That of the package in the program's own environment, as vllm-router has no --version."""
        folders = [str(each) for each in self.path.resolve().parent.parent.glob("lib/python*/site-packages")]
        return next(
            (each.version for each in distributions(name=self.program, path=folders)), "(version unknown)"
        )


def peer_plan(
    program: str, path: str, flags: Sequence[str], worker_urls: Sequence[str], folder: Path, is_ready: IsReady
) -> ServerPlan:
    port, metrics_port = free_ports(2)
    argv = [path, *_FIRST_WORDS[program].split(), *flags, "--host", LOOPBACK, "--port", str(port)]
    argv += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(metrics_port)]
    # The bench's own calls bypass a proxy too.
    variables = {name: text for name, text in environment().items() if not name.lower().endswith("_proxy")}
    return ServerPlan(program, [*argv, "--worker-urls", *worker_urls], variables, port, folder, is_ready)


def find_peers(paths: Mapping[str, str], searches: bool) -> list[Peer]:
    """Those at these paths, by program, and the others on PATH if it `searches`."""
    peers = []
    for program in PROGRAMS:
        if given := paths.get(program):
            if not (found := shutil.which(Path(given).expanduser())):
                raise BenchError(f"--{program} names {given}, which is not an executable file")
        elif not (found := shutil.which(program) if searches else None):
            continue
        peers += [Peer(name, program, Path(found).absolute()) for name in _POLICIES[program]]
    return peers


def program_of(arm: str) -> str | None:
    """The peer that has this arm, or is named so."""
    return next((program for program, arms in _POLICIES.items() if arm in (program, *arms)), None)


def how_to_get(program: str) -> str:
    return f"install it with `uv tool install {program}`, or give its path with --{program}"


def notes_on_missing(peers: Sequence[Peer]) -> list[str]:
    missing = [program for program in PROGRAMS if all(peer.program != program for peer in peers)]
    return [f"{each} was not found on PATH. To compare with it, {how_to_get(each)}." for each in missing]


def _has_workers(count: int, http: httpx.Client, url: str) -> bool:
    return sum(bool(each["is_healthy"]) for each in http.get(f"{url}/workers").json()["workers"]) >= count


def _program_config(replicas: Mapping[str, Figures], served: Served) -> dict[str, object]:
    """The engines' true capacity and speed, and the options that did best on agents under pressure."""
    url, figures = next(iter(replicas.items()))
    if not (capacity := figures.kv_tokens or figures.gpu_tokens):
        raise BenchError(f"{PROGRAM_SCHEDULING} needs the cache's size, which {url}/metrics does not give")
    times = step_times(url, served)
    return {
        "program_scheduling_enable_key": "auto",
        "token_capacity_per_dp_rank": capacity,
        "max_segment_rounds": 40,
        "cross_rank_headroom_ratio": 1.0,
        "binding_strategy": "program_round_robin",
        "global_queue": True,
        "stats_window_size": 20,
        "metrics_interval_seconds": 1,
        "prefill_cost_model": {
            "intercept_seconds": round(times.call_s, 6),
            "linear_seconds_per_1k_tokens": round(times.prefill_token_s * 1e3, 6),
            "quadratic_seconds_per_1k_tokens_squared": 0,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": round(times.decode_step_s, 6),
            "batch_step_seconds_per_request": round(times.prefill_token_s, 9),
            "context_step_seconds_per_token": 0,
        },
    }

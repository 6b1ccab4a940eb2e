"""Starting the stub engine, and each router in front of it. All listen on loopback only."""

import json
import os
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from bench.errors import BenchError
from bench.measure.target import http_client
from bench.overhead import stub
from serving import logs
from serving.ports import LOOPBACK, free_ports, local_url
from serving.process import Process

WARMLINE, SMG, VLLM_ROUTER, LITELLM = "warmline", "smg", "vllm-router", "litellm"
_START_LIMIT_S = 180


def as_variables(**settings: str | None) -> dict[str, str]:
    """Not as flags, which every user of the machine could read a database's password from."""
    return {f"WARMLINE_{name.upper()}": value for name, value in settings.items() if value}


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """The operator's own gateway settings would change what is measured."""
    inherited = {key: value for key, value in os.environ.items() if not key.upper().startswith("WARMLINE_")}
    return {**inherited, **variables}


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    pid: int
    # From its launch to its first answer.
    ready_s: float
    api_key: str | None = None

    def resident_mb(self) -> float:
        return (
            sum(each.memory_info().rss for each in psutil.Process(self.pid).children(recursive=True)) / 2**20
        )


@dataclass(frozen=True)
class Rig:
    model: str
    folder: Path

    @contextmanager
    def engine(self, context_tokens: int) -> Iterator[Server]:
        [port] = free_ports(1)
        argv = [sys.executable, "-m", stub.__name__, str(port), self.model, str(context_tokens)]
        with self._running("direct", argv, port) as server:
            yield server

    def gateway(
        self, engine_url: str, api_key: str | None = None, **settings: str | None
    ) -> AbstractContextManager[Server]:
        """`api_key` is one that the settings let in."""
        return self.router(WARMLINE, sys.executable, engine_url, (), as_variables(**settings), api_key)

    @contextmanager
    def router(
        self,
        name: str,
        executable: str,
        engine_url: str,
        flags: Sequence[str] = (),
        variables: Mapping[str, str] = {},
        api_key: str | None = None,
    ) -> Iterator[Server]:
        port, metrics_port = free_ports(2)
        own = ["--host", LOOPBACK, "--port", str(port)]
        rust = [*own, "--policy", "cache_aware", "--worker-urls", engine_url]
        rust += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(metrics_port)]
        data_dir, config = self.folder / f"data-{port}", self.folder / "litellm.yaml"
        upstream = {"model": f"hosted_vllm/{self.model}", "api_base": f"{engine_url}/v1", "api_key": "unused"}
        config.write_text(
            json.dumps({"model_list": [{"model_name": self.model, "litellm_params": upstream}]})
        )
        words = {
            WARMLINE: [
                "-m",
                "warmline",
                "gateway",
                *own,
                "--data-dir",
                str(data_dir),
                "--replica",
                engine_url,
            ],
            SMG: [
                "launch",
                "--backend",
                "vllm",
                "--disable-tokenizer-autoload",
                "--log-level",
                "warn",
                *rust,
            ],
            VLLM_ROUTER: ["--log-level", "warning", *rust],
            LITELLM: ["--config", str(config), *own],
        }
        if name == LITELLM:
            # It does not start without a key, and it would fetch a price list.
            api_key = f"sk-{secrets.token_hex(24)}"
            variables = {**variables, "LITELLM_MASTER_KEY": api_key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        with self._running(name, [executable, *words[name], *flags], port, api_key, variables) as server:
            yield server

    @contextmanager
    def _running(
        self,
        name: str,
        argv: Sequence[str],
        port: int,
        api_key: str | None = None,
        variables: Mapping[str, str] = {},
    ) -> Iterator[Server]:
        url, log, started_s = local_url(LOOPBACK, port), self.folder / f"{name}.log", time.monotonic()
        with Process(argv, environment(variables), log, grace_s=5) as process, http_client(api_key) as http:
            while not self._answers(http, url):
                if process.exit_code is not None or time.monotonic() - started_s > _START_LIMIT_S:
                    how = "in time" if process.exit_code is None else f"(exit code {process.exit_code})"
                    raise BenchError(f"{name} did not start {how}:\n{logs.cause(logs.tail(log))}")
                time.sleep(0.05)
            yield Server(name, url, process.pid, time.monotonic() - started_s, api_key)

    def _answers(self, http: httpx.Client, url: str) -> bool:
        body = {"model": self.model, "messages": [{"role": "user", "content": "Are you there?"}]}
        with suppress(httpx.TransportError):
            return http.post(f"{url}/v1/chat/completions", json=body).is_success
        return False

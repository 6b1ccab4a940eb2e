"""The engines and gateways that a replay plays through. What it starts listens on loopback only."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from bench.errors import BenchError
from bench.floor import Tokenize, engine_tokenizer
from bench.measure.counters import Counters
from bench.measure.target import http_client, replicas_up
from bench.overhead.database import scratch_schema
from bench.overhead.servers import as_variables, environment
from bench.replay.engine import BLOCK_TOKENS, MODEL, Encoder, StandIn
from bench.replay.prompts import rendered
from gateway.upstream.replicas.ranks import split_rank
from serving import logs
from serving.ports import LOOPBACK, free_ports, local_url
from serving.process import Process

_WAIT_LIMIT_S = 180


@dataclass(frozen=True)
class Engines:
    urls: Sequence[str]
    model: str
    context_tokens: int
    block_tokens: int
    tokenize: Tokenize
    # One or the other.
    counters: Counters | None = None
    stand_ins: Sequence[StandIn] = ()
    # Data-parallel ranks count apart.
    replicas: int = 1


@contextmanager
def serving(stand_ins: Sequence[StandIn], encoder: Encoder, context_tokens: int) -> Iterator[Engines]:
    with ExitStack() as stack:
        yield Engines(
            urls=[stack.enter_context(each.serving()) for each in stand_ins],
            model=MODEL,
            context_tokens=context_tokens,
            block_tokens=BLOCK_TOKENS,
            tokenize=lambda call: encoder.ids(rendered(call.messages, call.tools)),
            stand_ins=stand_ins,
            replicas=len(stand_ins),
        )


def running_engines(http: httpx.Client, urls: Sequence[str]) -> Engines:
    """They must all serve the first one's model."""
    urls = [url.rstrip("/").removesuffix("/v1") for url in urls]
    counters = Counters(http, urls)
    replicas, path = counters.replicas(), f"{split_rank(urls[0])[0]}/v1/models"
    try:
        card = http.get(path).raise_for_status().json()["data"][0]
        model, context_tokens = card["id"], int(card["max_model_len"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise BenchError(f"{path} does not name a model and its context, as vLLM does: {error!r}") from None
    if not (block_tokens := next(iter(replicas.values())).block_tokens):
        raise BenchError(f"the metrics of {urls[0]} do not give the size of its cache's blocks")
    tokenize = engine_tokenizer(
        http, urls[0], lambda call: {"model": model, "messages": call.messages, "tools": call.tools or None}
    )
    return Engines(urls, model, context_tokens, block_tokens, tokenize, counters, replicas=len(replicas))


@contextmanager
def launched_gateways(
    engines: Engines,
    settings: Mapping[str, Any],
    count: int = 1,
    database_url: str | None = None,
    replica_key: str | None = None,
) -> Iterator[list[str]]:
    """New ones, which have learned nothing. Without a database they share nothing. Gives their URLs."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="warmline-bench-")))
        store = stack.enter_context(scratch_schema(database_url))
        variables = environment(as_variables(database_url=store, replica_api_key=replica_key))
        (config := folder / "gateway.yaml").write_text(json.dumps({**settings, "replicas": engines.urls}))
        http, urls = stack.enter_context(http_client()), []
        for number, port in enumerate(free_ports(count)):
            argv = [sys.executable, "-m", "warmline", "gateway", "--host", LOOPBACK, "--port", str(port)]
            argv += ["--config", str(config), "--data-dir", str(folder / f"data-{number}")]
            process = stack.enter_context(Process(argv, variables, folder / f"{number}.log", grace_s=5))
            urls.append(url := local_url(LOOPBACK, port))
            _wait_for_start(http, url, process, engines.replicas)
        if store:
            met = f"warmline_gateways {count}.0"
            wait_until(lambda: all(met in http.get(f"{url}/metrics").text for url in urls), "elect a leader")
        yield urls


def _wait_for_start(http: httpx.Client, url: str, process: Process, replicas: int) -> None:
    def is_ready() -> bool:
        if process.exit_code is not None and process.log:
            raise BenchError(f"the gateway did not start:\n{logs.cause(logs.tail(process.log))}")
        return replicas_up(http, url) >= replicas

    wait_until(is_ready, f"find all {replicas} replicas")


def wait_until(is_done: Callable[[], bool], what: str) -> None:
    deadline_s = time.monotonic() + _WAIT_LIMIT_S
    while not is_done():
        if time.monotonic() > deadline_s:
            raise BenchError(f"the gateway did not {what} within {_WAIT_LIMIT_S} s")
        time.sleep(0.02)

"""The engines and gateways that a replay plays through."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from bench.errors import BenchError
from bench.floor import Tokenize, engine_tokenizer
from bench.launcher import gateway_group, gateway_plan, has_replicas
from bench.measure.counters import Counters
from bench.measure.remote import base_url
from bench.replay.engine import BLOCK_TOKENS, MODEL, Encoder, StandIn
from bench.replay.prompts import rendered
from gateway.upstream.replicas.ranks import split_rank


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
    urls = [base_url(url) for url in urls]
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
def gateway_urls(
    engines: Engines, count: int = 1, database_url: str | None = None, **settings: Any
) -> Iterator[list[str]]:
    """Of new gateways in front of these engines."""
    with tempfile.TemporaryDirectory(prefix="warmline-bench-") as folder:
        plan = partial(gateway_plan, Path(folder), engines.urls, has_replicas(engines.replicas), **settings)
        with gateway_group(plan, count, database_url) as gateways:
            yield [each.url for each in gateways]

"""Play each call of a file through a gateway, one at a time, and judge the prompts that the engine got."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from bench.errors import BenchError
from bench.measure.target import http_client
from bench.overhead.servers import WARMLINE, Rig
from bench.records import CONVERSATIONS, Record, open_records
from bench.replay.engine import MODEL, Prefill, StandIn
from bench.replay.figures import Figures, Replay
from bench.replay.names import DEFINITIONS, names_lost, names_taken
from bench.replay.prompts import EndlessCache, remembering, rendered
from bench.workloads.recorded import conversations_in, distinct_calls
from gateway.prompt.policy import Policy, policy_fields
from gateway.upstream.tokenizer import load_tokenizer

_POLICY = "replayed"


def replay(
    file: Path,
    policies: Sequence[str],
    context_tokens: int,
    tokenizer: str,
    limit: int | None,
    say: Callable[[str], None],
) -> Replay:
    defined = {policy: _fields(policy) for policy in policies}
    kind, records = open_records(file)
    if kind != CONVERSATIONS:
        raise BenchError(f"{file} is a {kind}, which holds no text; give recorded conversations")
    if not (conversations := conversations_in(records)[:limit]):
        raise BenchError(f"{file} holds no call: a conversation needs a user's message")
    count, results = remembering(load_tokenizer(tokenizer).count), []
    for policy, fields in defined.items():
        say(f"Replaying {len(conversations):,} conversations under {policy}")
        engine, figures, floor = (
            StandIn(tokenizer, count, context_tokens),
            Figures(policy),
            EndlessCache(count),
        )
        with _gateway(engine, fields) as http:
            for branches in conversations:
                _play(branches, http, engine, figures, floor, count)
        results.append(figures)
    return Replay(file.name, len(conversations), context_tokens, tokenizer, results)


def _fields(policy: str) -> dict[str, Any]:
    """Of a built-in policy's name, or of a policy written in YAML."""
    try:
        given = YAML(typ="safe", pure=True).load(policy)
        # With no pause between calls, a warming call would race the next one.
        fields = (given if isinstance(given, dict) else {"base": policy}) | {"warm_cuts": False}
        checked = Policy.model_validate(policy_fields({_POLICY: fields})[_POLICY])
    except (YAMLError, ValueError) as error:
        raise BenchError(f"--policy {policy}: {error}") from None
    if checked.summary_model:
        raise BenchError(f"--policy {policy}: the stand-in engine has no model to write summaries")
    return fields


@contextmanager
def _gateway(engine: StandIn, policy: Mapping[str, Any]) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory(prefix="warmline-bench-") as folder, engine.serving() as url:
        config = Path(folder, "gateway.yaml")
        config.write_text(json.dumps({"policy": _POLICY, "policies": {_POLICY: policy}}))
        with (
            Rig(MODEL, Path(folder)).router(
                WARMLINE, sys.executable, url, ["--config", str(config)]
            ) as gateway,
            http_client() as http,
        ):
            http.base_url = httpx.URL(gateway.url)
            yield http


def _play(
    branches: Sequence[Record],
    http: httpx.Client,
    engine: StandIn,
    figures: Figures,
    floor: EndlessCache,
    count: Callable[[str], int],
) -> None:
    branch = None
    for recording, end in distinct_calls(branches):
        if recording is not branch:
            branch = recording
            taken = {name: names_taken(*recording, definition) for name, definition in DEFINITIONS.items()}
        messages, tools = recording.messages[:end], recording.tools
        failure, prefills = _call(http, engine, {"messages": messages} | ({"tools": tools} if tools else {}))
        figures.calls += 1
        for name, definition in DEFINITIONS.items():
            names = taken[name].get(end, set())
            figures.names[name] += len(names)
            # Or a policy could keep every name by refusing the calls that need one.
            lost = names if failure else names_lost(names, prefills[-1].messages, definition)
            figures.names_lost[name] += len(lost)
        if failure:
            figures.failures[failure] += 1
            continue
        pieces = rendered(messages, tools)
        request_tokens = sum(map(count, pieces))
        figures.request_tokens += request_tokens
        figures.floor_tokens += request_tokens - floor.prefill(pieces)
        figures.prefilled_tokens += sum(each.prompt_tokens - each.cached_tokens for each in prefills)
        figures.cached_tokens += prefills[-1].cached_tokens
        if (removed_tokens := request_tokens - prefills[-1].prompt_tokens) > 0:
            figures.shortened_calls += 1
            figures.removed_tokens += removed_tokens


def _call(http: httpx.Client, engine: StandIn, fields: dict[str, Any]) -> tuple[str | None, list[Prefill]]:
    """The error's code if the call failed, and the prompts that the engine took for it."""
    engine.prefills.clear()
    body = msgspec.json.encode({"model": MODEL, "max_tokens": 1} | fields)
    try:
        response = http.post(
            "/v1/chat/completions", content=body, headers={"content-type": "application/json"}
        )
    except httpx.TransportError as error:
        raise BenchError(f"the gateway stopped answering: {error!r}") from None
    failure = None if response.is_success else str(response.json()["error"]["code"] or response.status_code)
    return failure, list(engine.prefills)

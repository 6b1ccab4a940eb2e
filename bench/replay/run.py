"""A whole replay: a file's conversations with each fault, under each policy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

from bench.errors import BenchError
from bench.measure.remote import base_url
from bench.measure.target import http_client
from bench.policies import CHOSEN, policy_settings
from bench.records import CONVERSATIONS, open_records
from bench.replay.causes import check_causes
from bench.replay.engine import Encoder, StandIn
from bench.replay.figures import Replay
from bench.replay.fleet import Engines, gateway_urls, running_engines, serving
from bench.replay.options import Options
from bench.replay.trial import Trial
from bench.workloads.faults import chosen_faults, with_fault, with_opening
from bench.workloads.model import Call, Workload
from bench.workloads.recorded import conversations_in, recorded_calls
from bench.workloads.sizes import CPU_SIZES
from bench.workloads.source import Source
from bench.workloads.text import marker

_STAND_IN_CONTEXT_TOKENS = 131_072
# Tokens are counted and not timed, so one of output will do, and nobody pauses.
_SOURCE = Source(replace(CPU_SIZES, output_tokens=1, tool_time_s=0, think_time_s=0), 0, 1, 0)


def replay(
    file: Path, options: Options, say: Callable[[str], None], keep: Callable[[Replay], None] = lambda _: None
) -> Replay:
    """`keep` gets the report after each result, since a later one may never come."""
    workload = _read(file, options.conversations)
    count, warm_up = workload.size or 0, options.warm_up
    if count <= warm_up:
        raise BenchError(f"--warm-up {warm_up} leaves none of the {count:,} conversations to count")
    encoder = None if options.replica_urls else Encoder(options.tokenizer)
    report = Replay(workload.name, count - warm_up, warm_up=warm_up, concurrency=options.concurrency)
    report.context_tokens = options.context_tokens or _STAND_IN_CONTEXT_TOKENS
    report.tokenizer = encoder.tokenizer if encoder else None
    report.gateways = len(options.gateway_urls) or options.gateways or 1
    report.shares_store = None if options.gateway_urls else bool(options.database_url)
    if encoder and options.checks_causes:
        say(f"Replaying {count:,} conversations with misses of every cause")
        report.causes = check_causes(workload, count, encoder, report.context_tokens)
        return report
    policies: list[str | None] = [*options.policies] or [None if options.gateway_urls else "default"]
    for policy, fault in product(policies, chosen_faults(options.faults)):
        say(
            f"Replaying {count:,} conversations" + (f" under {policy}" if policy else "") + f", fault {fault}"
        )
        played = with_fault(_marked(workload) if options.gateway_urls else workload, fault)
        with _engines(options, encoder) as engines, _trial(options, engines, policy) as trial:
            if warm_up:
                trial.play(played, range(warm_up), options.concurrency)
            figures = trial.play(played, range(warm_up, count), options.concurrency)
        figures.policy, figures.fault = policy, fault
        report.results.append(figures)
        report.model, report.replicas = engines.model, engines.replicas
        report.context_tokens = min(filter(None, [options.context_tokens, engines.context_tokens]))
        keep(report)
    return report


def _read(file: Path, limit: int | None) -> Workload:
    kind, records = open_records(file)
    if kind != CONVERSATIONS:
        raise BenchError(f"{file} is a {kind}, which holds no text; give recorded conversations")
    if not (conversations := conversations_in(records)[:limit]):
        raise BenchError(f"{file} holds no call: a conversation needs a user's message")
    name, size = file.resolve().name, len(conversations)
    return Workload(name, "", lambda number: recorded_calls(conversations[number], _SOURCE), size)


def _marked(workload: Workload) -> Workload:
    """A running gateway remembers earlier runs, and must take these for the conversations of a new app."""
    mark = marker()

    def calls(number: int) -> Iterator[Call]:
        return (call._replace(messages=with_opening(call.messages, mark)) for call in workload.calls(number))

    return replace(workload, calls=calls)


@contextmanager
def _engines(options: Options, encoder: Encoder | None) -> Iterator[Engines]:
    if encoder:
        context_tokens = options.context_tokens or _STAND_IN_CONTEXT_TOKENS
        stand_ins = [StandIn(encoder, context_tokens) for _ in range(options.replicas or 1)]
        with serving(stand_ins, encoder, context_tokens) as engines:
            yield engines
    else:
        with http_client(options.api_key) as http:
            yield running_engines(http, options.replica_urls)


@contextmanager
def _trial(options: Options, engines: Engines, policy: str | None) -> Iterator[Trial]:
    if options.gateway_urls:
        yield Trial(engines, [*map(base_url, options.gateway_urls)], policy, options.api_key)
        return
    # With no pause between calls, a warming call would race the next one.
    chosen = policy_settings(policy or "default", options.own_policies) | {"warm_cuts": False}
    with gateway_urls(
        engines,
        options.gateways or 1,
        options.database_url,
        policy=CHOSEN,
        policies={**options.own_policies, CHOSEN: chosen},
        context_tokens=options.context_tokens,
        replica_api_key=options.api_key,
    ) as urls:
        yield Trial(engines, urls)

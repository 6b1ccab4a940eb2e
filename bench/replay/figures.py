"""What a replay found, as JSON and as text."""

from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec import Struct, field

from bench.layout import wrap
from bench.workloads.faults import NONE


class Figures(Struct):
    # None is a running gateway's own.
    policy: str | None = None
    fault: str = NONE
    calls: int = 0
    # By the error's code.
    failures: Counter[str] = field(default_factory=Counter)
    # The rest are of the answered calls: their requests as the client sent them, and their prompts.
    request_tokens: int = 0
    prompt_tokens: int = 0
    floor_tokens: int = 0
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    edited_calls: int = 0
    shortened_calls: int = 0
    removed_tokens: int = 0
    calls_by_replica: Counter[str] = field(default_factory=Counter)
    # Those that met several replicas, and those that the gateway took for several.
    moved_conversations: int = 0
    split_conversations: int = 0
    # The ledger's own figures, with the last two by cause. The first is None if it could not be read.
    ledger_prefilled_tokens: int | None = None
    misses: Counter[str] = field(default_factory=Counter)
    lost_tokens: Counter[str] = field(default_factory=Counter)
    # Only on stand-in engines: the calls that were changed or lost text without the gateway saying so.
    untold_calls: int = 0
    # By definition, and likewise.
    names: Counter[str] = field(default_factory=Counter)
    names_lost: Counter[str] = field(default_factory=Counter)

    @property
    def excess_prefill(self) -> float | None:
        return self.prefilled_tokens / self.floor_tokens if self.floor_tokens else None


class Causes(Struct):
    calls: int
    # By true cause: the tokens that were prefilled again, and those of them that the ledger gave that cause.
    lost_tokens: Counter[str] = field(default_factory=Counter)
    right_tokens: Counter[str] = field(default_factory=Counter)
    # What the ledger called lost beyond the truth.
    invented_tokens: int = 0


class Replay(Struct):
    workload: str
    # Those that count, which follow the warm-up.
    conversations: int
    warm_up: int = 0
    concurrency: int = 1
    context_tokens: int = 0
    # Of the stand-in engines. None means real ones.
    tokenizer: str | None = None
    model: str | None = None
    replicas: int = 1
    gateways: int = 1
    # None for gateways that were running already.
    shares_store: bool | None = None
    results: list[Figures] = field(default_factory=list)
    causes: Causes | None = None


def as_json(replay: Replay) -> str:
    fields = msgspec.to_builtins(replay)
    for shown, result in zip(fields["results"], replay.results, strict=True):
        shown["excess_prefill"] = result.excess_prefill
    return msgspec.json.format(msgspec.json.encode(fields)).decode()


def as_text(replay: Replay) -> str:
    sections = [_section(result, is_real=not replay.tokenizer) for result in replay.results]
    return "\n\n".join(
        [wrap(_method(replay)), *sections, *([_causes(replay.causes)] if replay.causes else [])]
    )


def _method(replay: Replay) -> str:
    warm_up = f" after {replay.warm_up:,} to warm up" if replay.warm_up else ""
    gateways = "a gateway" if replay.gateways == 1 else f"{replay.gateways} gateways in rotation"
    if replay.gateways > 1 and replay.shares_store is False:
        gateways += " that share no database"
    replicas = "replicas" if replay.causes else f"{replay.replicas} replica{'s' * (replay.replicas > 1)}"
    engines = (
        f"{replicas} of a stand-in engine, which has the tokenizer of {replay.tokenizer}, a cache that never "
        "evicts, and no model"
        if replay.tokenizer
        else f"{replicas} of {replay.model}, by the engines' own counters"
    )
    return (
        f"{replay.workload}: {replay.conversations:,} conversations{warm_up}, {replay.concurrency} at a "
        f"time, at a context of {replay.context_tokens:,} tokens. Measured through {gateways} on {engines}."
    )


def _section(result: Figures, is_real: bool) -> str:
    excess, replicas = result.excess_prefill, result.calls_by_replica
    prefill = f"{result.prefilled_tokens:,} tokens over a floor of {result.floor_tokens:,}"
    removed = _share(result.removed_tokens, result.request_tokens)
    failures = (f"{n:,} {code}" for code, n in result.failures.most_common())
    lines = {
        "Failed calls": ", ".join([f"{result.failures.total():,} of {result.calls:,}", *failures]),
        "Excess prefill": "-" if excess is None else f"{excess:.3f} ({prefill})",
        "Saved by the cache": f"{result.cached_tokens:,} tokens",
        "Edited calls": f"{result.edited_calls:,}",
        "Text removed": f"{removed} tokens, from {result.shortened_calls:,} calls",
    }
    if not is_real:
        lines["Changed without notice"] = f"{result.untold_calls:,} calls"
    for name, count in result.names.items():
        lines[f"Names lost: {name}"] = _share(result.names_lost[name], count)
    if len(replicas) > 1:
        lines["Busiest replica"] = f"{_share(max(replicas.values()), replicas.total())} calls"
        lines["Changed replica"] = f"{result.moved_conversations:,} conversations"
    if result.split_conversations:
        lines["Taken for several"] = f"{result.split_conversations:,} conversations"
    if result.ledger_prefilled_tokens is None:
        lines["Causes of misses"] = "unknown: the ledger could not be read with --api-key"
    for cause, tokens in result.lost_tokens.most_common():
        if tokens:
            lines[f"Lost: {cause}"] = f"{tokens:,} tokens, in {result.misses[cause]:,} calls"
    title = f"Policy {result.policy}" if result.policy else "The gateway's own policy"
    return _table(title + ("" if result.fault == NONE else f", fault {result.fault}"), lines)


def _causes(causes: Causes) -> str:
    total = causes.lost_tokens.total()
    lines = {cause: _share(causes.right_tokens[cause], n) for cause, n in causes.lost_tokens.most_common()}
    lines["All causes"] = _share(causes.right_tokens.total(), total)
    lines["Wrongly called lost"] = f"{causes.invented_tokens:,} tokens"
    return _table(f"Lost tokens that got the right cause, in {causes.calls:,} calls", lines)


def _table(title: str, lines: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {label:<25}{text}" for label, text in lines.items())])


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}, {part:,} of {whole:,}" if whole else "0 of 0"

"""What a replay found, as JSON and as text."""

from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec import Struct, field

from bench.layout import wrap
from bench.replay.names import DEFINITIONS


class Figures(Struct):
    policy: str
    calls: int = 0
    # By the error's code.
    failures: Counter[str] = field(default_factory=Counter)
    # These are of the answered calls. The first two are of their requests, as the client sent them.
    request_tokens: int = 0
    floor_tokens: int = 0
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    shortened_calls: int = 0
    removed_tokens: int = 0
    # By definition.
    names: Counter[str] = field(default_factory=Counter)
    names_lost: Counter[str] = field(default_factory=Counter)

    @property
    def excess_prefill(self) -> float | None:
        return self.prefilled_tokens / self.floor_tokens if self.floor_tokens else None


class Replay(Struct):
    workload: str
    conversations: int
    context_tokens: int
    tokenizer: str
    results: Sequence[Figures]


def as_json(replay: Replay) -> str:
    fields = msgspec.to_builtins(replay)
    for shown, result in zip(fields["results"], replay.results, strict=True):
        shown["excess_prefill"] = result.excess_prefill
    return msgspec.json.format(msgspec.json.encode(fields)).decode()


def as_text(replay: Replay) -> str:
    method = (
        f"{replay.workload}: {replay.conversations:,} conversations at a context of "
        f"{replay.context_tokens:,} tokens. Measured through the gateway on a stand-in engine, which has the "
        f"tokenizer of {replay.tokenizer}, a cache that never evicts, and no model."
    )
    return "\n\n".join([wrap(method), *map(_section, replay.results)])


def _section(result: Figures) -> str:
    failed = f"{result.failures.total():,} of {result.calls:,}"
    excess = result.excess_prefill
    prefill = f"{result.prefilled_tokens:,} tokens over a floor of {result.floor_tokens:,}"
    removed = _share(result.removed_tokens, result.request_tokens)
    lines = {
        "Failed calls": ", ".join([failed, *(f"{n:,} {code}" for code, n in result.failures.most_common())]),
        "Excess prefill": "-" if excess is None else f"{excess:.3f} ({prefill})",
        "Saved by the cache": f"{result.cached_tokens:,} tokens",
        "Text removed": f"{removed} tokens, from {result.shortened_calls:,} calls",
    }
    for name in DEFINITIONS:
        lines[f"Names lost: {name}"] = _share(result.names_lost[name], result.names[name])
    return "\n".join([f"Policy {result.policy}", *(f"  {label:<25}{text}" for label, text in lines.items())])


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}, {part:,} of {whole:,}" if whole else "0 of 0"

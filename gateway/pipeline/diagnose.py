"""Diagnose one attempt of a call by what is known of it, and of its replica, right now."""

from math import inf
from typing import NamedTuple

from msgspec import structs

from gateway.misses.comparison import Comparison, Miss, compare
from gateway.misses.counts import Counts, counts_of
from gateway.misses.first_calls import HeadDifference
from gateway.misses.trace import CacheId, Trace
from gateway.prompt.composer import Prompt
from gateway.upstream.attempt import Attempt
from gateway.upstream.model import ServedModel
from gateway.upstream.replicas.dates import Shape
from gateway.upstream.replicas.health import Replica

# For a server that does not say: the coarsest in common use, so that rounding is not taken for a miss.
_ASSUMED_BLOCK_TOKENS = 128


class Diagnosis(NamedTuple):
    counts: Counts
    # None for a conversation's first call.
    comparison: Comparison | None = None
    miss: Miss | None = None

    @property
    def blames_eviction(self) -> bool:
        """That is only what remains when nothing else is known, so the replica deserves a fresh look."""
        return self.miss is not None and self.miss.change.cause == "evicted"


def cache_id(replica: Replica, prompt: Prompt, sent_s: float = inf) -> CacheId:
    """With the date of `sent_s`, a monotonic time, since a long answer may end on the next day."""
    if not replica.dates.current:
        return CacheId(replica.url, replica.boot, replica.rendering)
    # Such a template's fixed prompt changes each day, whether or not this one does.
    shape = Shape(bool(prompt.fingerprint.systems), bool(prompt.fingerprint.tools))
    return CacheId(replica.url, replica.boot, date=replica.dates.at(sent_s).get(shape, 0))


def compared(
    before: Trace, prompt: Prompt, input_tokens: int, model: ServedModel, replica: Replica
) -> Comparison:
    block_tokens = replica.block_tokens or _ASSUMED_BLOCK_TOKENS
    cache, shows_reasoning = cache_id(replica, prompt), model.capabilities.reasons
    return compare(before, prompt, input_tokens, cache, block_tokens, model.template, shows_reasoning)


def diagnose_miss(
    attempt: Attempt, before: Trace | HeadDifference | None, model: ServedModel, replica: Replica
) -> Diagnosis:
    """`before` is the previous call, or for a first call how its head differs from a like one."""
    if not attempt.accepted:
        return Diagnosis(Counts())
    reply, counter = attempt.reply, model.counter
    input_tokens = attempt.prompt.tokens if reply.input_tokens is None else reply.input_tokens
    if before is None:
        return Diagnosis(counts_of(reply, input_tokens, 0, counter))
    if isinstance(before, HeadDifference):
        scale, block_tokens = input_tokens / max(1, attempt.prompt.tokens), replica.block_tokens or 1
        miss = before.miss(reply.cached_tokens or 0, scale, block_tokens)
        return Diagnosis(counts_of(reply, input_tokens, 0, counter), None, miss)
    comparison = compared(before, attempt.prompt, input_tokens, model, replica)
    expected_tokens = comparison.expected_cached_tokens
    if attempt.reach.disk_tokens > attempt.reach.ram_tokens and comparison.absence != "template_rewrote":
        # A disk tier outlasts a move and a restart.
        expected_tokens = structs.replace(comparison, absence=None).expected_cached_tokens
    # Without the engine's figure, only a miss that the gateway can foresee is named.
    miss = comparison.miss(expected_tokens if reply.cached_tokens is None else reply.cached_tokens)
    return Diagnosis(counts_of(reply, input_tokens, expected_tokens, counter), comparison, miss)

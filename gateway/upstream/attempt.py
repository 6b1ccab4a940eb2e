"""One try of a call."""

import asyncio
import time
from dataclasses import dataclass, field
from math import inf

from gateway.prompt.composer import Prompt
from gateway.protocol.reply import Reply
from gateway.schedule.request import GpuShare
from gateway.schedule.tiers import NO_REACH, Reach
from gateway.upstream.replicas.pace import TIMED_TOKENS

# An engine prefills at least this many tokens in the time that it takes to decode one.
_PREFILL_SPEEDUP = 50


@dataclass(slots=True)
class Attempt:
    """One request to an engine. Times are monotonic."""

    replica: str
    prompt: Prompt
    reply: Reply
    streamed: bool
    # The calls that the gateway already had running there.
    other_calls: int = 0
    started_s: float = field(default_factory=time.monotonic)
    output_s: float | None = None
    ended_s: float = 0.0
    # False once it is known that the engine did no work on it.
    accepted: bool = True
    # How much of the prompt a provider now holds in its cache, where that is known.
    held_tokens: int | None = None
    # Where a replica with KV tiers is thought to have the prompt.
    reach: Reach = NO_REACH
    # The most that the engine may generate without showing any: an answer that comes whole, or a tool call.
    hidden_tokens: float = inf
    # False where its count of tokens is not that of one sequence, from its start to its end.
    is_timed: bool = False
    # Once it has ended, unless it used no GPU. It gives None if the leader was lost.
    gpu_share: asyncio.Future[GpuShare | None] | None = None

    @property
    def prompt_counts(self) -> tuple[int, int] | None:
        """The tokens prefilled and the tokens cached, if the engine has told them."""
        tokens, cached_tokens = self.reply.input_tokens, self.reply.cached_tokens
        return None if tokens is None or cached_tokens is None else (tokens - cached_tokens, cached_tokens)

    @property
    def token_s(self) -> float | None:
        """The time that a token took to decode, if the ended attempt shows it."""
        reply, tokens = self.reply, self.reply.output_tokens or 0
        if tokens < TIMED_TOKENS or self.output_s is None or not self.is_timed:
            return None
        if not self.hidden_tokens:
            return (self.ended_s - self.output_s) / (tokens - 1)
        # Most tokens may have been written before any was shown, so the time counts from the start.
        new_tokens = self.prompt.tokens - (reply.cached_tokens or 0)
        took_s = (self.ended_s if self.streamed else self.output_s) - self.started_s
        return took_s / tokens if new_tokens <= _PREFILL_SPEEDUP * tokens else None

    def end(self, has_failed: bool) -> None:
        self.ended_s = time.monotonic()
        if has_failed:
            self.is_timed = False
            self.accepted = self.reply.has_output or self.reply.input_tokens is not None

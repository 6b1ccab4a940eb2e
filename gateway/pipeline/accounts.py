"""Account for a call: to the client at its first output, and to the ledger and the memory at its end."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gateway.conversation.outline import round_number
from gateway.ledger.entry import Entry
from gateway.misses.diagnostics import NOT_FOUND, UNAVAILABLE, miss_header, prompt_cache_diagnostics
from gateway.misses.observed import Observer
from gateway.misses.places import place_of
from gateway.misses.trace import Trace
from gateway.misses.turns import turn_number
from gateway.pipeline.call import Call
from gateway.pipeline.diagnose import Diagnosis, cache_id, compared, diagnose_miss
from gateway.pipeline.meter import Meter
from gateway.protocol.message import parse_message
from gateway.state.conversations import ConversationIndex
from gateway.tasks import TaskSet
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet

# How long an answer waits to learn whether its replica has restarted. The ledger waits longer.
_RECHECK_S = 0.05


class Accountant:
    def __init__(
        self,
        fleet: Fleet,
        conversations: ConversationIndex,
        meter: Meter,
        tasks: TaskSet,
        write: Callable[[Entry], None],
    ) -> None:
        self._fleet, self._conversations, self._meter, self._tasks, self._write = (
            fleet,
            conversations,
            meter,
            tasks,
            write,
        )
        self._observer = Observer()
        self._rechecks: dict[str, asyncio.Task[None]] = {}

    async def on_first_token(self, call: Call) -> None:
        """At the first output: set the header that explains a miss."""
        attempt, identity = call.attempts[-1], call.identity
        diagnosis = self._diagnose(call, attempt, identity.previous)
        pending = self._rechecks.get(attempt.replica)
        # In a run of evictions the replica is being looked at anyway, and no answer should wait.
        if diagnosis.blames_eviction and (pending is None or pending.done()):
            recheck = self._tasks.start(self._fleet.recheck(attempt.replica, attempt.started_s))
            self._rechecks[attempt.replica] = recheck
            await asyncio.wait([recheck], timeout=_RECHECK_S)
            diagnosis = self._diagnose(call, attempt, identity.previous)
        if miss := diagnosis.miss:
            place = place_of(miss.change, identity.previous_texts, call.builder.texts)
            is_counted = attempt.reply.cached_tokens is not None
            call.client.response_headers["x-warmline-miss"] = miss_header(miss, place, is_counted)
        # An answer that goes out whole is remembered at its end, which comes at once.
        if call.request.stream:
            self._remember(call, attempt, diagnosis.counts.input_tokens, set())
        self._conversations.keep_texts(
            call.builder.prefix_keys, identity.call_node, call.builder.texts, call.request.size_bytes
        )

    def close(self, call: Call) -> list[Entry]:
        """Write a row for each attempt, and give them. The call's own entry is the last."""
        call_node, entry = call.identity.call_node, call.entry
        # A call that failed has no reply for a later one to continue.
        call_node.open &= entry.outcome == "ok" or call.client.streaming
        _describe(entry, call)
        if not call.attempts:
            self._write(entry)
            return [entry]
        entries = [
            replace(entry, outcome="retried", elapsed_ms=_ms((a.ended_s or a.started_s) - a.started_s))
            for a in call.attempts[:-1]
        ]
        for attempt, row in zip(call.attempts, [*entries, entry], strict=True):
            diagnosis = self._diagnose(call, attempt, call.identity.previous)
            # A provider's time is not the operator's GPU time.
            if not call.model.is_hosted:
                self._meter.learn(attempt, diagnosis.counts)
            self._fill(row, call, attempt, diagnosis)
            if attempt.output_s is not None:
                replies = {parse_message(reply).digest() for reply in call.replies()}
                self._remember(call, attempt, diagnosis.counts.input_tokens, replies)
            if diagnosis.blames_eviction:
                self._tasks.start(self._write_after_recheck(row, call, attempt))
            else:
                self._write(row)
        return [*entries, entry]

    async def _write_after_recheck(self, entry: Entry, call: Call, attempt: Attempt) -> None:
        try:
            await self._fleet.recheck(attempt.replica, attempt.started_s)
            if miss := self._diagnose(call, attempt, call.identity.previous).miss:
                entry.cause = miss.change.cause
        finally:
            self._write(entry)

    def _diagnose(self, call: Call, attempt: Attempt, before: Trace | None) -> Diagnosis:
        return diagnose_miss(call, attempt, before, self._fleet.server(attempt.replica))

    def _fill(self, entry: Entry, call: Call, attempt: Attempt, diagnosis: Diagnosis) -> None:
        prompt, (counts, comparison, miss) = attempt.prompt, diagnosis
        entry.edits, entry.guard = str(prompt.edits), str(prompt.trip) if prompt.trip else None
        entry.capped_tokens = prompt.capped_tokens
        entry.cut_tokens = max(0, prompt.edits.tokens_removed - prompt.capped_tokens)
        if attempt.streamed and attempt.output_s is not None:
            entry.first_token_ms = _ms(attempt.output_s - call.started_s)
        if attempt.accepted:
            entry.head_tokens = min(prompt.head_tokens, counts.input_tokens)
        if attempt.accepted and entry is call.entry:
            entry.distinct_tokens = comparison.distinct_tokens if comparison else counts.input_tokens
            self._observe(entry, call, attempt, diagnosis)
        if miss:
            entry.cause, entry.lost_tokens = miss.change.cause, miss.lost_tokens
            entry.place, entry.character = place_of(
                miss.change, call.identity.previous_texts, call.builder.texts
            )
        elif attempt.accepted and comparison is None:
            entry.cause = "cold"
        self._meter.charge(entry, attempt, counts)

    def _observe(self, entry: Entry, call: Call, attempt: Attempt, diagnosis: Diagnosis) -> None:
        shadow, previous, comparison = call.builder.shadow, call.identity.previous, None
        if shadow is None:
            return
        tokens = _shadow_tokens(call, attempt, diagnosis.counts.input_tokens)
        if previous:
            replica = self._fleet.server(attempt.replica)
            comparison = compared(call, previous.as_shadow(), shadow, tokens, replica)
        entry.observed, entry.would_remove_tokens = str(shadow.edits), max(0, shadow.edits.tokens_removed)
        entry.would_save_tokens = self._observer.would_save_tokens(
            attempt.replica, diagnosis.counts, diagnosis.miss, shadow, tokens, comparison
        )

    def _remember(self, call: Call, attempt: Attempt, input_tokens: int, replies: set[bytes]) -> None:
        previous, shadow = call.identity.previous, call.builder.shadow
        call.trace = Trace(
            fingerprint=attempt.prompt.fingerprint,
            cache=cache_id(self._fleet.server(attempt.replica), attempt.prompt, attempt.started_s),
            input_tokens=input_tokens,
            held_tokens=attempt.held_tokens,
            turn=_turn(call),
            homes=(previous.homes if previous else {}) | {call.request.model: attempt.replica},
            ended_s=time.time(),
            called=attempt.reply.has_calls,
            shadow=shadow.fingerprint if shadow else None,
            shadow_tokens=_shadow_tokens(call, attempt, input_tokens),
        )
        response_id = call.client.response_id or attempt.reply.id
        self._conversations.keep(
            call.tenant, call.builder.prefix_keys, call.identity.call_node, call.trace, response_id, replies
        )

    async def diagnostics(self, call: Call, response_id: str) -> Mapping[str, Any]:
        before = await self._conversations.trace_of_response(call.builder.prefix_keys, response_id)
        if before is None:
            return NOT_FOUND
        # Of a guarded call's two answers, the first is the one that could miss.
        attempt = next(attempt for attempt in call.attempts if attempt.output_s is not None)
        miss = self._diagnose(call, attempt, before).miss
        if miss is None and attempt.reply.cached_tokens is None:
            return UNAVAILABLE
        return prompt_cache_diagnostics(miss, before.left_tokens)


def _turn(call: Call) -> int:
    return call.trace.turn if call.trace else turn_number(call.builder.prompt, call.identity.previous)


def _describe(entry: Entry, call: Call) -> None:
    prompt = call.builder.prompt
    entry.conversation, entry.name = call.identity.call_node.conversation, call.request.name
    entry.turn, entry.round = _turn(call), round_number(prompt.history)
    entry.sent_chars, entry.queue_ms = call.builder.sent_chars, _ms(call.waited_s)
    if prompt.fingerprint.systems or prompt.fingerprint.tools:
        entry.head = call.builder.prefix_keys.family[:8].hex()


def _shadow_tokens(call: Call, attempt: Attempt, input_tokens: int) -> int:
    """The shadow's size in the engine's tokens."""
    shadow = call.builder.shadow
    return shadow.tokens * input_tokens // max(1, attempt.prompt.tokens) if shadow else 0


def _ms(seconds: float) -> int:
    return round(seconds * 1000)

"""Account for a call: to the client at its first output, and to the ledger and the memory at its end."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gateway.conversation.message import parse_message
from gateway.conversation.outline import round_number
from gateway.ledger.entry import Entry
from gateway.misses.diagnostics import NOT_FOUND, UNAVAILABLE, miss_header, prompt_cache_diagnostics
from gateway.misses.observed import Observer
from gateway.misses.places import place_of
from gateway.misses.trace import Trace
from gateway.misses.turns import turn_number
from gateway.pipeline.call import Call
from gateway.pipeline.diagnose import Verdict, compared, judge, seat_of
from gateway.pipeline.meter import Meter
from gateway.protocol.removal import Removed
from gateway.state.conversations import Memory
from gateway.tasks import Chores
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet

# How long an answer waits to learn whether its replica has restarted. The ledger waits longer.
_RECHECK_S = 0.05


class Accountant:
    def __init__(
        self, fleet: Fleet, memory: Memory, meter: Meter, chores: Chores, write: Callable[[Entry], None]
    ) -> None:
        self._fleet, self._memory, self._meter, self._chores, self._write = (
            fleet,
            memory,
            meter,
            chores,
            write,
        )
        self._observer = Observer()
        self._rechecks: dict[str, asyncio.Task[None]] = {}

    async def announce(self, call: Call) -> None:
        """At the first output: set the header that explains a miss."""
        attempt, identity = call.attempts[-1], call.identity
        verdict = self._judge(call, attempt, identity.previous)
        pending = self._rechecks.get(attempt.replica)
        # In a run of evictions the replica is being looked at anyway, and no answer should wait.
        if verdict.blames_eviction and (pending is None or pending.done()):
            recheck = self._chores.start(self._fleet.recheck(attempt.replica, attempt.started_s))
            self._rechecks[attempt.replica] = recheck
            await asyncio.wait([recheck], timeout=_RECHECK_S)
            verdict = self._judge(call, attempt, identity.previous)
        if miss := verdict.miss:
            place = place_of(miss.change, identity.previous_texts, call.draft.texts)
            is_counted = attempt.reply.cached_tokens is not None
            call.client.response_headers["x-warmline-miss"] = miss_header(miss, place, is_counted)
        # An answer that goes out whole is remembered at its end, which comes at once.
        if call.request.stream:
            self._remember(call, attempt, verdict.counts.input_tokens, set())
        self._memory.keep_texts(call.draft.trail, identity.visit, call.draft.texts, call.request.size_bytes)

    async def closing_fields(self, call: Call) -> Mapping[str, Any]:
        """What to add to the response's end, by when every engine has given its usage."""
        fields = removal_fields(call)
        if call.request.comparison_id:
            fields["prompt_cache_diagnostics"] = await self._diagnostics(call, call.request.comparison_id)
        return fields

    def close(self, call: Call) -> list[Entry]:
        """Write a row for each attempt, and give them. The call's own entry is the last."""
        visit, entry = call.identity.visit, call.entry
        # A call that failed has no reply for a later one to continue.
        visit.open &= entry.outcome == "ok" or call.client.streaming
        _describe(entry, call)
        if not call.attempts:
            self._write(entry)
            return [entry]
        entries = [
            replace(entry, outcome="retried", elapsed_ms=_ms((a.ended_s or a.started_s) - a.started_s))
            for a in call.attempts[:-1]
        ]
        for attempt, row in zip(call.attempts, [*entries, entry], strict=True):
            verdict = self._judge(call, attempt, call.identity.previous)
            # A provider's time is not the operator's GPU time.
            if not call.model.is_hosted:
                self._meter.learn(attempt, verdict.counts)
            self._fill(row, call, attempt, verdict)
            if attempt.output_s is not None:
                replies = {parse_message(reply).digest() for reply in call.replies()}
                self._remember(call, attempt, verdict.counts.input_tokens, replies)
            if verdict.blames_eviction:
                self._chores.start(self._write_after_recheck(row, call, attempt))
            else:
                self._write(row)
        return [*entries, entry]

    async def _write_after_recheck(self, entry: Entry, call: Call, attempt: Attempt) -> None:
        try:
            await self._fleet.recheck(attempt.replica, attempt.started_s)
            if miss := self._judge(call, attempt, call.identity.previous).miss:
                entry.cause = miss.change.cause
        finally:
            self._write(entry)

    def _judge(self, call: Call, attempt: Attempt, before: Trace | None) -> Verdict:
        return judge(call, attempt, before, self._fleet.server(attempt.replica))

    def _fill(self, entry: Entry, call: Call, attempt: Attempt, verdict: Verdict) -> None:
        prompt, (counts, comparison, miss) = attempt.prompt, verdict
        entry.edits, entry.guard = str(prompt.edits), str(prompt.trip) if prompt.trip else None
        entry.capped_tokens = prompt.capped_tokens
        entry.cut_tokens = max(0, prompt.edits.tokens_removed - prompt.capped_tokens)
        if attempt.streamed and attempt.output_s is not None:
            entry.first_token_ms = _ms(attempt.output_s - call.started_s)
        if attempt.accepted:
            entry.head_tokens = min(prompt.head_tokens, counts.input_tokens)
        if attempt.accepted and entry is call.entry:
            entry.distinct_tokens = comparison.distinct_tokens if comparison else counts.input_tokens
            self._observe(entry, call, attempt, verdict)
        if miss:
            entry.cause, entry.lost_tokens = miss.change.cause, miss.lost_tokens
            entry.place, entry.character = place_of(
                miss.change, call.identity.previous_texts, call.draft.texts
            )
        elif attempt.accepted and comparison is None:
            entry.cause = "cold"
        self._meter.charge(entry, attempt, counts)

    def _observe(self, entry: Entry, call: Call, attempt: Attempt, verdict: Verdict) -> None:
        shadow, previous, comparison = call.draft.shadow, call.identity.previous, None
        if shadow is None:
            return
        tokens = _shadow_tokens(call, attempt, verdict.counts.input_tokens)
        if previous:
            replica = self._fleet.server(attempt.replica)
            comparison = compared(call, previous.as_shadow(), shadow, tokens, replica)
        entry.observed, entry.would_remove_tokens = str(shadow.edits), max(0, shadow.edits.tokens_removed)
        entry.would_save_tokens = self._observer.would_save_tokens(
            attempt.replica, verdict.counts, verdict.miss, shadow, tokens, comparison
        )

    def _remember(self, call: Call, attempt: Attempt, input_tokens: int, replies: set[bytes]) -> None:
        previous, shadow = call.identity.previous, call.draft.shadow
        call.trace = Trace(
            sketch=attempt.prompt.sketch,
            seat=seat_of(self._fleet.server(attempt.replica), attempt.prompt, attempt.started_s),
            input_tokens=input_tokens,
            held_tokens=attempt.held_tokens,
            turn=_turn(call),
            homes=(previous.homes if previous else {}) | {call.request.model: attempt.replica},
            ended_s=time.time(),
            called=attempt.reply.has_calls,
            shadow=shadow.sketch if shadow else None,
            shadow_tokens=_shadow_tokens(call, attempt, input_tokens),
        )
        response_id = call.client.response_id or attempt.reply.id
        self._memory.keep(
            call.tenant, call.draft.trail, call.identity.visit, call.trace, response_id, replies
        )

    async def _diagnostics(self, call: Call, response_id: str) -> Mapping[str, Any]:
        before = await self._memory.trace_of_response(call.draft.trail, response_id)
        if before is None:
            return NOT_FOUND
        # Of a guarded call's two answers, the first is the one that could miss.
        attempt = next(attempt for attempt in call.attempts if attempt.output_s is not None)
        miss = self._judge(call, attempt, before).miss
        if miss is None and attempt.reply.cached_tokens is None:
            return UNAVAILABLE
        return prompt_cache_diagnostics(miss, before.left_tokens)


def removal_fields(call: Call) -> dict[str, Any]:
    """What tells the client that its prompt lost text, if it did."""
    prompt = call.attempts[-1].prompt
    if not prompt.edits.removes:
        return {}
    edits, passed = prompt.edits, prompt.history[: prompt.window.start]
    return Removed(
        tokens=edits.tokens_removed,
        capped_results=edits.capped,
        cleared_results=edits.cleared,
        dropped_messages=edits.dropped,
        dropped_results=sum([message.role == "tool" for message in passed]),
        shortened_messages=edits.shortened,
    ).as_fields()


def _turn(call: Call) -> int:
    return call.trace.turn if call.trace else turn_number(call.draft.prompt, call.identity.previous)


def _describe(entry: Entry, call: Call) -> None:
    prompt = call.draft.prompt
    entry.conversation, entry.name = call.identity.visit.conversation, call.request.name
    entry.turn, entry.round = _turn(call), round_number(prompt.history)
    entry.sent_chars, entry.queue_ms = call.draft.sent_chars, _ms(call.waited_s)
    if prompt.sketch.systems or prompt.sketch.tools:
        entry.head = call.draft.trail.family[:8].hex()


def _shadow_tokens(call: Call, attempt: Attempt, input_tokens: int) -> int:
    """The shadow's size in the engine's tokens."""
    shadow = call.draft.shadow
    return shadow.tokens * input_tokens // max(1, attempt.prompt.tokens) if shadow else 0


def _ms(seconds: float) -> int:
    return round(seconds * 1000)

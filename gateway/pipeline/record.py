"""The last stage: explain a miss, write a row for each attempt, and keep what the next call needs."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from gateway.conversation.outline import round_number
from gateway.ledger.write.ledger import Ledger
from gateway.misses.diagnostics import NOT_FOUND, UNAVAILABLE, miss_header, prompt_cache_diagnostics
from gateway.misses.trace import Trace
from gateway.misses.turns import turn_number
from gateway.pipeline.background.summaries import SummaryWriter
from gateway.pipeline.background.warming import Answered, Warmer
from gateway.pipeline.call import Call
from gateway.pipeline.diagnose import Diagnosis, cache_id, diagnose_miss
from gateway.pipeline.locate import Locator
from gateway.pipeline.meter import Meter
from gateway.pipeline.observe import Observers, shadow_tokens
from gateway.pipeline.shape import ChatPromptBuilder, PromptBuilder
from gateway.pipeline.translate.translator import Translator
from gateway.prompt.fingerprint import MARK_BYTES
from gateway.protocol.message import parse_message
from gateway.state.conversations import ConversationIndex, Identity
from gateway.store.entry import Entry
from gateway.tasks import TaskSet
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet

log = logging.getLogger(__name__)

# How long an answer waits to learn whether its replica has restarted. The ledger waits longer.
_RECHECK_S = 0.05


@dataclass(frozen=True, slots=True)
class Recorder:
    fleet: Fleet
    conversations: ConversationIndex
    meter: Meter
    tasks: TaskSet
    summaries: SummaryWriter
    warmer: Warmer
    # None unless the operator has turned transcripts on.
    transcriber: Ledger | None
    observers: Observers = field(default_factory=Observers)
    # By replica, the latest look at it that an answer asked for.
    rechecks: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    def record(self, entry: Entry, record: "CallRecord | None", has_streamed: bool) -> list[Entry]:
        """Gives the rows to charge, and never raises. `record` is None for a call never identified."""
        rows = None
        try:
            if record:
                rows = record.close(has_streamed)
                record.follow_up()
        except Exception:
            log.exception("a call was not wholly recorded")
        if not rows:
            self.meter.write(entry)
        return rows or [entry]


@dataclass(slots=True)
class CallRecord:
    """The relay tells it what happens to one call."""

    _recorder: Recorder
    _entry: Entry
    _call: Call
    _identity: Identity
    _builder: PromptBuilder
    _translator: Translator | None
    _attempts: list[Attempt] = field(default_factory=list)
    _replies: Sequence[bytes] = ()
    # Of the attempt that gave the first output, if that was the whole answer.
    _diagnosed: tuple[Attempt, Diagnosis] | None = None
    # What the call leaves for the next one.
    _trace: Trace | None = None
    _locator: Locator = field(init=False)

    def __post_init__(self) -> None:
        self._locator = Locator(self._builder, self._identity.previous_texts, self._translator)

    def on_attempt(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)

    def on_waited(self, waited_s: float) -> None:
        self._entry.queue_ms = _ms(waited_s)

    def on_answer(self, replies: Sequence[bytes]) -> None:
        """The client is told these, and not the engine's own reply."""
        self._replies = replies

    async def on_first_token(self, attempt: Attempt) -> dict[str, str]:
        """Gives the headers that explain a miss."""
        recorder, identity, builder = self._recorder, self._identity, self._builder
        diagnosis = self._diagnose(attempt)
        pending = recorder.rechecks.get(attempt.replica)
        # In a run of evictions the replica is being looked at anyway, and no answer should wait.
        if diagnosis.blames_eviction and (pending is None or pending.done()):
            recheck = recorder.tasks.start(recorder.fleet.recheck(attempt.replica, attempt.started_s))
            recorder.rechecks[attempt.replica] = recheck
            await asyncio.wait([recheck], timeout=_RECHECK_S)
            diagnosis = self._diagnose(attempt)
        if not attempt.streamed and attempt.reply.finish_reason:
            self._diagnosed = attempt, diagnosis
        # An answer that goes out whole is remembered at its end, which comes at once.
        if self._call.request.stream:
            self._remember(attempt, diagnosis.counts.input_tokens, ())
        size_bytes = self._call.request.size_bytes
        recorder.conversations.keep_texts(builder.prefix_keys, identity.call_node, builder.texts, size_bytes)
        headers = {}
        if miss := diagnosis.miss:
            is_counted = attempt.reply.cached_tokens is not None
            headers["x-warmline-miss"] = miss_header(miss, self._locator.place(miss.change), is_counted)
        if place := self._locator.orphaned_result(diagnosis.comparison):
            self._entry.orphaned_result = headers["x-warmline-orphaned-result"] = place
        return headers

    async def diagnostics(self) -> Mapping[str, Any] | None:
        """For a client that asked for them, once every engine has given its usage."""
        if not (response_id := self._call.request.comparison_id):
            return None
        before = await self._recorder.conversations.trace_of_response(self._builder.prefix_keys, response_id)
        if before is None:
            return NOT_FOUND
        # Of a guarded call's two answers, the first is the one that could miss.
        attempt = next(attempt for attempt in self._attempts if attempt.output_s is not None)
        miss = self._diagnose(attempt, before).miss
        if miss is None and attempt.reply.cached_tokens is None:
            return UNAVAILABLE
        return prompt_cache_diagnostics(miss, before.left_tokens)

    def close(self, has_streamed: bool) -> list[Entry]:
        """Write a row for each attempt, the call's own entry last. Gives those that the tenant pays for."""
        recorder, entry, attempts = self._recorder, self._entry, self._attempts
        # A call that failed has no reply for a later one to continue.
        self._identity.call_node.open &= entry.outcome == "ok" or has_streamed
        self._describe()
        if not attempts:
            return []
        if not self._replies and attempts[-1].reply.has_output:
            self._replies = attempts[-1].reply.messages()
        rows = [
            replace(entry, outcome="retried", elapsed_ms=_ms(a.ended_s - a.started_s)) for a in attempts[:-1]
        ]
        rows.append(entry)
        diagnosed, known = self._diagnosed or (None, None)
        for attempt, row in zip(attempts, rows, strict=True):
            diagnosis = (attempt is diagnosed and known) or self._diagnose(attempt)
            # A provider's time is not the operator's GPU time.
            if not self._call.model.is_hosted:
                recorder.meter.learn(attempt, diagnosis.counts)
            if attempt.reply.has_bad_usage:
                log.warning("%s sent usage that cannot be true; the call is estimated", attempt.replica)
            self._fill(row, attempt, diagnosis)
            if attempt.output_s is not None:
                self._remember(attempt, diagnosis.counts.input_tokens, self._replies)
            if diagnosis.blames_eviction:
                recorder.tasks.start(self._write_after_recheck(row, attempt))
            else:
                recorder.meter.write(row, attempt)
        # A broken attempt's work was done again by the next, whose prompt holds what the client had of it.
        last = max((n for n, attempt in enumerate(attempts) if attempt.accepted), default=0)
        return [row for n, row in enumerate(rows) if n >= last or not attempts[n].reply.has_broken]

    def follow_up(self) -> None:
        recorder, call, entry, builder = self._recorder, self._call, self._entry, self._builder
        if not isinstance(builder, ChatPromptBuilder):
            return
        if recorder.transcriber:
            messages, head = call.as_sent.messages, len(builder.texts.written_head)
            fields = {name: raw for name, raw in call.as_sent.fields.items() if name != "messages"}
            recorder.transcriber.transcribe(entry, messages[:head], fields, messages[head:], self._replies)
        if entry.outcome == "ok" and self._trace:
            summary = recorder.summaries.after(entry, builder)
            if not call.model.is_hosted and len(self._replies) == 1:
                answered = Answered(entry, self._identity.call_node, self._trace, self._replies[0])
                recorder.warmer.after(answered, builder, summary)

    async def _write_after_recheck(self, entry: Entry, attempt: Attempt) -> None:
        try:
            await self._recorder.fleet.recheck(attempt.replica, attempt.started_s)
            if miss := self._diagnose(attempt).miss:
                entry.cause = miss.change.cause
        finally:
            self._recorder.meter.write(entry, attempt)

    def _diagnose(self, attempt: Attempt, other: Trace | None = None) -> Diagnosis:
        before = other or self._identity.previous or self._builder.difference
        return diagnose_miss(attempt, before, self._call.model, self._recorder.fleet.server(attempt.replica))

    def _describe(self) -> None:
        entry, builder, prompt = self._entry, self._builder, self._builder.prompt
        entry.conversation, entry.name = self._identity.call_node.conversation, self._call.request.name
        entry.turn, entry.round, entry.sent_chars = (
            self._turn(),
            round_number(prompt.history),
            builder.sent_chars,
        )
        if prompt.fingerprint.systems or prompt.fingerprint.tools:
            entry.head = builder.prefix_keys.family[:8].hex()

    def _turn(self) -> int:
        self._entry.turn = self._entry.turn or turn_number(self._builder.prompt, self._identity.previous)
        return self._entry.turn

    def _fill(self, entry: Entry, attempt: Attempt, diagnosis: Diagnosis) -> None:
        prompt, (counts, comparison, miss) = attempt.prompt, diagnosis
        begun_tokens = attempt.reply.begun_tokens
        entry.edits = str(self._call.with_left_out(prompt.edits))
        entry.guard = str(prompt.trip) if prompt.trip else None
        entry.capped_tokens = prompt.capped_tokens
        entry.cut_tokens = max(0, prompt.edits.tokens_removed - prompt.capped_tokens)
        if attempt.streamed and attempt.output_s is not None and not begun_tokens:
            entry.first_token_ms = _ms(attempt.output_s - self._call.started_s)
        if attempt.accepted:
            entry.head_tokens = min(prompt.head_tokens, counts.input_tokens)
        if attempt.accepted and entry is self._entry:
            distinct_tokens = comparison.distinct_tokens if comparison else counts.input_tokens
            entry.distinct_tokens = max(0, distinct_tokens - begun_tokens)
            replica, previous = self._recorder.fleet.server(attempt.replica), self._identity.previous
            self._recorder.observers.fill(entry, self._builder, attempt, replica, diagnosis, previous)
        if miss:
            entry.cause, entry.lost_tokens = miss.change.cause, miss.lost_tokens
            entry.place, entry.character = self._locator.place(miss.change)
        elif attempt.accepted and comparison is None:
            entry.cause = "cold"
        self._recorder.meter.charge(entry, attempt, counts)
        if not (attempt.streamed or attempt.reply.has_output or attempt.reply.has_broken):
            entry.output_tokens = self._abandoned_tokens(attempt, entry.prefill_s)

    def _abandoned_tokens(self, attempt: Attempt, prefill_s: float) -> int:
        """An estimate, since an engine tells nothing of a whole answer that is stopped."""
        request, rate = self._call.request, self._recorder.fleet.server(attempt.replica).decode_rate
        tokens = round(rate.tokens_per_s * (attempt.ended_s - attempt.started_s - prefill_s))
        room_tokens = self._call.model.offered_tokens - attempt.prompt.tokens // request.prompts
        return max(0, min(tokens, room_tokens, request.max_output_tokens or tokens)) * request.sequences

    def _remember(self, attempt: Attempt, input_tokens: int, said: Sequence[bytes]) -> None:
        call, identity, builder = self._call, self._identity, self._builder
        replies = {wire.digest(): bool(wire.thought) for wire in map(parse_message, said)}
        self._trace = trace = Trace(
            fingerprint=attempt.prompt.fingerprint,
            cache=cache_id(self._recorder.fleet.server(attempt.replica), attempt.prompt, attempt.started_s),
            input_tokens=max(0, input_tokens - attempt.reply.begun_tokens),
            held_tokens=attempt.held_tokens,
            turn=self._turn(),
            homes={
                **(identity.previous.homes if identity.previous else {}),
                call.request.model: attempt.replica,
            },
            ended_s=time.time(),
            called=attempt.reply.has_calls,
            shadow=builder.shadow.fingerprint if builder.shadow else None,
            shadow_tokens=shadow_tokens(builder.shadow, attempt, input_tokens),
            eager_shadow=builder.eager_shadow.fingerprint if builder.eager_shadow else None,
            eager_shadow_tokens=shadow_tokens(builder.eager_shadow, attempt, input_tokens),
            reasoned=next(
                (digest[:MARK_BYTES] for digest, has_thought in replies.items() if has_thought), b""
            ),
        )
        response_id = self._translator.response_id if self._translator else attempt.reply.id
        self._recorder.conversations.keep(
            call.tenant, builder.prefix_keys, identity.call_node, trace, response_id, set(replies)
        )


def _ms(seconds: float) -> int:
    return round(seconds * 1000)

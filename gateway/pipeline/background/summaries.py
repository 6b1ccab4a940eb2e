"""Have a model write the summary for a conversation's next cut, ahead of it and outside any request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
from cachetools import TTLCache

from gateway.cluster.admission import Admission
from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import MaySummarise, Permission
from gateway.cluster.server import SUMMARY_RETRY_S
from gateway.pipeline.background.own_calls import OwnCalls, own_entry
from gateway.pipeline.shape import ChatPromptBuilder
from gateway.prompt.composer import Prompt
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.fitting import fitted_history
from gateway.prompt.window.summary import FRAME_TOKENS
from gateway.prompt.window.summary_request import MAX_SUMMARY_TOKENS, summary_messages, usable_summary
from gateway.protocol.errors import ApiError, unavailable
from gateway.protocol.message import parse_message
from gateway.protocol.reply import Reply
from gateway.schedule.request import SchedulingRequest
from gateway.state.learned_repairs import LearnedRepairs, summary_key
from gateway.store.entry import Entry
from gateway.tasks import TaskSet
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet

log = logging.getLogger(__name__)

# Past this many at once, a cut makes do with the extractive summary.
_MAX_WRITING = 16
_TIMEOUT_S = 120.0


@dataclass(frozen=True, slots=True)
class SummaryWriter:
    _fleet: Fleet
    _admission: Admission
    _cluster: ClusterClient
    _repairs: LearnedRepairs
    _own: OwnCalls
    _tasks: TaskSet
    # Of a tenant: whether it may store no more text.
    _is_full: Callable[[str], Awaitable[bool]]
    _writing: dict[bytes, asyncio.Task[None]] = field(default_factory=dict)
    _tried: TTLCache[bytes | str, bool] = field(default_factory=lambda: TTLCache(10_000, SUMMARY_RETRY_S))

    def after(self, entry: Entry, builder: ChatPromptBuilder) -> asyncio.Task[None] | None:
        """The work on the next cut's summary, if there is any."""
        writer, covered = builder.policy.summary_model, max(builder.prompt.fingerprint.drafts, default=0)
        if not writer or covered <= builder.prompt.window.start or covered in builder.written.texts:
            return None
        key = summary_key(builder.stable.transcript, builder.policy, covered)
        if key not in self._writing and key not in self._tried and len(self._writing) < _MAX_WRITING:
            self._tried[key] = True
            self._writing[key] = task = self._tasks.start(self._write(entry, builder, writer, key))
            task.add_done_callback(lambda _: self._writing.pop(key))
        return self._writing.get(key)

    def _replicas(self, writer: str, salted: bool) -> list[str]:
        if replicas := self._fleet.replicas_for(writer, salted):
            return replicas
        raise unavailable(f"No replica of `{writer}` is up.")

    async def _write(self, of: Entry, builder: ChatPromptBuilder, writer: str, key: bytes) -> None:
        call, writer = builder.call, self._fleet.settings.unaliased(writer)
        model, salted = self._fleet.models.get(writer), call.request.salted
        if model is None or not self._fleet.replicas_for(writer, salted):
            if writer not in self._tried:
                log.warning("summaries stay extractive: no replica serves the summary_model %s", writer)
                self._tried[writer] = True
            return
        # Another gateway may be writing it.
        if not (await self._cluster.ask(MaySummarise(key), Permission)).is_given:
            return
        if await self._is_full(call.tenant):
            log.warning("a summary stays extractive: there is no room for the text of %s", call.tenant)
            return
        fingerprint, count = builder.prompt.fingerprint, model.counter.text
        room_tokens = call.model.shaper.limits(builder.stable.transcript, builder.policy).summary_tokens
        max_tokens = min(MAX_SUMMARY_TOKENS, room_tokens - FRAME_TOKENS)
        base = max(
            (covered for covered in builder.written.texts if covered < fingerprint.drafts[-1]), default=0
        )
        source, earlier = (
            builder.stable.transcript.raw_history[base : fingerprint.drafts[-1]],
            builder.written.texts.get(base),
        )
        messages = await asyncio.to_thread(
            summary_messages, earlier, source, max_tokens, model.counter.context_tokens, count
        )
        fitted = fitted_history(messages, model.capabilities.refused)[0]
        body = {"model": writer, "messages": fitted, "max_tokens": max_tokens, "temperature": 0}
        prompt = Prompt(await asyncio.to_thread(count, messages[-1]["content"]), PromptFingerprint(writer))

        scheduling = SchedulingRequest("", prompt.tokens, tenant=call.tenant, batch=True)
        try:
            lease = await self._admission.enter(scheduling, partial(self._replicas, writer, salted))
        except ApiError:
            return
        if self._fleet.replicas[lease.replica].is_vllm:
            # Thinking would use up the tokens. The salt keeps the conversation's text in its tenant's cache.
            body |= model.capabilities.thinking_fields(False)
            if salt := call.request.parameters.get("cache_salt"):
                body["cache_salt"] = salt
        attempt = Attempt(lease.replica, prompt, Reply("messages"), False, lease.other_calls)
        entry, is_whole = own_entry("summary", writer, of), False
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                is_whole = await self._own.send(
                    entry, lease, attempt, msgspec.json.encode(body), model.counter
                )
        if is_whole:
            answer, was_cut_off = (
                parse_message(attempt.reply.messages()[0]).text,
                attempt.reply.finish_reason == "length",
            )
            if text := usable_summary(answer, was_cut_off, max_tokens, call.model.counter.text):
                await self._repairs.keep_summary(call.tenant, key, text, call.at_s)

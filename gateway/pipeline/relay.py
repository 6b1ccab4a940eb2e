"""The fifth stage: get a call's answer and carry it to the client."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import TypeVar

import msgspec
from msgspec import structs

from gateway.cluster.guarded_placer import QUARANTINED
from gateway.misses.counts import max_count, usage_of
from gateway.pipeline.backends.backend import Backend, Wanted
from gateway.pipeline.call import Call
from gateway.pipeline.client import Client
from gateway.pipeline.record import CallRecord
from gateway.pipeline.resume import plan_rests
from gateway.pipeline.retries import with_retries
from gateway.pipeline.shape import PromptBuilder
from gateway.prompt.composer import Prompt
from gateway.protocol.chunk import BAD_USAGE, Parsed, parse_chunk
from gateway.protocol.encoder import ChatEncoder, Encoder
from gateway.protocol.errors import ApiError, ContextOverflow, ReplicaFailed, ReplicaStopped
from gateway.protocol.jsontext import decode_fields
from gateway.protocol.removal import LeftOut, Removed, overflow_advice
from gateway.protocol.reply import Reply
from gateway.protocol.splice import Diverged, Rest, Splice, not_resumed
from gateway.protocol.sse import DONE
from gateway.protocol.text_only import TextAnswer
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Response, read_whole
from gateway.upstream.fleet import Fleet

T = TypeVar("T")


class Relay:
    """For one call."""

    # The latest attempt that gave output, and the chunk that it did so with.
    _heard: tuple[Attempt, bytes]

    def __init__(
        self,
        call: Call,
        builder: PromptBuilder,
        backend: Backend,
        client: Client,
        record: CallRecord,
        fleet: Fleet,
    ) -> None:
        self._call, self._fleet = call, fleet
        self._request, self._model, self._builder = call.request, call.model, builder
        self._backend, self._client, self._record = backend, client, record
        self._encoder: Encoder = client.translator or ChatEncoder(call.request)
        self._fits_output = self._is_accepted = False
        # Once a stream has broken off.
        self._splice: Splice | None = None

    async def deliver(self) -> None:
        trip = self._builder.prompt.trip
        if self._request.stream:
            self._client.keep_alive(self._may_open)
        try:
            reply = await (self._deliver_text() if trip and trip.enforced else self._deliver_answer())
        except ContextOverflow as overflow:
            if self._request.dialect != "chat":
                raise
            raise await self._explained(overflow) from None
        finally:
            self._record.on_waited(self._backend.waited_s)
        await self._builder.served(reply.input_tokens or 0)

    def _with_retries(
        self, wanted: Wanted, take: Callable[[Attempt, Response], Awaitable[T]], rest: Rest | None = None
    ) -> Awaitable[T]:
        """Raises `ReplicaFailed` if a replica breaks off a stream that the client has seen."""
        begin, send = partial(self._begin, wanted, rest), partial(self._send, take, rest)
        return with_retries(begin, send, self._backend.end, partial(self._recovers, rest))

    async def _send(
        self, take: Callable[[Attempt, Response], Awaitable[T]], rest: Rest | None, attempt: Attempt
    ) -> T:
        self._record.on_attempt(attempt)
        posting = self._backend.post(attempt, rest.changes if rest else {})
        self._describe(attempt)
        async with posting as response:
            self._is_accepted = response.status == 200
            return await take(attempt, response)

    async def _recovers(self, rest: Rest | None, failure: ApiError | ReplicaFailed, has_output: bool) -> bool:
        is_seen = self._client.streaming and has_output
        if isinstance(failure, ContextOverflow):
            # One call's limit for a long answer must not cut the history of every later call.
            is_chat = self._request.dialect == "chat"
            self._fits_output = failure.counts_output and is_chat and not self._fits_output
            return not is_seen and (self._fits_output or (not rest and await self._builder.cut_deeper()))
        has_broken_off = is_seen and isinstance(failure, ReplicaFailed)
        if has_broken_off or not await self._backend.recovers(failure, is_seen):
            return False
        # Another replica may have room for the answer.
        self._fits_output &= isinstance(failure, ApiError)
        return True

    async def _begin(self, wanted: Wanted, rest: Rest | None) -> Attempt:
        prompt = self._builder.prompt
        if rest:
            prompt = structs.replace(prompt, tokens=prompt.tokens + rest.begun_tokens)
        attempt = await self._backend.begin(prompt, wanted, self._fits_output)
        attempt.reply.max_count = max_count(prompt.tokens, self._model.counter)
        if rest and self._splice:
            self._splice.begin(rest, attempt.reply)
        return attempt

    async def _deliver_answer(self) -> Reply:
        try:
            return await self._with_retries("as_asked", self._relay)
        except ReplicaFailed as failure:
            attempt, chunk = self._heard
            self._splice = splice = Splice(attempt.reply, chunk)
            try:
                await self._resume(splice, failure)
            finally:
                self._record.on_answer(splice.told.messages())
            return splice.told

    async def _resume(self, splice: Splice, failure: ReplicaFailed) -> None:
        prompt, told, limit = self._builder.prompt, splice.told, self._request.max_output_tokens or inf
        # Running usage counts one choice alone.
        has_one_choice = self._request.sequences == 1
        while not (has_one_choice and (told.finish_reason or (told.output_tokens or 0) >= limit)):
            rests = await plan_rests(self._fleet, self._call, prompt, told, self._heard[0].replica)
            if not await self._backend.recovers(failure, is_streaming=not rests):
                raise not_resumed()
            try:
                return await self._relay_rest(rests)
            except ReplicaFailed as again:
                failure = again
        # Only the stream's end is missing, and no replica is needed for that.
        chunks = [] if told.finish_reason else [splice.finish("length")]
        if not told.has_totals:
            chunks.append(splice.totals(usage_of(told, prompt.tokens, self._model.counter)))
        return await self._send_last(chunks)

    async def _relay_rest(self, rests: Sequence[Rest]) -> None:
        for rest in rests:
            try:
                await self._with_retries("rest", self._relay, rest)
                return
            except Diverged:
                continue
            except ApiError as error:
                # The client did not write this request, so it has nothing to fix.
                raise not_resumed() if error.status == 400 and error.code != QUARANTINED else error from None
        raise not_resumed()

    def _may_open(self) -> bool:
        """Clients compact at an overflow that comes as a status, and not at one inside a stream."""
        return self._is_accepted or self._builder.prompt.tokens <= self._model.offered_tokens

    def _describe(self, attempt: Attempt) -> None:
        prompt, headers = attempt.prompt, self._client.response_headers
        headers["x-warmline-replica"] = attempt.replica
        headers["x-warmline-edits"] = str(self._call.with_left_out(prompt.edits))
        if shadow := self._builder.shadow:
            headers["x-warmline-observed"] = str(shadow.edits)
        if prompt.trip:
            headers["x-warmline-guard"] = str(prompt.trip)
        self._client.ignored |= self._backend.ignored
        self._encoder.removed = _removed(prompt, self._request.left_out)

    async def _relay(self, attempt: Attempt, response: Response) -> Reply:
        """Nothing goes to the client before the reply has output, so until then a failure can be retried."""
        reply, client, encode = attempt.reply, self._client, self._encoder.events
        if not self._request.stream or response.status != 200:
            whole = await read_whole(response, reply)
            await self._on_first_token(attempt)
            await self._send_whole(self._mended(reply, whole))
            return reply
        unsent: list[Parsed] = []
        while events := await response.events():
            try:
                for data in events:
                    if data == DONE:
                        break
                    unsent.append(reply.add(data))
                    if attempt.output_s is None and reply.has_output:
                        self._heard = attempt, data
                        await self._on_first_token(attempt)
            except (ApiError, ReplicaFailed):
                # What came before the failure is the client's, if it has seen the start.
                if client.streaming and unsent:
                    await client.send_events(encode(self._told(reply, unsent), False))
                raise
            if data == DONE:
                if not reply.has_output:
                    raise ReplicaStopped("ended a stream that had no answer")
                await response.finish()
                await self._send_last(self._told(reply, unsent))
                return reply
            if reply.has_output:
                await client.send_events(encode(self._told(reply, unsent), False))
                unsent.clear()
        raise ReplicaFailed("closed a stream before its end")

    async def _deliver_text(self) -> Reply:
        """The answer is read whole, because what has been streamed cannot be taken back."""
        attempt, body = await self._with_retries("whole", self._read)
        answer = TextAnswer(body, self._request.tool_names)
        await self._tell_miss(attempt)
        # Not at first, since at Anthropic a new tool choice costs the cached history.
        if not answer.is_whole and self._backend.can_force_text:
            with suppress(ApiError):
                attempt, body = await self._with_retries("text", self._read)
                answer = TextAnswer(body, self._request.tool_names, self._backend.opening)
        self._record.on_answer(answer.messages())
        if self._request.stream:
            await self._send_last([(parse_chunk(data), data) for data in answer.chunks()])
        else:
            await self._send_whole((parse_chunk(body := answer.whole()), body))
        return attempt.reply

    async def _read(self, attempt: Attempt, response: Response) -> tuple[Attempt, bytes]:
        _, body = self._mended(attempt.reply, await read_whole(response, attempt.reply))
        attempt.output_s = time.monotonic()
        return attempt, body

    def _told(self, reply: Reply, chunks: list[Parsed]) -> list[Parsed]:
        """The chunks as the client is to have them."""
        if splice := self._splice:
            reply, chunks = splice.told, splice.joined(chunks)
        return [self._mended(reply, chunk) for chunk in chunks] if reply.has_bad_usage else chunks

    def _mended(self, reply: Reply, parsed: Parsed) -> Parsed:
        """With the gateway's own count in the place of usage that cannot be true."""
        chunk, data = parsed
        if chunk.usage is not BAD_USAGE:
            return parsed
        # Counting goes over the whole text, so a stream is counted only at its end.
        is_end = reply.finish_reason or any(choice.message for choice in chunk.choices or ())
        usage = usage_of(reply, self._builder.prompt.tokens, self._model.counter) if is_end else None
        return parse_chunk(data := msgspec.json.encode({**decode_fields(data), "usage": usage})), data

    def _on_first_token(self, attempt: Attempt) -> Awaitable[None]:
        self._backend.on_first_token()
        attempt.output_s = time.monotonic()
        return self._tell_miss(attempt)

    async def _tell_miss(self, attempt: Attempt) -> None:
        self._client.response_headers.update(await self._record.on_first_token(attempt))

    async def _send_whole(self, reply: Parsed) -> None:
        self._encoder.diagnostics = await self._record.diagnostics()
        await self._client.send_json(200, await self._encoder.whole(reply))

    async def _send_last(self, chunks: Sequence[Parsed]) -> None:
        self._encoder.diagnostics = await self._record.diagnostics()
        events = self._encoder.events(chunks, last=True)
        try:
            ending = await self._encoder.ending()
        except ApiError:
            await self._client.send_events(events)
            raise
        await self._client.send_events(events + ending, last=True)

    async def _explained(self, overflow: ContextOverflow) -> ContextOverflow:
        translator, context_tokens = self._client.translator, self._model.offered_tokens
        advice = overflow_advice(
            await self._builder.would_fit_if_cut(),
            translator.cut_request if translator else None,
            self._request.truncation == "disabled",
        )
        explained = ContextOverflow(f"{overflow.message}\n{advice}", "messages")
        if (tokens := self._builder.prompt.tokens) > context_tokens:
            explained.sizes = f"{tokens} tokens > {context_tokens} maximum. "
        return explained


def _removed(prompt: Prompt, left_out: LeftOut) -> Removed | None:
    if not (prompt.edits.removes or left_out):
        return None
    edits, passed = prompt.edits, prompt.history[: prompt.window.start]
    return Removed(
        tokens=edits.tokens_removed,
        capped_results=edits.capped,
        cleared_results=edits.cleared,
        dropped_messages=edits.dropped,
        dropped_results=sum([message.role == "tool" for message in passed]),
        shortened_messages=edits.shortened,
        unreadable_parts=left_out.unreadable_parts,
        hosted_tools=len(left_out.hosted_tools),
    )

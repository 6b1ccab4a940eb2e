"""Get a call's answer from its model and relay it, with one retry loop for replicas and providers."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from gateway.cluster.admission import Admission
from gateway.pipeline.accounts import Accountant
from gateway.pipeline.backend import Backend, Wanted
from gateway.pipeline.call import Call
from gateway.pipeline.provider_call import ProviderCall
from gateway.pipeline.relay import Output, read_whole, relay_stream
from gateway.pipeline.replica_call import ReplicaCall
from gateway.prompt.composer import Prompt
from gateway.protocol.chunk import parse_chunk
from gateway.protocol.encoder import ChatEncoder, Encoder
from gateway.protocol.errors import ApiError, ContextOverflow, ReplicaFailed
from gateway.protocol.removal import Removed, overflow_advice
from gateway.protocol.text_only import TextAnswer
from gateway.upstream.client import Response, Upstream
from gateway.upstream.fleet import Fleet

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Dispatcher:
    fleet: Fleet
    upstream: Upstream
    admission: Admission
    accountant: Accountant
    # Told of the replica that each call is about to use.
    on_placed: Callable[[Call, str], None]

    async def deliver(self, call: Call) -> None:
        backend: Backend
        if hosted := self.fleet.hosted.get(call.request.model):
            backend = ProviderCall(self.upstream.providers, hosted, call)
        else:
            backend = ReplicaCall(self.fleet, self.upstream, self.admission, self.on_placed, call)
        encoder = call.client.translator or ChatEncoder(call.request)
        output = Output(call.client, encoder, partial(self._on_end, call, encoder))
        trip = call.builder.prompt.trip
        try:
            if trip and trip.enforced:
                await self._deliver_text(call, backend, output)
            else:
                await _with_retries(call, backend, "as_asked", partial(self._relay, call, backend, output))
        except ContextOverflow as overflow:
            if call.request.dialect != "chat":
                raise
            raise await _explained(overflow, call) from None
        await call.builder.served(call.attempts[-1].reply.input_tokens or 0)

    async def _relay(self, call: Call, backend: Backend, output: Output, response: Response) -> None:
        attempt = call.attempts[-1]
        output.encoder.removed = _removed(attempt.prompt)

        async def on_first_token() -> None:
            backend.on_first_token()
            attempt.output_s = time.monotonic()
            await self.accountant.on_first_token(call)

        if call.request.stream and response.status == 200:
            await relay_stream(response, attempt.reply, output, on_first_token)
        else:
            reply = await read_whole(response, attempt.reply)
            await on_first_token()
            await output.send_whole(reply)

    async def _deliver_text(self, call: Call, backend: Backend, output: Output) -> None:
        """The answer is read whole, because what has been streamed cannot be taken back."""
        read, names = partial(_read, call), call.request.tool_names
        answer = TextAnswer(await _with_retries(call, backend, "whole", read), names)
        await self.accountant.on_first_token(call)
        # Not at first, since at Anthropic a new tool choice costs the cached history.
        if not answer.is_whole and backend.can_force_text:
            with suppress(ApiError):
                answer = TextAnswer(await _with_retries(call, backend, "text", read), names, backend.opening)
        call.answer, output.encoder.removed = answer.messages(), _removed(call.attempts[-1].prompt)
        if call.request.stream:
            await output.send_last([(parse_chunk(data), data) for data in answer.chunks()])
        else:
            await output.send_whole((parse_chunk(body := answer.whole()), body))

    async def _on_end(self, call: Call, encoder: Encoder) -> None:
        """By now every engine has given its usage."""
        if call.request.comparison_id:
            encoder.diagnostics = await self.accountant.diagnostics(call, call.request.comparison_id)


async def _with_retries(
    call: Call, backend: Backend, wanted: Wanted, take: Callable[[Response], Awaitable[T]]
) -> T:
    while True:
        try:
            async with backend.attempt(wanted) as response:
                return await take(response)
        except ContextOverflow as overflow:
            # One call's wish for a long answer must not cut the history of every later call.
            call.output_to_fit = (
                overflow.counts_output and call.request.dialect == "chat" and not call.output_to_fit
            )
            if call.client.streaming or not (call.output_to_fit or await call.builder.cut_deeper()):
                raise
        except (ApiError, ReplicaFailed) as failure:
            if not await backend.recovers(failure):
                raise


async def _read(call: Call, response: Response) -> bytes:
    _, body = await read_whole(response, call.attempts[-1].reply)
    call.attempts[-1].output_s = time.monotonic()
    return body


def _removed(prompt: Prompt) -> Removed | None:
    if not prompt.edits.removes:
        return None
    edits, passed = prompt.edits, prompt.history[: prompt.window.start]
    return Removed(
        tokens=edits.tokens_removed,
        capped_results=edits.capped,
        cleared_results=edits.cleared,
        dropped_messages=edits.dropped,
        dropped_results=sum([message.role == "tool" for message in passed]),
        shortened_messages=edits.shortened,
    )


async def _explained(overflow: ContextOverflow, call: Call) -> ContextOverflow:
    translator, context_tokens = call.client.translator, call.model.offered_tokens
    advice = overflow_advice(
        await call.builder.would_fit_if_cut(),
        translator.cut_request if translator else None,
        call.request.truncation == "disabled",
    )
    explained = ContextOverflow(f"{overflow.message}\n{advice}", "messages")
    if call.builder.prompt.tokens > context_tokens:
        explained.sizes = f"{call.builder.prompt.tokens} tokens > {context_tokens} maximum. "
    return explained

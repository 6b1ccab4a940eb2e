"""Take one call to its hosted model. It goes nowhere else, and waits for no replica."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Raw, structs

from gateway.pipeline.call import Call
from gateway.prompt.composer import Prompt
from gateway.prompt.transcript import parameter_marks
from gateway.protocol.errors import ApiError, ContextOverflow
from gateway.protocol.reply import Reply
from gateway.tasks import in_thread_if_large
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Response
from gateway.upstream.providers.failures import ProviderError, ProviderFailed, StaleThinking
from gateway.upstream.providers.from_anthropic import FromAnthropic
from gateway.upstream.providers.from_openai import FromOpenAI
from gateway.upstream.providers.job import Job, split_note
from gateway.upstream.providers.model import HostedModel
from gateway.upstream.providers.to_anthropic import to_anthropic
from gateway.upstream.providers.to_openai import to_openai
from gateway.upstream.providers.wire import Providers, ReplyConverter

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 0.25
# These too decide what a provider can reuse, so a miss can be laid to them.
_PARAMETERS = ("tool_choice", "parallel_tool_calls", "response_format", "thinking", "prompt_cache_key")
# OpenAI caches no shorter prompt.
_MIN_CACHED_TOKENS = 1024


@dataclass(slots=True)
class HostedCall:
    providers: Providers
    model: HostedModel
    call: Call
    _prunes_thinking: bool = False
    _has_retried: bool = False

    async def with_retries(
        self, take: Callable[[Response], Awaitable[T]], stream: bool, changes: Mapping[str, Raw]
    ) -> T:
        call = self.call
        self._prunes_thinking |= self.model.binds_thinking
        while True:
            try:
                return await self._try(take, stream, changes)
            except ApiError as error:
                if call.client.streaming or not await self._mend(error):
                    raise

    async def _mend(self, error: ApiError) -> bool:
        """Whether another try could go better."""
        call = self.call
        if isinstance(error, ContextOverflow):
            if error.counts_output and not call.output_to_fit:
                call.output_to_fit = True
                return True
            return await call.builder.cut_deeper()
        if isinstance(error, StaleThinking) and not self._prunes_thinking:
            self.model.binds_thinking |= error.is_bound
            self._prunes_thinking = True
            return True
        # Only once, since the client's SDK retries too.
        if isinstance(error, ProviderFailed) and error.may_retry and not self._has_retried:
            self._has_retried = True
            await asyncio.sleep(_RETRY_S)
            return True
        return False

    async def _try(
        self, take: Callable[[Response], Awaitable[T]], stream: bool, changes: Mapping[str, Raw]
    ) -> T:
        call, model, job = self.call, self.model, self._job(stream, changes)
        body, translator = await in_thread_if_large(call.request.size_bytes, partial(_translate, job))
        attempt = Attempt(
            model.stand_in.url, _with_parameters(call.builder.prompt, job), Reply("messages"), stream
        )
        call.begin(attempt)
        call.identity.call_node.replica, call.identity.call_node.prompt_tokens = (
            attempt.replica,
            attempt.prompt.tokens,
        )
        if job.ignored:
            call.client.response_headers["x-warmline-ignored"] = ", ".join(sorted(job.ignored))
        model.running_calls += 1
        try:
            async with self.providers.post(
                model.hosting, model.headers(call.tenant), body, translator
            ) as response:
                result = await take(response)
            self._note(None)
            return result
        except ApiError as error:
            attempt.accepted = attempt.reply.has_output or attempt.reply.input_tokens is not None
            self._note(error.fault if isinstance(error, ProviderError) else None)
            raise
        finally:
            model.running_calls -= 1
            attempt.ended_s, attempt.held_tokens = time.monotonic(), _held_tokens(attempt, job)
            # A provider counts the output only at its end.
            if attempt.reply.finish_reason is None:
                attempt.reply.output_tokens = None

    def _job(self, stream: bool, changes: Mapping[str, Raw]) -> Job:
        call, model = self.call, self.model
        request, prompt = call.request, call.builder.prompt
        fields = {**request.fields, **({"tools": prompt.tools} if prompt.tools else {}), **changes}
        # The tenant's salt means nothing to a provider. One that the client sent is a promise it cannot keep.
        if "cache_salt" not in call.as_sent.parameters:
            fields.pop("cache_salt", None)
        messages = prompt.messages or request.messages
        messages, note = split_note(messages) if prompt.fingerprint.passing_tokens else (messages, None)
        named = (
            msgspec.json.decode(fields.get("prompt_cache_key", b"null"))
            or call.identity.call_node.conversation
        )
        job = Job(
            model.name,
            model.hosting,
            fields,
            messages,
            note,
            stream,
            # Keyed, so that no tenant can name another's, and the provider learns no name.
            hmac.digest(call.builder.prefix_keys.seed, b"cache key" + named.encode(), "sha256")[:16].hex(),
            self._prunes_thinking,
            model.reserve_tokens,
            call.output_to_fit,
        )
        if request.dialect == "completions":
            raise job.refusal("prompt", "Send it messages.")
        return job

    def _note(self, fault: str | None) -> None:
        model = self.model
        if fault and fault != model.fault:
            log.warning("the provider of %s %s", model.name, fault)
        model.was_called, model.fault = True, fault


def _translate(job: Job) -> tuple[bytes, ReplyConverter]:
    try:
        if job.hosting.provider == "openai":
            return msgspec.json.encode(to_openai(job).body), FromOpenAI(job.name)
        body, prefix = to_anthropic(job)
        return msgspec.json.encode(body), FromAnthropic(job.name, prefix)
    except msgspec.DecodeError as error:
        # Such as a number that no float holds, in a field that nothing had read so far.
        raise ApiError(400, f"The body cannot be read: {error}", code="invalid_json") from None


def _with_parameters(prompt: Prompt, job: Job) -> Prompt:
    marks = parameter_marks({name: job.fields[name] for name in _PARAMETERS if name in job.fields})
    return structs.replace(
        prompt,
        fingerprint=structs.replace(prompt.fingerprint, parameters=prompt.fingerprint.parameters | marks),
    )


def _held_tokens(attempt: Attempt, job: Job) -> int | None:
    """How much of the prompt the provider now holds, where that is known. None takes a short one."""
    reply = attempt.reply
    if job.hosting.provider == "anthropic" and reply.cache_write_tokens is not None:
        return (reply.cached_tokens or 0) + reply.cache_write_tokens
    return 0 if (reply.input_tokens or attempt.prompt.tokens) < _MIN_CACHED_TOKENS else None

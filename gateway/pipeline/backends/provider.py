"""Take one call to its hosted model. It goes nowhere else, and waits for no replica."""

import asyncio
import hmac
import logging
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, structs

from gateway.conversation.tree import CallNode
from gateway.pipeline.backends.backend import Wanted
from gateway.pipeline.call import Call
from gateway.prompt.composer import Prompt
from gateway.prompt.effort import spend
from gateway.prompt.transcript import parameter_marks
from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.protocol.reply import Reply
from gateway.tasks import in_thread_if_long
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

_RETRY_S = 0.25
_NO_TOOLS = {"tool_choice": Raw(b'"none"')}
# These too decide what a provider can reuse, so a miss can be laid to them.
_PARAMETERS = ("tool_choice", "parallel_tool_calls", "response_format", "thinking", "prompt_cache_key")
# OpenAI caches no shorter prompt.
_MIN_CACHED_TOKENS = 1024


class ProviderAttempts:
    """What every call to a provider does with its failures."""

    waited_s = 0.0

    def __init__(self, providers: Providers, model: HostedModel) -> None:
        self._providers, self._model, self._has_retried = providers, model, False

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        model = self._model
        model.running_calls -= 1
        if failure is None or isinstance(failure, ApiError):
            fault = failure.fault if isinstance(failure, ProviderError) else None
            if fault and fault != model.fault:
                log.warning("the provider of %s %s", model.name, fault)
            model.was_called, model.fault = True, fault

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        # Only once, since the client's SDK retries too.
        if (
            is_streaming
            or self._has_retried
            or not (isinstance(failure, ProviderFailed) and failure.may_retry)
        ):
            return False
        self._has_retried = True
        await asyncio.sleep(_RETRY_S)
        return True


class ProviderBackend(ProviderAttempts):
    opening, can_force_text = "", True
    # Of the latest attempt.
    _job: Job
    _body: bytes
    _converter: ReplyConverter

    def __init__(
        self, providers: Providers, model: HostedModel, call: Call, call_node: CallNode, seed: bytes
    ) -> None:
        super().__init__(providers, model)
        self._call, self._call_node, self._seed = call, call_node, seed
        self.ignored: set[str] = set()
        self._prunes_thinking = False

    async def begin(self, prompt: Prompt, wanted: Wanted, fits_output: bool) -> Attempt:
        model, call_node = self._model, self._call_node
        self._prunes_thinking |= model.binds_thinking
        self._job = job = self._job_for(prompt, wanted, fits_output)
        size_bytes = self._call.request.size_bytes
        self._body, self._converter = await in_thread_if_long(
            partial(_translate, job, size_bytes), size_bytes
        )
        self.ignored |= job.ignored
        call_node.replica, call_node.prompt_tokens = model.stand_in.url, prompt.tokens
        model.running_calls += 1
        reply = Reply("messages", self._call.request.tool_names)
        return Attempt(model.stand_in.url, _with_parameters(prompt, job), reply, job.stream)

    def post(self, attempt: Attempt, changes: Mapping[str, Any]) -> AbstractAsyncContextManager[Response]:
        headers = self._model.headers(self._call.tenant)
        return self._providers.post(self._model.hosting, headers, self._body, self._converter)

    def on_first_token(self) -> None:
        pass

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        super().end(attempt, failure)
        attempt.held_tokens = _held_tokens(attempt, self._job)
        # A provider counts the output only at its end.
        if attempt.reply.finish_reason is None:
            attempt.reply.output_tokens = None

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        if isinstance(failure, StaleThinking) and not (is_streaming or self._prunes_thinking):
            self._model.binds_thinking |= failure.is_bound
            self._prunes_thinking = True
            return True
        return await super().recovers(failure, is_streaming)

    def _job_for(self, prompt: Prompt, wanted: Wanted, fits_output: bool) -> Job:
        call, model, request = self._call, self._model, self._call.request
        changes = _NO_TOOLS if wanted == "text" else {}
        fields = {**request.fields, **({"tools": prompt.tools} if prompt.tools else {}), **changes}
        # The tenant's salt means nothing to a provider. One that the client sent is a promise it cannot keep.
        if "cache_salt" not in call.as_sent.parameters:
            fields.pop("cache_salt", None)
        messages = prompt.messages or request.messages
        messages, note = split_note(messages) if prompt.fingerprint.passing_tokens else (messages, None)
        named = msgspec.json.decode(fields.get("prompt_cache_key", b"null")) or self._call_node.conversation
        job = Job(
            model.name,
            model.hosting,
            fields,
            messages,
            note,
            request.stream and wanted == "as_asked",
            # Keyed, so that no tenant can name another's, and the provider learns no name.
            hmac.digest(self._seed, b"cache key" + named.encode(), "sha256")[:16].hex(),
            self._prunes_thinking,
            model.reserve_tokens,
            fits_output,
        )
        if request.dialect == "completions":
            raise job.refusal("prompt", "Send it messages.")
        return job


def _translate(job: Job, size_bytes: int) -> tuple[bytes, ReplyConverter]:
    spend(size_bytes)
    try:
        if job.hosting.provider == "openai":
            return msgspec.json.encode(to_openai(job)), FromOpenAI(job.name)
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

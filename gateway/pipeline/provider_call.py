"""Take one call to its hosted model. It goes nowhere else, and waits for no replica."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec import Raw, structs

from gateway.pipeline.backend import Wanted
from gateway.pipeline.call import Call
from gateway.prompt.composer import Prompt
from gateway.prompt.transcript import parameter_marks
from gateway.protocol.errors import ApiError, ReplicaFailed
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

_RETRY_S = 0.25
_NO_TOOLS = {"tool_choice": Raw(b'"none"')}
# These too decide what a provider can reuse, so a miss can be laid to them.
_PARAMETERS = ("tool_choice", "parallel_tool_calls", "response_format", "thinking", "prompt_cache_key")
# OpenAI caches no shorter prompt.
_MIN_CACHED_TOKENS = 1024


@dataclass(slots=True)
class ProviderCall:
    providers: Providers
    model: HostedModel
    call: Call
    _prunes_thinking: bool = False
    _has_retried: bool = False
    opening: str = ""
    can_force_text: bool = True

    def on_first_token(self) -> None:
        pass

    async def recovers(self, failure: ApiError | ReplicaFailed) -> bool:
        if self.call.client.streaming:
            return False
        if isinstance(failure, StaleThinking) and not self._prunes_thinking:
            self.model.binds_thinking |= failure.is_bound
            self._prunes_thinking = True
            return True
        # Only once, since the client's SDK retries too.
        if isinstance(failure, ProviderFailed) and failure.may_retry and not self._has_retried:
            self._has_retried = True
            await asyncio.sleep(_RETRY_S)
            return True
        return False

    @asynccontextmanager
    async def attempt(self, wanted: Wanted) -> AsyncIterator[Response]:
        call, model = self.call, self.model
        self._prunes_thinking |= model.binds_thinking
        stream = call.request.stream and wanted == "as_asked"
        job = self._job(stream, _NO_TOOLS if wanted == "text" else {})
        body, translator = await in_thread_if_large(call.request.size_bytes, partial(_translate, job))
        attempt = Attempt(
            model.stand_in.url, _with_parameters(call.builder.prompt, job), Reply("messages"), stream
        )
        call_node = call.identity.call_node
        call_node.replica, call_node.prompt_tokens = attempt.replica, attempt.prompt.tokens
        if job.ignored:
            call.client.response_headers["x-warmline-ignored"] = ", ".join(sorted(job.ignored))
        model.running_calls += 1
        try:
            with call.trying(attempt):
                headers = model.headers(call.tenant)
                async with self.providers.post(model.hosting, headers, body, translator) as response:
                    yield response
            self._note(None)
        except ApiError as error:
            self._note(error.fault if isinstance(error, ProviderError) else None)
            raise
        finally:
            model.running_calls -= 1
            attempt.held_tokens = _held_tokens(attempt, job)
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

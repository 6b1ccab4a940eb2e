"""The servers of a call that goes on as it came: a pooling model's replicas, a tokenizer, or a provider."""

import random
import time
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from gateway.cluster.admission import Admission
from gateway.pipeline.admit import enter_when_allowed
from gateway.pipeline.backends.failover import Failover
from gateway.pipeline.backends.provider import ProviderAttempts
from gateway.pipeline.call import PassthroughCall
from gateway.prompt.composer import Prompt
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.protocol.errors import ApiError, ReplicaFailed, ReplicaUnreachable
from gateway.protocol.model_tasks import TASK_PATHS, WRONG_KIND
from gateway.protocol.reply import Reply
from gateway.schedule.request import Copy, Outcome, SchedulingRequest
from gateway.schedule.ticket import Lease
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Pieces, ReplicaCrashed, Upstream
from gateway.upstream.fleet import Fleet
from gateway.upstream.providers.from_openai import FromOpenAI
from gateway.upstream.providers.model import HostedModel
from gateway.upstream.providers.wire import Providers
from gateway.upstream.replicas.health import Replica


class PassthroughBackend(Protocol):
    """For one call. Each attempt is begun, posted and ended, in that order."""

    @property
    def waited_s(self) -> float: ...

    async def begin(self) -> Attempt: ...

    def post(self, attempt: Attempt) -> AbstractAsyncContextManager[Pieces]: ...

    def end(self, attempt: Attempt, failure: BaseException | None) -> None: ...

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool: ...


class _OnReplicas:
    def __init__(self, fleet: Fleet, upstream: Upstream, call: PassthroughCall) -> None:
        self._fleet, self._upstream, self._call, self.waited_s = fleet, upstream, call, 0.0
        self._failover = Failover(fleet, call.model, call.request.task, frozenset([call.request.path]))

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        return self._failover.recovers(failure, is_streaming)

    def _replicas(self) -> list[str]:
        return self._failover.replicas(self._call.salted)

    def _body_for(self, replica: Replica) -> bytes:
        # Such a server can have taken its URL while the call waited for its place.
        if self._call.salted and not replica.is_vllm:
            raise ReplicaUnreachable("is not vLLM")
        return _body(self._call, self._call.model, replica.is_vllm)


class PoolingBackend(_OnReplicas):
    """With no conversation to keep warm, the scheduler places a call by the replicas' load alone."""

    _lease: Lease

    def __init__(self, fleet: Fleet, upstream: Upstream, admission: Admission, call: PassthroughCall) -> None:
        super().__init__(fleet, upstream, call)
        self._admission = admission

    async def begin(self) -> Attempt:
        since_s = time.monotonic()
        try:
            self._lease = lease = await enter_when_allowed(self._admission, self._request, self._replicas)
        finally:
            self.waited_s += time.monotonic() - since_s
        return _attempt(self._call, lease.replica, lease.other_calls)

    def post(self, attempt: Attempt) -> AbstractAsyncContextManager[Pieces]:
        body = self._body_for(self._fleet.replicas[attempt.replica])
        return self._upstream.post(attempt, self._call.request.path, body)

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        tokens = None if failure else attempt.reply.input_tokens or self._call.tokens
        outcome = Outcome(prompt_tokens=tokens, has_crashed=isinstance(failure, ReplicaCrashed))
        self._admission.leave(self._lease, outcome, attempt)
        self._failover.end(attempt, failure)
        if failure is None and not (replica := self._fleet.replicas[attempt.replica]).is_vllm:
            replica.last_model, replica.last_path = self._call.model, self._call.request.path

    def _request(self, held_s: float) -> SchedulingRequest:
        call, copy = self._call, Copy(self._call.key, "whole", held_s)
        return SchedulingRequest("", call.tokens, tenant=call.tenant, batch=call.batch, copy=copy)


class TokenizerBackend(_OnReplicas):
    """No model runs, so the call takes no room in a cache, and its answer is no sign of health."""

    async def begin(self) -> Attempt:
        replica = min(map(self._fleet.replicas.__getitem__, self._replicas()), key=_tokenizer_load)
        replica.tokenizing_calls += 1
        return _attempt(self._call, replica.url)

    def post(self, attempt: Attempt) -> AbstractAsyncContextManager[Pieces]:
        replica = self._fleet.replicas[attempt.replica]
        return self._upstream.post_unwatched(replica, self._call.request.path, self._body_for(replica))

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        self._fleet.replicas[attempt.replica].tokenizing_calls -= 1
        self._failover.end(attempt, failure)


class HostedBackend(ProviderAttempts):
    def __init__(self, providers: Providers, model: HostedModel, call: PassthroughCall) -> None:
        super().__init__(providers, model)
        self._call = call

    async def begin(self) -> Attempt:
        request = self._call.request
        if request.task == "embed" and request.path != (path := TASK_PATHS["embed"][0]):
            message = f"The hosted model `{request.model}` is served only at {path}."
            raise ApiError(400, message, code=WRONG_KIND, param="model")
        self._model.running_calls += 1
        return _attempt(self._call, self._model.stand_in.url)

    def post(self, attempt: Attempt) -> AbstractAsyncContextManager[Pieces]:
        model, hosting = self._model, self._model.hosting
        body = _body(self._call, hosting.model or model.name, is_vllm=False)
        return self._providers.post(hosting, model.headers(self._call.tenant), body, FromOpenAI(model.name))


def _attempt(call: PassthroughCall, url: str, other_calls: int = 0) -> Attempt:
    prompt, reply = Prompt(call.tokens, PromptFingerprint(call.model)), Reply(call.request.input_field)
    return Attempt(url, prompt, reply, False, other_calls, hidden_tokens=0)


def _body(call: PassthroughCall, model: str, is_vllm: bool) -> bytes:
    """No other server is sent a field that the gateway adds."""
    fields = {**call.fields, "model": model}
    if not is_vllm and "cache_salt" not in call.request.fields:
        fields.pop("cache_salt", None)
    return msgspec.json.encode(fields)


def _tokenizer_load(replica: Replica) -> tuple[bool, int, float]:
    return replica.cordoned, replica.tokenizing_calls + len(replica.hang_detector.open_calls), random.random()

"""Take one call to a replica of its model, and to another if that one fails."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from gateway.cluster.admission import Admission
from gateway.pipeline.backend import Wanted
from gateway.pipeline.call import Call
from gateway.pipeline.replica_body import replica_body
from gateway.pipeline.scheduling import outcome_of, scheduling_request
from gateway.prompt.capabilities import BUDGET_FIELD
from gateway.protocol.errors import ApiError, ReplicaDeclined, ReplicaFailed, ReplicaUnreachable, unavailable
from gateway.protocol.reply import Reply
from gateway.protocol.request import PATHS
from gateway.protocol.text_only import OPENING
from gateway.schedule.ticket import Lease
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Response, Upstream
from gateway.upstream.fleet import Fleet

log = logging.getLogger(__name__)

# A request that crashes engines must not be offered to all of them.
_MAX_FAILED_REPLICAS = 3
_NOT_VLLM = ReplicaUnreachable("is not vLLM")


@dataclass(slots=True)
class ReplicaCall:
    _fleet: Fleet
    _upstream: Upstream
    _admission: Admission
    _on_placed: Callable[[Call, str], None]
    _call: Call
    opening: str = OPENING
    _failures: dict[str, ReplicaFailed] = field(default_factory=dict)
    _lease: Lease = field(init=False)

    @property
    def can_force_text(self) -> bool:
        return self._fleet.replicas[self._lease.replica].is_vllm

    @asynccontextmanager
    async def attempt(self, wanted: Wanted) -> AsyncIterator[Response]:
        call, request = self._call, self._call.request
        if wanted == "text":
            replicas = self._fleet.replicas.items()
            self._failures |= {url: _NOT_VLLM for url, each in replicas if each.cards and not each.is_vllm}
        self._lease = lease = await self._place()
        replica, reply = self._fleet.replicas[lease.replica], Reply(request.prompt_field)
        streamed = request.stream and wanted == "as_asked"
        attempt = Attempt(lease.replica, call.builder.prompt, reply, streamed, lease.other_calls)
        attempt.reach = lease.reach
        try:
            with call.trying(attempt):
                # Such a server can have taken its URL while the call waited for its place.
                if (request.salted or wanted == "text") and not replica.is_vllm:
                    raise ReplicaUnreachable("is not vLLM")
                body = replica_body(call, wanted, replica)
                async with self._upstream.post(attempt, PATHS[request.dialect], body) as response:
                    yield response
            self._blame()
        finally:
            if request.dialect == "chat" and reply.counts_reasoning is not None:
                replica.counts_reasoning = reply.counts_reasoning
            self._admission.leave(lease, outcome_of(call, attempt, replica))

    def on_first_token(self) -> None:
        self._lease.prefilled()

    async def recovers(self, failure: ApiError | ReplicaFailed) -> bool:
        if isinstance(failure, ApiError):
            return _withdraw_budget(self._call, failure)
        # A copy, since the traceback would tie the call and its body into a cycle.
        self._failures[self._lease.replica], self._call.output_to_fit = type(failure)(*failure.args), False
        if not isinstance(failure, ReplicaUnreachable):
            log.warning("replica %s %s", self._lease.replica, failure)
        return True

    async def _place(self) -> Lease:
        call = self._call
        model, call_node, previous = call.request.model, call.identity.call_node, call.identity.previous
        if previous and previous.fingerprint.model != model and not call.attempts:
            call_node.replica, call_node.prompt_tokens = previous.homes.get(model), 0
        # Clients compact at an overflow that comes as a status, and not at one inside a stream.
        may_open = call.request.stream and call.builder.prompt.tokens <= call.model.offered_tokens
        keep_alive, since_s = call.client.keep_alive if may_open else None, time.monotonic()
        try:
            lease = await self._admission.enter(scheduling_request(call), self._replicas, keep_alive)
        finally:
            call.waited_s += time.monotonic() - since_s
        call_node.replica, call_node.prompt_tokens = lease.replica, call.builder.prompt.tokens
        self._on_placed(call, lease.replica)
        return lease

    def _replicas(self) -> list[str]:
        call, model = self._call, self._call.request.model
        replicas = [
            url for url in self._fleet.replicas_for(model, call.request.salted) if url not in self._failures
        ]
        reached = [
            failure for failure in self._failures.values() if not isinstance(failure, ReplicaUnreachable)
        ]
        if reached and (call.client.streaming or not replicas or len(reached) >= _MAX_FAILED_REPLICAS):
            raise ApiError(502, f"The call failed: the engine {reached[-1]}.", code="replica_failed")
        if not replicas:
            raise unavailable(f"No replica of `{model}` is up.")
        return replicas

    def _blame(self) -> None:
        """A failure may be the request's doing. Once another replica has served it, it was not."""
        for attempt in self._call.attempts[:-1]:
            failure = self._failures.get(attempt.replica)
            if failure and attempt.ended_s and not isinstance(failure, ReplicaUnreachable | ReplicaDeclined):
                outlier_detector = self._fleet.replicas[attempt.replica].outlier_detector
                outlier_detector.blamed(f"its calls fail: it {failure}", attempt.ended_s, time.monotonic())


def _withdraw_budget(call: Call, refusal: ApiError) -> bool:
    """Whether the engine refused a budget for thinking that the gateway added, as without a reasoning parser.

    Clients send one unasked, so the call goes on without it, and so do later ones.
    """
    fields, translator = call.request.fields, call.client.translator
    is_named = refusal.param == BUDGET_FIELD or refusal.message.startswith(BUDGET_FIELD)
    if not (is_named and translator and BUDGET_FIELD in fields.keys() - call.as_sent.fields.keys()):
        return False
    call.request = replace(call.request, fields={k: v for k, v in fields.items() if k != BUDGET_FIELD})
    call.model.capabilities = replace(call.model.capabilities, budgets=False)
    translator.ignored.add("thinking.budget_tokens")
    return True

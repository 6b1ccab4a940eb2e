"""Take one call to a replica of its model, and to another if that one fails."""

import logging
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from gateway.pipeline.admit import Admitter
from gateway.pipeline.backends.backend import Wanted
from gateway.pipeline.backends.replica_body import ending_fields, usage_options
from gateway.pipeline.call import Call
from gateway.prompt.capabilities import BUDGET_FIELD
from gateway.prompt.composer import Prompt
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


class ReplicaBackend:
    opening = OPENING
    # Of the latest attempt.
    _lease: Lease
    _wanted: Wanted
    _fits_output: bool

    def __init__(self, fleet: Fleet, upstream: Upstream, admitter: Admitter, call: Call) -> None:
        self._fleet, self._upstream, self._admitter, self._call = fleet, upstream, admitter, call
        self.ignored: set[str] = set()
        # By replica, how the call failed there and when.
        self._failures: dict[str, tuple[ReplicaFailed, float]] = {}
        self._is_first, self._has_budget = True, True

    @property
    def can_force_text(self) -> bool:
        return self._fleet.replicas[self._lease.replica].is_vllm

    @property
    def waited_s(self) -> float:
        return self._admitter.waited_s

    async def begin(self, prompt: Prompt, wanted: Wanted, fits_output: bool) -> Attempt:
        request, self._wanted, self._fits_output = self._call.request, wanted, fits_output
        self._lease = lease = await self._admitter.enter(prompt, self._replicas, self._is_first)
        self._is_first, streamed = False, request.stream and wanted in ("as_asked", "rest")
        reply = Reply(request.prompt_field)
        return Attempt(lease.replica, prompt, reply, streamed, lease.other_calls, reach=lease.reach)

    def post(self, attempt: Attempt, changes: Mapping[str, Any]) -> AbstractAsyncContextManager[Response]:
        call, request, replica = self._call, self._call.request, self._fleet.replicas[attempt.replica]
        # Such a server can have taken its URL while the call waited for its place.
        if self._needs_vllm and not replica.is_vllm:
            raise ReplicaUnreachable("is not vLLM")
        opening = OPENING if self._wanted == "text" else ""
        ending, ignored = ending_fields(request, attempt.prompt, call.model.capabilities, opening)
        self.ignored.update(ignored)
        fields = {**attempt.prompt.changed_fields, **ending, **changes}
        if self._wanted in ("whole", "text"):
            fields |= {"stream": None, "stream_options": None}
        if self._fits_output:
            fields |= {"max_tokens": None, "max_completion_tokens": None}
        if not replica.is_vllm and "cache_salt" not in call.as_sent.parameters:
            fields["cache_salt"] = None
        if not self._has_budget:
            fields[BUDGET_FIELD] = None
        body = request.upstream_body(fields, usage_options(request, call.model.capabilities, replica))
        return self._upstream.post(attempt, PATHS[request.dialect], body)

    def on_first_token(self) -> None:
        self._lease.prefilled()

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        replica, reply = self._fleet.replicas[attempt.replica], attempt.reply
        if self._call.request.dialect == "chat" and reply.counts_reasoning is not None:
            replica.counts_reasoning = reply.counts_reasoning
        self._admitter.leave(self._lease, attempt, replica)
        # A failure may be the request's doing. Once another replica has served it, it was not.
        for url, (earlier, at_s) in () if failure else self._failures.items():
            if not isinstance(earlier, ReplicaUnreachable | ReplicaDeclined):
                outlier_detector = self._fleet.replicas[url].outlier_detector
                outlier_detector.blamed(f"its calls fail: it {earlier}", at_s, time.monotonic())

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        if isinstance(failure, ApiError):
            return self._withdraw_budget(failure)
        # A copy, since the traceback would tie the call and its body into a cycle.
        self._failures[self._lease.replica] = type(failure)(*failure.args), time.monotonic()
        if not isinstance(failure, ReplicaUnreachable):
            log.warning("replica %s %s", self._lease.replica, failure)
        if is_streaming:
            raise _failed(failure) from None
        return True

    @property
    def _needs_vllm(self) -> bool:
        return self._call.request.salted or self._wanted in ("text", "rest")

    def _replicas(self) -> list[str]:
        model = self._call.request.model
        replicas = self._fleet.replicas_for(model, self._needs_vllm)
        if self._failures:
            replicas = [url for url in replicas if url not in self._failures]
            reached = [
                each for each, _ in self._failures.values() if not isinstance(each, ReplicaUnreachable)
            ]
            if reached and (not replicas or len(reached) >= _MAX_FAILED_REPLICAS):
                raise _failed(reached[-1])
        if not replicas:
            raise unavailable(f"No replica of `{model}` is up.")
        return replicas

    def _withdraw_budget(self, refusal: ApiError) -> bool:
        """Whether the engine refused a budget for thinking that the gateway added, as with no parser.

        Clients send one unasked, so the call goes on without it, and so do later ones.
        """
        call = self._call
        is_named = refusal.param == BUDGET_FIELD or refusal.message.startswith(BUDGET_FIELD)
        was_added = BUDGET_FIELD in call.request.fields.keys() - call.as_sent.fields.keys()
        if not (is_named and was_added and self._has_budget):
            return False
        self._has_budget, call.model.capabilities = False, replace(call.model.capabilities, budgets=False)
        self.ignored.add("thinking.budget_tokens")
        return True


def _failed(failure: ReplicaFailed) -> ApiError:
    return ApiError(502, f"The call failed: the engine {failure}.", code="replica_failed")

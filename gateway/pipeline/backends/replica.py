"""Take one call to a replica of its model, and to another if that one fails."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from math import inf
from typing import Any

from gateway.pipeline.admit import Admitter
from gateway.pipeline.backends.backend import Wanted
from gateway.pipeline.backends.failover import Failover
from gateway.pipeline.backends.replica_body import ending_fields, tool_fields, usage_options
from gateway.pipeline.call import Call
from gateway.prompt.capabilities import BUDGET_FIELD
from gateway.prompt.composer import Prompt
from gateway.protocol.errors import ApiError, ReplicaFailed, ReplicaUnreachable
from gateway.protocol.reply import Reply
from gateway.protocol.request import PATHS
from gateway.protocol.text_only import OPENING
from gateway.schedule.request import Form
from gateway.schedule.ticket import Lease
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import ReplicaCrashed, Response, Upstream
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.refusals import FEATURES


class ReplicaBackend:
    opening = OPENING
    # Of the latest attempt.
    _lease: Lease
    _wanted: Wanted
    _fits_output: bool

    def __init__(self, fleet: Fleet, upstream: Upstream, admitter: Admitter, call: Call) -> None:
        self._fleet, self._upstream, self._admitter, self._call = fleet, upstream, admitter, call
        self.ignored: set[str] = set()
        self._is_first = self._has_budget = True
        features = FEATURES.intersection(call.request.fields)
        self._failover = Failover(fleet, call.request.model, "generate", features)

    @property
    def can_force_text(self) -> bool:
        return self._fleet.replicas[self._lease.replica].is_vllm

    @property
    def waited_s(self) -> float:
        return self._admitter.waited_s

    async def begin(self, prompt: Prompt, wanted: Wanted, fits_output: bool) -> Attempt:
        request, self._wanted, self._fits_output = self._call.request, wanted, fits_output
        streamed = request.stream and wanted in ("as_asked", "rest")
        form: Form = "rest" if wanted == "rest" else "stream" if streamed else "whole"
        self._lease = lease = await self._admitter.enter(prompt, self._replicas, form, self._is_first)
        self._is_first, reply = False, Reply(request.prompt_field, request.tool_names)
        attempt = Attempt(lease.replica, prompt, reply, streamed, lease.other_calls, reach=lease.reach)
        attempt.is_timed = form != "rest" and request.sequences == 1
        if streamed and not request.tools and "include_reasoning" not in request.fields:
            attempt.hidden_tokens = 0
        else:
            attempt.hidden_tokens = min(request.max_output_tokens or inf, self._call.model.offered_tokens)
        return attempt

    def post(self, attempt: Attempt, changes: Mapping[str, Any]) -> AbstractAsyncContextManager[Response]:
        call, request, replica = self._call, self._call.request, self._fleet.replicas[attempt.replica]
        # Such a server can have taken its URL while the call waited for its place.
        if self._needs_vllm and not replica.is_vllm:
            raise ReplicaUnreachable("is not vLLM")
        opening = OPENING if self._wanted == "text" else ""
        ending, ignored = ending_fields(request, attempt.prompt, call.model.capabilities, opening)
        self.ignored.update(ignored)
        fields = {
            **attempt.prompt.changed_fields,
            **tool_fields(request, attempt.prompt, replica),
            **ending,
            **changes,
        }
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
        self._failover.on_output()

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        replica, reply = self._fleet.replicas[attempt.replica], attempt.reply
        if self._call.request.dialect == "chat" and reply.counts_reasoning is not None:
            replica.counts_reasoning = reply.counts_reasoning
        self._admitter.leave(self._lease, attempt, replica, isinstance(failure, ReplicaCrashed))
        self._failover.end(attempt, failure)

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        if isinstance(failure, ApiError) and self._withdraw_budget(failure):
            return True
        return self._failover.recovers(failure, is_streaming)

    @property
    def _needs_vllm(self) -> bool:
        return self._call.request.salted or self._wanted in ("text", "rest")

    def _replicas(self) -> list[str]:
        return self._failover.replicas(self._needs_vllm)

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

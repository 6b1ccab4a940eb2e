"""Take one call to a replica of its model, and to another if that one fails."""

import logging
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from math import inf
from typing import Any

from gateway.pipeline.admit import Admitter
from gateway.pipeline.backends.backend import Wanted
from gateway.pipeline.backends.replica_body import ending_fields, usage_options
from gateway.pipeline.backends.second_opinion import SecondOpinion
from gateway.pipeline.call import Call
from gateway.prompt.capabilities import BUDGET_FIELD
from gateway.prompt.composer import Prompt
from gateway.protocol.errors import ApiError, ReplicaDeclined, ReplicaFailed, ReplicaUnreachable, unavailable
from gateway.protocol.reply import Reply
from gateway.protocol.request import PATHS
from gateway.protocol.text_only import OPENING
from gateway.schedule.request import Form
from gateway.schedule.ticket import Lease
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import ReplicaCrashed, Response, Upstream
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.refusals import FEATURES

log = logging.getLogger(__name__)

# A request that fails everywhere must not be offered to every replica.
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
        self._is_first, self._has_budget, self._was_refused = True, True, False
        self._features = FEATURES.intersection(call.request.fields)
        self._opinion: SecondOpinion | None = None

    @property
    def can_force_text(self) -> bool:
        return self._fleet.replicas[self._lease.replica].is_vllm

    @property
    def waited_s(self) -> float:
        return self._admitter.waited_s

    async def begin(self, prompt: Prompt, wanted: Wanted, fits_output: bool) -> Attempt:
        request, self._wanted, self._fits_output = self._call.request, wanted, fits_output
        streamed, self._was_refused = request.stream and wanted in ("as_asked", "rest"), False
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
        self._overrule()

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        replica, reply = self._fleet.replicas[attempt.replica], attempt.reply
        if self._call.request.dialect == "chat" and reply.counts_reasoning is not None:
            replica.counts_reasoning = reply.counts_reasoning
        self._admitter.leave(self._lease, attempt, replica, isinstance(failure, ReplicaCrashed))
        if failure is None:
            replica.refusals.served(self._features)
            self._overrule()
            self._blame_failures()
        # The gateway's own errors have a code.
        elif isinstance(failure, ApiError) and not (failure.code or reply.has_output):
            replica.refusals.in_a_row += 1
            self._was_refused = True

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        if isinstance(failure, ApiError):
            return self._withdraw_budget(failure) or (not is_streaming and self._asks_a_peer(failure))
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
        replicas, pool = self._fleet.replicas_for(model, self._needs_vllm), self._fleet.replicas
        if self._failures:
            replicas = [url for url in replicas if url not in self._failures]
            reached = [
                each for each, _ in self._failures.values() if not isinstance(each, ReplicaUnreachable)
            ]
            if reached and (not replicas or len(reached) >= _MAX_FAILED_REPLICAS):
                raise _failed(reached[-1])
        if not replicas:
            raise unavailable(f"No replica of `{model}` is up.")
        replicas = pool.suited_to(self._features, replicas, time.monotonic())
        return self._opinion.peers(replicas, pool) if self._opinion else replicas

    def _asks_a_peer(self, error: ApiError) -> bool:
        if self._opinion:
            # Unless the peer answers, the first refusal stands.
            raise self._opinion.refusal() from None
        if self._was_refused:
            self._opinion = SecondOpinion(self._fleet.replicas[self._lease.replica], error)
        return self._was_refused

    def _overrule(self) -> None:
        if opinion := self._opinion:
            self._opinion = None
            opinion.refuser.refused_wrongly(self._features)

    def _blame_failures(self) -> None:
        """A failure may be the request's doing. Once another replica has served it, it was not."""
        for url, (failure, at_s) in self._failures.items():
            if not isinstance(failure, ReplicaUnreachable | ReplicaDeclined):
                replica = self._fleet.replicas[url]
                replica.outlier_detector.blamed(f"its calls fail: it {failure}", at_s, time.monotonic())
                # It may pass trial calls and serve all others, and so never be ejected.
                if self._features and replica.up and not isinstance(failure, ReplicaCrashed):
                    replica.refused_wrongly(self._features)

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

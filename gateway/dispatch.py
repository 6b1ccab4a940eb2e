"""The second half of the request path: place a prompt and relay the answer, again if need be."""

import logging
import time
from dataclasses import dataclass, field

from gateway.api.client import Client
from gateway.api.errors import ApiError, ContextOverflow, ReplicaFailed, ReplicaUnreachable, unavailable
from gateway.api.relay import relay
from gateway.api.reply import Reply
from gateway.api.request import PATHS, Request
from gateway.conversation.tree import Visit
from gateway.drafts import Draft
from gateway.replicas.fleet import Fleet
from gateway.replicas.upstream import Upstream
from gateway.schedule.placement import Demand, Lease, Placer

log = logging.getLogger(__name__)

# A request that crashes engines must not be offered to all of them.
_MAX_FAILED_REPLICAS = 3


@dataclass(slots=True)
class Call:
    request: Request
    client: Client
    draft: Draft
    visit: Visit
    # Replicas that already hold this very prompt.
    holders: set[str]
    # Of the latest try.
    replica: str | None = None
    reply: Reply | None = None
    output_to_fit: bool = False
    failures: dict[str, ReplicaFailed] = field(default_factory=dict)


class Dispatcher:
    def __init__(self, fleet: Fleet, upstream: Upstream, placer: Placer) -> None:
        self._fleet, self._upstream, self._placer = fleet, upstream, placer

    async def deliver(self, call: Call) -> None:
        while True:
            lease = self._place(call)
            try:
                return await self._try(call, lease)
            except ContextOverflow as overflow:
                # One call's wish for a long answer must not cut the history of every later call.
                call.output_to_fit = (
                    overflow.counts_output and call.request.dialect == "chat" and not call.output_to_fit
                )
                if call.client.streaming or not (call.output_to_fit or await call.draft.cut_deeper()):
                    raise
            except ReplicaFailed as failure:
                self._note_failure(call, lease.replica, failure)
            finally:
                lease.release(time.monotonic())

    def _place(self, call: Call) -> Lease:
        model, visit = call.request.model, call.visit
        replicas = [url for url in self._fleet.replicas_for(model) if url not in call.failures]
        reached = [
            failure for failure in call.failures.values() if not isinstance(failure, ReplicaUnreachable)
        ]
        if reached and (call.client.streaming or not replicas or len(reached) >= _MAX_FAILED_REPLICAS):
            raise ApiError(502, f"The call failed: the engine {reached[-1]}.", code="replica_failed")
        if not replicas:
            raise unavailable(f"No replica of `{model}` is up.")
        tokens = call.draft.prompt.tokens
        demand = Demand(visit.conversation, tokens, visit.replica, visit.prompt_tokens, call.holders)
        lease = self._placer.place(demand, replicas, time.monotonic())
        call.replica = visit.replica = lease.replica
        visit.prompt_tokens = tokens
        return lease

    async def _try(self, call: Call, lease: Lease) -> None:
        request, prompt, headers = call.request, call.draft.prompt, call.client.response_headers
        headers |= {"x-warmline-replica": lease.replica, "x-warmline-edits": str(prompt.edits)}
        if prompt.observed is not None:
            headers["x-warmline-observed"] = str(prompt.observed)
        call.reply = Reply(request.prompt_field)
        body = request.upstream_body(prompt.messages, call.output_to_fit)
        async with self._upstream.post(lease.replica + PATHS[request.dialect], body) as response:
            await relay(request, response, call.reply, call.client, lease.prefilled)

    def _note_failure(self, call: Call, replica: str, failure: ReplicaFailed) -> None:
        call.failures[replica], call.output_to_fit = failure, False
        # Any other failure may be this request's doing, so the health checks judge the replica.
        if isinstance(failure, ReplicaUnreachable):
            self._fleet.replicas[replica].mark_down("it cannot be reached")
        else:
            log.warning("replica %s %s", replica, failure)

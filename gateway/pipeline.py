"""The request path: decode, identify, cap and window, place and relay, record."""

import logging
import time
from dataclasses import dataclass

from gateway.api.client import Client, ClientLeft
from gateway.api.errors import ApiError
from gateway.api.request import Dialect, Request, decode_request
from gateway.config import Settings
from gateway.conversation.tree import ConversationTree
from gateway.dispatch import Call, Dispatcher
from gateway.drafts import Drafter
from gateway.ledger import entry as ledger
from gateway.prompt.tokens import ESTIMATE
from gateway.replicas.fleet import Fleet
from gateway.telemetry.sinks import Telemetry
from gateway.tenants.isolation import isolate
from gateway.tenants.keys import Caller
from gateway.tenants.limits import Limiter, charged_tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pipeline:
    settings: Settings
    fleet: Fleet
    drafter: Drafter
    tree: ConversationTree
    dispatcher: Dispatcher
    limiter: Limiter
    secret: bytes
    telemetry: Telemetry

    async def serve(self, dialect: Dialect, client: Client, caller: Caller) -> None:
        entry = ledger.Entry(client.request_id, tenant=caller.tenant)
        started_s, call, ticket = time.monotonic(), None, None
        try:
            ticket = self.limiter.admit(caller.tenant, started_s)
            body = await client.read_body(self.settings.max_body_bytes)
            async with client.watched():
                request = decode_request(dialect, body, client.request_headers, self.settings.allow_fields)
                call = await self._identify(isolate(request, self.secret, caller), client, caller)
                await call.draft.shape()
                ticket.reserve(max(0, call.draft.prompt.tokens - call.visit.prompt_tokens), time.monotonic())
                await self.dispatcher.deliver(call)
            entry.outcome = "ok"
        except ClientLeft:
            pass
        except Exception as fault:
            error = _as_api_error(fault)
            entry.outcome = error.code or str(error.status)
            await client.send_error(error)
        finally:
            entry.elapsed_ms = round((time.monotonic() - started_s) * 1000)
            try:
                self._record(entry, call)
            finally:
                if ticket:
                    ticket.close(charged_tokens(entry), time.monotonic())

    async def refuse(self, client: Client, caller: Caller, error: ApiError) -> None:
        self._record(ledger.Entry(client.request_id, tenant=caller.tenant, outcome=str(error.code)), None)
        await client.send_error(error)

    async def _identify(self, request: Request, client: Client, caller: Caller) -> Call:
        self.fleet.require_models()
        self.settings.tenant(caller.tenant).check_model(request.model, self.fleet.models)
        model = self.fleet.models[request.model]
        policy = self.settings.policy_for(caller.tenant, request.model, request.policy)
        draft = await self.drafter.read(request, caller.tenant, model, policy)
        holders = self.tree.holders(draft.trail)
        visit = self.tree.identify(draft.trail, request.session, time.monotonic())
        client.response_headers["x-warmline-conversation"] = request.name or visit.conversation
        client.response_headers["x-warmline-policy"] = policy
        if model.counter.tokenizer is ESTIMATE:
            client.response_headers["x-warmline-token-counts"] = "estimate"
        return Call(request, client, draft, visit, holders)

    def _record(self, entry: ledger.Entry, call: Call | None) -> None:
        if call:
            headers = call.client.response_headers
            entry.model = call.request.model
            entry.conversation, entry.replica = headers["x-warmline-conversation"], call.replica
            entry.edits, entry.observed = headers.get("x-warmline-edits"), headers.get("x-warmline-observed")
            # A call that failed has no reply for a later one to continue.
            call.visit.open &= entry.outcome == "ok" or call.client.streaming
        if call and (reply := call.reply):
            entry.input_tokens, entry.cached_tokens = reply.input_tokens or 0, reply.cached_tokens or 0
            entry.output_tokens = reply.output_tokens or 0
            for digest in reply.digests() if reply.has_output else ():
                self.tree.add_reply(call.draft.trail, call.visit, digest)
        self.telemetry.record(entry)


def _as_api_error(fault: Exception) -> ApiError:
    if isinstance(fault, ApiError):
        return fault
    if isinstance(fault, RecursionError):
        return ApiError(400, "The body's JSON is nested too deeply.", code="invalid_json")
    log.error("a call failed inside the gateway", exc_info=fault)
    return ApiError(500, "The gateway failed; its log has the cause.", code="internal_error")

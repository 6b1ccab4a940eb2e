"""The request path: decode, identify, stabilise, cap, window, guard, place and relay, record."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

import msgspec

from gateway.cluster.conversations import SharedIndex
from gateway.cluster.quotas import Quotas
from gateway.config.keys import Caller
from gateway.config.settings import Settings
from gateway.ledger.entry import Entry
from gateway.pipeline.call import Call
from gateway.pipeline.client import Client
from gateway.pipeline.dispatch import Dispatcher
from gateway.pipeline.record import Recorder
from gateway.pipeline.shape import ChatPromptBuilder, PromptReader
from gateway.prompt.tokens import ESTIMATE
from gateway.protocol.errors import ApiError, ClientLeft, internal_error, too_deep
from gateway.protocol.request import Dialect, Request, decode_request
from gateway.tenants.catalog import model_named, needs_salt
from gateway.tenants.isolation import isolate
from gateway.tenants.limits import charged_tokens
from gateway.upstream.fleet import Fleet
from gateway.upstream.model import ServedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pipeline:
    settings: Settings
    secret: bytes
    fleet: Fleet
    limiter: Quotas
    prompt_reader: PromptReader
    conversations: SharedIndex
    dispatcher: Dispatcher
    recorder: Recorder

    async def serve(self, dialect: Dialect, client: Client, caller: Caller) -> None:
        entry = Entry(client.request_id, tenant=caller.tenant)
        started_s, call, slot = time.monotonic(), None, 0
        try:
            slot = await self.limiter.admit(caller.tenant)
            body = await client.read_body(self.settings.max_body_bytes)
            async with client.watched():
                request = await self._decode(dialect, body, client)
                call = await self._identify(request, client, caller, entry, started_s)
                await call.builder.shape(call.identity.previous)
                new_tokens = call.builder.prompt.tokens - call.identity.call_node.prompt_tokens
                await self.limiter.reserve(slot, max(0, new_tokens))
                await self.dispatcher.deliver(call)
            entry.outcome = "ok"
        except ClientLeft:
            pass
        except asyncio.CancelledError:
            # Only the end of a drain cancels a call.
            entry.outcome = "shutting_down"
            raise
        except Exception as fault:
            error = _as_api_error(fault)
            entry.outcome = error.code or str(error.status)
            await client.send_error(error)
        finally:
            entry.elapsed_ms = round((time.monotonic() - started_s) * 1000)
            rows = self.recorder.record(entry, call)
            if call:
                self.conversations.close(call.identity.call_node)
            if slot:
                self.limiter.close(slot, sum(map(charged_tokens, rows)))

    async def count(self, client: Client, caller: Caller) -> None:
        """Tell the prompt's size before caps and cuts. No engine works on it, so it has no ledger row."""
        slot = 0
        try:
            slot = await self.limiter.admit(caller.tenant)
            as_sent = await self._decode("chat", await client.read_body(self.settings.max_body_bytes), client)
            policy = self.settings.policies[self.settings.policy_for(caller.tenant, as_sent.model, None)]
            builder = await self.prompt_reader.read(caller.tenant, *self._aim(as_sent, caller), policy)
            assert isinstance(builder, ChatPromptBuilder) and client.translator
            tokens = await asyncio.to_thread(lambda: builder.transcript.tokens)
            await client.send_json(200, msgspec.json.encode(client.translator.count(tokens)))
        except ClientLeft:
            pass
        except Exception as fault:
            await client.send_error(_as_api_error(fault))
        finally:
            self.limiter.close(slot, 0)

    async def refuse(self, client: Client, caller: Caller, error: ApiError) -> None:
        self.recorder.record(Entry(client.request_id, tenant=caller.tenant, outcome=str(error.code)), None)
        await client.send_error(error)

    async def _decode(self, dialect: Dialect, body: bytes, client: Client) -> Request:
        chat = await client.translator.chat_body(body) if client.translator else body
        request = decode_request(dialect, chat, client.request_headers, self.settings.allow_fields)
        if not client.translator:
            return request
        return replace(request, translated=True, kept_tools=client.translator.kept_tools)

    def _aim(self, as_sent: Request, caller: Caller) -> tuple[Request, ServedModel]:
        """The request as its tenant may send it, and the model that it is for."""
        request = isolate(as_sent, self.secret, caller)
        request = request.aimed_at(model_named(as_sent.model, self.settings, self.fleet, caller))
        if needs_salt(self.settings, caller):
            request = replace(request, salted=True)
        return request, self.fleet.models[request.model]

    async def _identify(
        self, as_sent: Request, client: Client, caller: Caller, entry: Entry, started_s: float
    ) -> Call:
        (request, model), tenant = self._aim(as_sent, caller), caller.tenant
        if client.translator:
            hosted = self.fleet.hosted.get(request.model)
            provider = hosted.hosting.provider if hosted else None
            fields = client.translator.fitted(
                request.fields, model.offered_tokens, model.capabilities, provider
            )
            request = replace(request, fields=fields)
        entry.model = request.model
        entry.policy = self.settings.policy_for(tenant, as_sent.model, request.policy)
        builder = await self.prompt_reader.read(tenant, request, model, self.settings.policies[entry.policy])
        identity = await self.conversations.identify(builder.prefix_keys, request.session, builder.texts)
        client.response_headers["x-warmline-conversation"] = request.name or identity.call_node.conversation
        client.response_headers["x-warmline-policy"] = entry.policy
        if request.tools and not model.capabilities.shows_tools:
            client.response_headers["x-warmline-ignored"] = "tools"
        if model.counter.tokenizer is ESTIMATE:
            client.response_headers["x-warmline-token-counts"] = "estimate"
        batch = request.batch or self.settings.tenant(tenant).batch
        return Call(tenant, as_sent, request, client, entry, started_s, model, builder, identity, batch)


def _as_api_error(fault: Exception) -> ApiError:
    if isinstance(fault, ApiError):
        return fault
    if isinstance(fault, RecursionError):
        return too_deep()
    log.error("a call failed inside the gateway", exc_info=fault)
    return internal_error()

"""The request path: decode, identify, shape, admit, relay, record."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

import msgspec

from gateway.cluster.admission import Admission
from gateway.cluster.conversations import SharedIndex
from gateway.cluster.quotas import Quotas
from gateway.config.keys import Caller
from gateway.config.settings import Settings
from gateway.conversation.prefix_keys import PrefixKeys
from gateway.pipeline.admit import Admitter
from gateway.pipeline.backends.backend import Backend
from gateway.pipeline.backends.passthrough import (
    HostedBackend,
    PassthroughBackend,
    PoolingBackend,
    TokenizerBackend,
)
from gateway.pipeline.backends.provider import ProviderBackend
from gateway.pipeline.backends.replica import ReplicaBackend
from gateway.pipeline.call import Call, PassthroughCall
from gateway.pipeline.client import Client
from gateway.pipeline.decode import Decoder
from gateway.pipeline.identify import HistoryReader
from gateway.pipeline.passthrough import PassthroughRelay
from gateway.pipeline.record import CallRecord, Recorder
from gateway.pipeline.relay import Relay
from gateway.pipeline.shape import PromptBuilders
from gateway.prompt.tokens import ESTIMATE
from gateway.protocol.errors import ApiError, ClientLeft, internal_error, too_deep
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS
from gateway.protocol.request import Dialect
from gateway.state.conversations import Identity
from gateway.store.entry import Entry
from gateway.tasks import in_thread
from gateway.tenants.limits import Cost, charged_tokens
from gateway.upstream.client import Upstream
from gateway.upstream.fleet import Fleet

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pipeline:
    settings: Settings
    fleet: Fleet
    quotas: Quotas
    decoder: Decoder
    histories: HistoryReader
    conversations: SharedIndex
    builders: PromptBuilders
    admission: Admission
    upstream: Upstream
    recorder: Recorder

    def under(self, settings: Settings) -> "Pipeline":
        return replace(self, settings=settings, decoder=replace(self.decoder, settings=settings))

    async def serve(self, dialect: Dialect, client: Client, caller: Caller) -> None:
        settings, tenant, translator = self.settings, caller.tenant, client.translator
        entry, started_s = _entry(client, caller), time.monotonic()
        slot, identity, record = 0, None, None
        try:
            slot = await self.quotas.admit(tenant)
            body = await client.read_body(settings.max_body_bytes)
            with client:
                # Decode.
                as_sent = await self.decoder.decode(dialect, body, client.request_headers, caller, translator)
                request = self.decoder.scoped(as_sent, caller, translator)
                entry.model, model = request.model, self.fleet.models[request.model]
                entry.policy = settings.policy_for(tenant, as_sent.model, request.policy)
                policy = settings.policies[entry.policy]
                batch = request.batch or settings.tenant(tenant).batch
                # Identify.
                history = await self.histories.read(tenant, request, model, policy)
                if history.transcript and (
                    readable := await self.decoder.readable(request, history.transcript.history)
                ):
                    request, history = readable, await self.histories.read(tenant, readable, model, policy)
                call = Call(tenant, as_sent, request, model, entry.policy, batch, entry.at_s, started_s)
                identity = await self.conversations.identify(
                    history.prefix_keys, request.session, history.texts
                )
                _describe(client, call, identity)
                # Shape.
                builder = self.builders.for_call(call, history, policy)
                record = CallRecord(self.recorder, entry, call, identity, builder, translator)
                await builder.shape(identity.previous, identity.previous_texts)
                await builder.teach()
                # Admit and relay, again for each attempt.
                new_tokens = builder.prompt.tokens - identity.call_node.prompt_tokens
                if slot:
                    cost = Cost(
                        max(0, new_tokens), request.prompts, request.sequences, request.max_output_tokens
                    )
                    await self.quotas.reserve(slot, cost)
                backend = self._backend(call, identity, history.prefix_keys)
                await Relay(call, builder, backend, client, record, self.fleet).deliver()
            entry.outcome = "ok"
        except (Exception, asyncio.CancelledError) as fault:
            await _end_early(fault, entry, client)
        finally:
            # Record.
            entry.elapsed_ms = round((time.monotonic() - started_s) * 1000)
            rows = self.recorder.record(entry, record, client.streaming)
            if identity:
                self.conversations.close(identity.call_node)
            self.quotas.close(tenant, slot, sum(map(charged_tokens, rows)), entry.output_tokens)

    async def pass_through(self, client: Client, caller: Caller) -> None:
        """A call with no conversation, so nothing is identified or shaped."""
        entry = _entry(client, caller)
        slot, relay, started_s = 0, None, time.monotonic()
        try:
            slot = await self.quotas.admit(caller.tenant)
            body = await client.read_body(self.settings.max_body_bytes)
            with client:
                call = await self.decoder.passthrough(client.path, body, caller)
                entry.model = call.model
                if slot:
                    # A limit of 0 would be read as none.
                    await self.quotas.reserve(slot, Cost(call.tokens, max_output_tokens=1))
                relay = PassthroughRelay(call, self._passthrough_backend(call), client, self.fleet)
                await relay.deliver()
            entry.outcome = "ok"
        except (Exception, asyncio.CancelledError) as fault:
            await _end_early(fault, entry, client)
        finally:
            entry.elapsed_ms = round((time.monotonic() - started_s) * 1000)
            try:
                if relay:
                    relay.record(entry, self.recorder.meter)
                else:
                    self.recorder.meter.write(entry)
            finally:
                self.quotas.close(caller.tenant, slot, charged_tokens(entry))

    async def count(self, client: Client, caller: Caller) -> None:
        """Tell the prompt's size before caps and cuts. No engine works on it, so it has no ledger row."""
        slot, settings, tenant = 0, self.settings, caller.tenant
        try:
            slot = await self.quotas.admit(tenant)
            body = await client.read_body(settings.max_body_bytes)
            as_sent = await self.decoder.decode(
                "chat", body, client.request_headers, caller, client.translator
            )
            policy = settings.policies[settings.policy_for(tenant, as_sent.model, None)]
            request = self.decoder.scoped(as_sent, caller)
            history = await self.histories.read(tenant, request, self.fleet.models[request.model], policy)
            transcript = history.transcript
            assert transcript and client.translator
            tokens = await in_thread(lambda: transcript.tokens, request.size_bytes)
            await client.send_json(200, msgspec.json.encode(client.translator.count(tokens)))
        except ClientLeft:
            pass
        except Exception as fault:
            await client.send_error(_as_api_error(fault))
        finally:
            self.quotas.close(tenant, slot, 0)

    async def refuse(self, client: Client, caller: Caller, error: ApiError) -> None:
        entry = _entry(client, caller)
        entry.outcome = str(error.code)
        self.recorder.meter.write(entry)
        await client.send_error(error)

    def _backend(self, call: Call, identity: Identity, keys: PrefixKeys) -> Backend:
        if hosted := self.fleet.hosted.get(call.request.model):
            return ProviderBackend(self.upstream.providers, hosted, call, identity.call_node, keys.seed)
        give_way = self.recorder.warmer.give_way
        admitter = Admitter(self.admission, call, identity, keys, give_way)
        return ReplicaBackend(self.fleet, self.upstream, admitter, call)

    def _passthrough_backend(self, call: PassthroughCall) -> PassthroughBackend:
        if hosted := self.fleet.hosted.get(call.model):
            return HostedBackend(self.upstream.providers, hosted, call)
        if call.request.task == "tokenize":
            return TokenizerBackend(self.fleet, self.upstream, call)
        return PoolingBackend(self.fleet, self.upstream, self.admission, call)


def _entry(client: Client, caller: Caller) -> Entry:
    task = PASSTHROUGH_PATHS.get(client.path)
    return Entry(client.request_id, tenant=caller.tenant, key=caller.key_id, task=task)


def _describe(client: Client, call: Call, identity: Identity) -> None:
    headers = client.response_headers
    headers["x-warmline-conversation"] = call.request.name or identity.call_node.conversation
    headers["x-warmline-policy"] = call.policy_name
    if call.request.tools and not call.model.capabilities.shows_tools:
        client.ignored.add("tools")
    client.ignored.update([f"tools.{kind}" for kind in call.request.left_out.hosted_tools])
    if call.model.counter.tokenizer is ESTIMATE:
        headers["x-warmline-token-counts"] = "estimate"


async def _end_early(fault: Exception | asyncio.CancelledError, entry: Entry, client: Client) -> None:
    if isinstance(fault, asyncio.CancelledError):
        # Only the end of a drain cancels a call.
        entry.outcome = "shutting_down"
        raise fault
    if not isinstance(fault, ClientLeft):
        error = _as_api_error(fault)
        entry.outcome = error.code or str(error.status)
        await client.send_error(error)


def _as_api_error(fault: Exception) -> ApiError:
    if isinstance(fault, ApiError):
        return fault
    if isinstance(fault, RecursionError):
        return too_deep()
    log.error("a call failed inside the gateway", exc_info=fault)
    return internal_error()

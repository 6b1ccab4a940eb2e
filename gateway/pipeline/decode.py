"""The first stage: from a body in any API to a request for a served model that can answer it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gateway.config.keys import Caller
from gateway.config.settings import Settings
from gateway.conversation.prefix_keys import link
from gateway.pipeline.call import PassthroughCall
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.chat import ModelSupport
from gateway.protocol.errors import ApiError
from gateway.protocol.hosted_tools import SEARCH_FIELD, without_hosted_tools
from gateway.protocol.message import Message
from gateway.protocol.passthrough import Passthrough, decode_passthrough
from gateway.protocol.reading import read
from gateway.protocol.request import Dialect, Request, SplitBody, decode_request, split_fields
from gateway.protocol.unreadable import FILES, with_notices
from gateway.tasks import in_thread, in_thread_if_long
from gateway.tenants.catalog import model_named, needs_salt
from gateway.tenants.isolation import isolate, isolate_passthrough
from gateway.upstream.fleet import Fleet
from gateway.upstream.model import ServedModel, context_lengths


@dataclass(frozen=True, slots=True)
class Decoder:
    settings: Settings
    secret: bytes
    fleet: Fleet

    async def decode(
        self,
        dialect: Dialect,
        body: bytes,
        headers: Mapping[str, str],
        caller: Caller,
        translator: Translator | None,
    ) -> Request:
        decoded = partial(decode_request, dialect, headers=headers, allowed_fields=self.settings.allow_fields)
        if not translator:
            return self._decode_chat(decoded, body, caller) if dialect == "chat" else decoded(body)
        request = decoded(await translator.chat_body(body, partial(self._support, caller)))
        if front := translator.front_tools:
            fields = {**request.fields, "tools": front}
            request = replace(request, fields=fields, tools=front, callable_tools=request.tools)
        return replace(
            request, translated=True, kept_tools=translator.kept_tools, left_out=translator.left_out
        )

    async def readable(self, request: Request, history: Sequence[Message]) -> Request | None:
        """A chat request with notices for what its model cannot read. None if it needs none.

        It takes the history as it was read, so that a call without media pays for no search.
        """
        unreadable = self.fleet.models[request.model].capabilities.unreadable
        if request.translated or not unreadable:
            return None
        first = len(request.messages) - len(history)
        carriers = [n for n, each in enumerate(history, first) if each.media and each.media & unreadable]
        if not carriers:
            return None

        def noticed() -> Request:
            added = int(request.left_out.has_added_message)
            messages, count = with_notices(request.messages, carriers, unreadable, added)
            fields = {**request.fields, "messages": Raw(msgspec.json.encode(messages))}
            left_out = replace(request.left_out, unreadable_parts=count)
            return replace(request, fields=fields, messages=messages, left_out=left_out)

        return await in_thread(noticed, request.size_bytes)

    def scoped(self, as_sent: Request, caller: Caller, translator: Translator | None = None) -> Request:
        """The request as its tenant may send it, and as its model can take it."""
        request = isolate(as_sent, self.secret, caller)
        request = request.aimed_at(model_named(as_sent.model, self.settings, self.fleet, caller, "generate"))
        if needs_salt(self.settings, caller):
            request = replace(request, salted=True)
        if request.dialect != "chat":
            return request
        model, hosted = self.fleet.models[request.model], self.fleet.hosted.get(request.model)
        provider = hosted.hosting.provider if hosted else None
        # Clients ask for long answers whatever the model, and an engine refuses a limit over its context.
        limit = request.max_output_tokens or 0
        if limit >= model.offered_tokens and limit >= self._engine_context_tokens(request.model):
            request = request.without_output_limit()
        if not translator:
            # OpenAI's chat API has that choice itself.
            return request.with_allowed_tools() if request.tools and provider != "openai" else request
        fields = translator.fitted(request.fields, model.offered_tokens, model.capabilities, provider)
        return replace(request, fields=fields)

    def _decode_chat(
        self, decoded: Callable[[bytes | SplitBody], Request], body: bytes, caller: Caller
    ) -> Request:
        """Hosted tools are looked for only if the request fails without that, so others pay nothing."""
        try:
            request = decoded(body)
            if SEARCH_FIELD not in request.fields:
                return request
        except ApiError as error:
            if error.param != "tools":
                raise
        fields = split_fields(body)
        model = self._model(caller, read(fields["model"], str, "model"))
        is_vllm = model is not None and not model.is_hosted and model.probed_on is not None
        chat, left_out = without_hosted_tools(fields, searches=not is_vllm)
        return replace(decoded(chat), left_out=left_out)

    def _support(self, caller: Caller, name: str) -> ModelSupport:
        if (model := self._model(caller, name)) is None:
            return ModelSupport(unreadable=frozenset())
        # A replica that could not be probed may take images, but hardly a file.
        unreadable = model.capabilities.unreadable | (frozenset() if model.is_hosted else FILES)
        return ModelSupport(unreadable, model.capabilities.takes_later_tools)

    def _model(self, caller: Caller, name: str) -> ServedModel | None:
        """None for one that `scoped` will refuse."""
        may_use = self.settings.tenant(caller.tenant).may_use(name)
        return self.fleet.models.get(self.settings.unaliased(name)) if may_use else None

    def _engine_context_tokens(self, model: str) -> int:
        """It is more than clients are offered if `context_tokens` is set. 0 if no replica states one."""
        listings = [replica.cards for replica in self.fleet.replicas.values()]
        return min(context_lengths(model, listings), default=0)

    async def passthrough(self, path: str, body: bytes, caller: Caller) -> PassthroughCall:
        def read() -> tuple[Passthrough, Mapping[str, Raw], bytes]:
            request = decode_passthrough(path, body, settings.allow_fields)
            key = link(self.secret + f"{tenant} {path}".encode(), body)
            return request, isolate_passthrough(request, self.secret, caller), key

        settings, tenant = self.settings, caller.tenant
        request, fields, key = await in_thread_if_long(read, len(body))
        model = model_named(request.model, settings, self.fleet, caller, request.task)
        if model not in self.fleet.hosted:
            request.check_token_ids()
        tokens = min(request.tokens, request.inputs * self.fleet.models[model].offered_tokens)
        salted, batch = needs_salt(settings, caller), settings.tenant(tenant).batch
        return PassthroughCall(tenant, request, model, fields, salted, batch, tokens, key)

"""The first stage: from a body in any API to a request for a served model that can answer it."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from gateway.config.keys import Caller
from gateway.config.settings import Settings
from gateway.conversation.prefix_keys import link
from gateway.pipeline.call import PassthroughCall
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.passthrough import Passthrough, decode_passthrough
from gateway.protocol.request import Dialect, Request, decode_request
from gateway.tasks import in_thread_if_long
from gateway.tenants.catalog import model_named, needs_salt
from gateway.tenants.isolation import isolate, isolate_passthrough
from gateway.upstream.fleet import Fleet
from gateway.upstream.model import context_lengths


@dataclass(frozen=True, slots=True)
class Decoder:
    settings: Settings
    secret: bytes
    fleet: Fleet

    async def decode(
        self, dialect: Dialect, body: bytes, headers: Mapping[str, str], translator: Translator | None
    ) -> Request:
        chat = await translator.chat_body(body) if translator else body
        request = decode_request(dialect, chat, headers, self.settings.allow_fields)
        if not translator:
            return request
        return replace(request, translated=True, kept_tools=translator.kept_tools)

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
        # OpenAI's chat API has that choice itself.
        if request.tools and (request.translated or provider != "openai"):
            request = request.with_allowed_tools()
        if not translator:
            return request
        fields = translator.fitted(request.fields, model.offered_tokens, model.capabilities, provider)
        return replace(request, fields=fields)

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

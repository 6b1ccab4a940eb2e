"""The first stage: from a body in any API to a chat or completions request for a served model."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.config.keys import Caller
from gateway.config.settings import Settings
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.request import Dialect, Request, decode_request
from gateway.tenants.catalog import model_named, needs_salt
from gateway.tenants.isolation import isolate
from gateway.upstream.fleet import Fleet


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
        """The request as its tenant may send it, and with a translator as its model can take it."""
        request = isolate(as_sent, self.secret, caller)
        request = request.aimed_at(model_named(as_sent.model, self.settings, self.fleet, caller))
        if needs_salt(self.settings, caller):
            request = replace(request, salted=True)
        if not translator:
            return request
        model, hosted = self.fleet.models[request.model], self.fleet.hosted.get(request.model)
        provider = hosted.hosting.provider if hosted else None
        fields = translator.fitted(request.fields, model.offered_tokens, model.capabilities, provider)
        limit = request.max_output_tokens if "max_tokens" in fields else None
        return replace(request, fields=fields, max_output_tokens=limit)

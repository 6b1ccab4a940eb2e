"""The paths that take a prompt."""

from typing import Literal, NamedTuple

from gateway.pipeline.inflight import Hold
from gateway.pipeline.translate.messages import MessagesTranslator
from gateway.pipeline.translate.responses import ResponsesTranslator
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS
from gateway.protocol.request import PATHS, Dialect
from gateway.state.archive import Archive


class Route(NamedTuple):
    # What the engine is sent, and what the client speaks if that is another. None for a passthrough.
    dialect: Dialect | None
    spoken: Literal["responses", "messages"] | None = None
    counts_only: bool = False

    def translator(self, request_id: str, tenant: str, archive: Archive, hold: Hold) -> Translator | None:
        if self.spoken == "responses":
            return ResponsesTranslator(request_id, tenant, self.counts_only, archive, hold)
        return MessagesTranslator(request_id, tenant, self.counts_only) if self.spoken else None


ROUTES = {path: Route(dialect) for dialect, path in PATHS.items()} | {
    "/v1/responses": Route("chat", "responses"),
    "/v1/responses/input_tokens": Route("chat", "responses", counts_only=True),
    "/v1/messages": Route("chat", "messages"),
    "/v1/messages/count_tokens": Route("chat", "messages", counts_only=True),
    **dict.fromkeys(PASSTHROUGH_PATHS, Route(None)),
}

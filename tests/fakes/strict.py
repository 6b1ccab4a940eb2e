"""An OpenAI-compatible server that is not vLLM, and refuses every field that it does not know."""

from aiohttp import web

from tests.fakes.engine import FakeEngine, Refused

_KNOWN = {"model", "messages", "prompt", "tools", "max_tokens", "temperature", "stream", "stream_options"}


class StrictServer(FakeEngine):
    """`strays` holds the path of each request for a route that it lacks."""

    def __init__(self, **options):
        super().__init__(reports_cached=False, **options)
        self.strays = []

    def routes(self):
        return [
            web.get("/v1/models", self._models),
            web.post("/v1/chat/completions", self._call),
            web.route("*", "/{path:.*}", self._stray),
        ]

    async def _stray(self, request):
        self.strays.append(request.path)
        raise web.HTTPNotFound

    async def _models(self, _):
        return web.json_response({"object": "list", "data": [{"id": self.model, "owned_by": "other"}]})

    def _admit(self, body):
        options = body.get("stream_options", {})
        if unknown := sorted(body.keys() - _KNOWN | options.keys() - {"include_usage"}):
            raise Refused(f"Unrecognized request argument: {unknown[0]}", unknown[0])
        return super()._admit(body)

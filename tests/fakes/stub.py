"""An engine that parses no call, so that the worst requests cost it nothing."""

import asyncio

from aiohttp import web

from gateway.upstream.replicas.watchdog import TRIAL_AGENT
from tests.fakes.engine import FakeEngine, event


class Stub(FakeEngine):
    """A prompt with one of these words gets a stream without end. Any other gets a short answer."""

    TICK, WAIT, FLOOD = "tick-tock", "wait-long", "flood-me"

    async def _call(self, request):
        if request.headers.get("user-agent") == TRIAL_AGENT:
            return await super()._call(request)
        body = await request.read()
        for word, chars, pause_s in ((self.TICK, 1, 0.005), (self.WAIT, 1, 600), (self.FLOOD, 4000, 0)):
            if word.encode() in body:
                response = web.StreamResponse(headers={"content-type": "text/event-stream"})
                await response.prepare(request)
                while True:
                    await response.write(
                        event({"choices": [{"index": 0, "delta": {"content": "a" * chars}}]})
                    )
                    await asyncio.sleep(pause_s)
        choice = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

"""A fake engine that certain requests crash or hang, and that can be set up wrongly while it runs."""

import asyncio
import threading

from aiohttp import web

from tests.fakes.engine import FakeEngine, Refused

# In a prompt. The first crashes every engine, and the second hangs on one that `drops`.
POISON, DROPPED = "<<poison>>", "<<dropped>>"


class FaultyEngine(FakeEngine):
    """`POST /faults` sets attributes, for an engine in another process.

    With `loses_core`, a crash is as vLLM's: the server stays, and fails its calls and its health checks.
    """

    def __init__(self, crash_after_s=0.0, loses_core=False, **options):
        super().__init__(**options)
        self.crash_after_s, self.loses_core = crash_after_s, loses_core
        self.crashes, self.parses_tools, self.drops = 0, True, False
        self._stop_lock, self._is_dead, self._answers = threading.Lock(), False, set()

    def routes(self):
        return [*super().routes(), web.post("/faults", self._set_faults)]

    def stop(self):
        with self._stop_lock:
            super().stop()

    def restart(self):
        self._is_dead, self.healthy = False, True
        super().restart()

    def crash(self):
        if not self._is_dead:
            self._is_dead, self.healthy, self.crashes = True, False, self.crashes + 1
            if not self.loses_core:
                threading.Thread(target=self.stop).start()
            for answer in self._answers if self.loses_core else ():
                answer.cancel()

    async def _set_faults(self, request):
        vars(self).update(await request.json())
        return web.Response()

    async def _answer(self, request, call):
        self._answers.add(answer := asyncio.ensure_future(self._work(request, call)))
        try:
            await asyncio.wait([answer])
        finally:
            self._answers.discard(answer)
            answer.cancel()
        if answer.cancelled() and request.writer.output_size:
            request.transport.close()
        if answer.cancelled():
            raise Refused("The engine is dead.", status=500)
        return answer.result()

    async def _work(self, request, call):
        text = str(call.body.get("messages") or call.body.get("prompt"))
        if self._is_dead:
            raise Refused("The engine is dead.", status=500)
        if call.body.get("tools") and not self.parses_tools:
            raise Refused('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser')
        if POISON in text:
            asyncio.get_running_loop().call_later(self.crash_after_s, self.crash)
        if POISON in text or (self.drops and DROPPED in text):
            await asyncio.Event().wait()
        return await super()._answer(request, call)

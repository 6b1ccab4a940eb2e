"""The fake engine as an engine pod's process. At SIGTERM it does as vLLM: it drains, and fails newcomers."""

import argparse
import asyncio
import os
import signal

from aiohttp import web

from tests.fakes.engine import FakeEngine


async def _fail(_):
    return web.json_response({"error": {"message": "shutting down", "code": 500}}, status=500)


async def serve(options):
    engine = FakeEngine(model=options.served_model_name or options.model, token_s=0.02, kv_tokens=2**20)
    engine.api_key = os.environ["VLLM_API_KEY"]
    open_calls, stopping = set(), asyncio.Event()

    @web.middleware
    async def counted(request, handler):
        open_calls.add(task := asyncio.current_task())
        try:
            return await handler(request)
        finally:
            open_calls.discard(task)

    app = web.Application(middlewares=[counted])
    app.add_routes(engine.routes())
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await web.TCPSite(runner, options.host, options.port).start()
    await stopping.wait()
    engine.fault = _fail
    async with asyncio.timeout(options.shutdown_timeout):
        while open_calls:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--served-model-name")
    parser.add_argument("--shutdown-timeout", type=int, default=0)
    asyncio.run(serve(parser.parse_known_args()[0]))

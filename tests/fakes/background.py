"""Servers for tests, each on a loopback socket and a thread of its own."""

import asyncio
import itertools
import os
import random
import socket
import threading
import time
from contextlib import contextmanager, suppress

from aiohttp import web

# Below the range from which the kernel picks, so a port stays free while its server starts or is stopped.
# Each of pytest's workers has a lane of its own.
_LANES = 16
_LANE = (int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1")[2:]) + 1) % _LANES
_PORTS = range(12_000 + _LANE, 32_000, _LANES)
_ports = itertools.cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def free_port():
    for port in itertools.islice(_ports, len(_PORTS)):
        with socket.socket() as sock, suppress(OSError):
            sock.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


class BackgroundServer:
    """Serves `self.routes()`. It can be stopped and started again on the same port."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = None

    def start(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)), daemon=True)
        self._thread.start()
        assert started.wait(30), "the server did not start"
        return self

    def stop(self):
        """Stop at once, cutting open connections as a crash would."""
        if self._thread:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._thread = None

    @contextmanager
    def frozen(self):
        """As a stopped process: connections are accepted and stay open, and nothing is answered."""
        froze, thaw = threading.Event(), threading.Event()
        self._loop.call_soon_threadsafe(lambda: (froze.set(), thaw.wait()))
        froze.wait()
        try:
            yield
        finally:
            thaw.set()

    async def _serve(self, started):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(client_max_size=2**28)
        app.add_routes(self.routes())
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port).start()
        started.set()
        await self._stopping.wait()
        await runner.cleanup()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

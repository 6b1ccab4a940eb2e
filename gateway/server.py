"""Run the gateway as a process."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from gateway.app import Gateway
from gateway.config.reloader import Reloader
from gateway.config.settings import Settings, SettingsError
from gateway.http.connection import Connection
from gateway.http.connection_limiter import ConnectionLimiter
from gateway.http.descriptors import make_room_for, max_connections
from gateway.runtime import tune_interpreter
from gateway.telemetry.logs import configure_logs, flush_logs
from gateway.upstream.tokenizer import NoTokenizer, load_tokenizer

log = logging.getLogger(__name__)

# Longer than clients and balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75
# For the requests that are left after the drain, which carry no inference.
_CLOSE_S = 1
_TICKS_A_SECOND = 10
# Left to itself, the kernel takes megabytes for a reader that has stalled, and hides a slow one's progress.
_UNSENT_BYTES = 131_072


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, gateway: Gateway, settings: Settings, limiter: ConnectionLimiter
    ) -> None:
        super().__init__(config)
        self._gateway, self._settings, self._limiter = gateway, settings, limiter

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            self._limiter.inspect(self.server_state.connections)
        if fault := self._gateway.file_guard.fault:
            log.error("%s, so it is stopping", fault)
            self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open during the drain, so that /ready and /health can be asked."""
        if self._settings.notice_s and not self._gateway.file_guard.fault:
            await self._give_notice()
        drain = asyncio.create_task(self._gateway.drain())
        while not (drain.done() or self.force_exit):
            await asyncio.wait([drain], timeout=0.1)
        await super().shutdown(sockets)
        # uvicorn now raises the signal again, which ends the process with no exit handlers.
        flush_logs()

    async def _give_notice(self) -> None:
        """Balancers hear of a stop late, and move no open connection. So serve on, but close each after use.

        uvicorn's own `timeout_lame_duck` would come after the drain, when calls are already refused.
        """
        state, ends_s = self.server_state, time.monotonic() + self._settings.notice_s
        state.lame_duck = True
        # Their clients may call again at any moment, so closing one from here could fail a call.
        untold = set(state.connections)
        for connection in untold:
            connection.retire(within=self._settings.notice_s)
        while not self.force_exit:
            untold &= state.connections
            if time.monotonic() >= ends_s + (self._settings.drain_s if untold else 0):
                return
            await asyncio.sleep(0.1)


def build_server(gateway: Gateway, settings: Settings) -> uvicorn.Server:
    limiter = ConnectionLimiter(
        max_connections(settings.max_open_requests), settings.max_open_bytes, settings.client_timeout_s
    )
    protocol: Any = partial(Connection, on_open=limiter.make_room)
    config = uvicorn.Config(
        gateway,
        http=protocol,
        backlog=settings.max_open_requests + 128,
        host=settings.host,
        port=settings.port,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_CLOSE_S,
    )
    return _Server(config, gateway, settings, limiter)


def serve(reloader: Reloader) -> None:
    """Serve until SIGINT or SIGTERM. Raises `SettingsError` for a setting that turns out not to work."""
    settings = reloader.at_start
    configure_logs(settings.log_format)
    settings = settings.model_copy(update={"max_open_requests": make_room_for(settings.max_open_requests)})
    try:
        if settings.tokenizer:
            load_tokenizer(settings.tokenizer)
        gateway = Gateway(settings, reloader)
    except NoTokenizer as error:
        raise SettingsError(f"tokenizer: {error}") from None
    ipv6 = ":" in settings.host
    address = f"[{settings.host}]:{settings.port}" if ipv6 else f"{settings.host}:{settings.port}"
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=socket.AF_INET6 if ipv6 else socket.AF_INET
        )
    except OSError as error:
        raise SettingsError(f"host, port: cannot listen on {address}: {error.strerror}") from None
    with suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    log.info("listening on http://%s/v1", address)
    tune_interpreter()
    build_server(gateway, settings).run([listener])
    if gateway.file_guard.fault:
        raise SettingsError(f"data_dir: {gateway.file_guard.fault}. Start it again to use what is there now")

"""Start-up and shutdown. The port opens only once the engine has generated a token."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import ceil

import torch
import uvicorn

from serving.cpu.app import create_app
from serving.cpu.batcher import Batcher
from serving.cpu.engine import Engine
from serving.cpu.metrics import Metrics
from serving.cpu.model import Model, load_model
from serving.cpu.pooler import load_pooler
from serving.cpu.pooling_app import create_pooling_app
from serving.cpu.settings import Settings

log = logging.getLogger(__name__)

# How long aborted calls get to tell their clients, which a forward pass in progress can delay.
_ABORT_GRACE_S = 3


class DrainingServer(uvicorn.Server):
    """After a signal, gives calls `drain_s` to finish and then ends them with the finish reason `abort`."""

    def __init__(self, config: uvicorn.Config, engine: Engine, drain_s: float) -> None:
        config.timeout_graceful_shutdown = ceil(drain_s) + _ABORT_GRACE_S
        super().__init__(config)
        self._engine, self._drain_s = engine, drain_s

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_s, self._engine.abort_all)
        await super().shutdown(sockets)


def _load(settings: Settings) -> tuple[Model, Batcher]:
    model = load_model(settings)
    batcher = Batcher(model, settings)
    batcher.warm_up()
    return model, batcher


def _pooling_server(settings: Settings) -> uvicorn.Server:
    with ThreadPoolExecutor(1) as loader:
        pooler = loader.submit(load_pooler, settings).result()
    log.info("Loaded %s as a pooling model: a context of %d tokens.", settings.model, pooler.context_tokens)
    app = create_pooling_app(settings, pooler, Metrics(replace(settings, enable_prefix_caching=False), 0))
    config = uvicorn.Config(app, settings.host, settings.port, access_log=False, lifespan="off")
    config.timeout_graceful_shutdown = ceil(settings.shutdown_timeout)
    return uvicorn.Server(config)


def create_server(settings: Settings) -> uvicorn.Server:
    if settings.runner == "pooling":
        return _pooling_server(settings)
    # A thread that has run torch keeps its OpenMP workers until it ends. With a second set alive, they
    # sleep between operations, and a token takes 47 ms instead of 27.
    with ThreadPoolExecutor(1) as loader:
        model, batcher = loader.submit(_load, settings).result()
    metrics = Metrics(settings, batcher.cache_blocks)
    engine = Engine(batcher, metrics)
    log.info(
        "Loaded %s in %s: a context of %d tokens, %d tokens of cache, prefix caching %s, %d threads.",
        settings.model,
        model.network.dtype,
        model.prompts.context_tokens,
        batcher.cache_blocks * settings.block_size,
        "on" if settings.enable_prefix_caching else "off",
        torch.get_num_threads(),
    )
    app = create_app(settings, model, engine, metrics)
    config = uvicorn.Config(app, settings.host, settings.port, access_log=False, lifespan="off")
    return DrainingServer(config, engine, settings.shutdown_timeout)

"""A stand-in for vLLM with a real tokenizer, a context and a cache, and no model."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import Thread
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from bench.floor import EndlessCache
from bench.replay.prompts import rendered
from bench.workloads.model import Message, Tool
from gateway.upstream.tokenizer import load_encoder
from serving.ports import LOOPBACK, local_url

MODEL, BLOCK_TOKENS = "stand-in", 32


class Encoder:
    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = tokenizer
        # Each call of a conversation repeats nearly all of the one before.
        self._encode = lru_cache(maxsize=2**12)(load_encoder(tokenizer))

    def ids(self, pieces: Iterable[str]) -> list[int]:
        ids: list[int] = []
        for piece in pieces:
            ids += self._encode(piece)
        return ids


class Arrived(NamedTuple):
    messages: list[Message]
    ids: list[int]
    cached_tokens: int
    salt: str | None


class _Request(msgspec.Struct):
    messages: list[Message]
    tools: list[Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    user: str | None = None


class _Ids(msgspec.Struct):
    tokens: tuple[int, ...]


class StandIn:
    """It answers every call with one word, as a stream."""

    def __init__(
        self, encoder: Encoder, context_tokens: int, model: str = MODEL, rewrites: bool = False
    ) -> None:
        self._encoder, self._context_tokens, self._rewrites = encoder, context_tokens, rewrites
        self.model, self.url, self._answers = model, "", 0
        self.is_healthy, self.health_checks, self.prefilled_tokens = True, 0, 0
        # A date for the template to write, as Llama's does.
        self.today: str | None = None
        # By the request's `user`, for the bench to take.
        self.arrived: dict[str | None, Arrived] = {}
        self._probes: dict[tuple[int, ...], str] = {}
        self.restart()

    def restart(self) -> None:
        self.cache, self._started_s = EndlessCache(BLOCK_TOKENS), time.time()

    @contextmanager
    def serving(self) -> Iterator[str]:
        """On loopback, from a thread. Gives its URL."""
        app = web.Application(client_max_size=2**30)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/chat/completions", self._chat)
        loop, runner = asyncio.new_event_loop(), web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, LOOPBACK, 0).start())
        (thread := Thread(target=loop.run_forever, daemon=True)).start()
        self.url = local_url(LOOPBACK, runner.addresses[0][1])
        try:
            yield self.url
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(runner.cleanup())
            loop.close()

    async def _health(self, _: web.Request) -> web.Response:
        self.health_checks += 1
        return web.Response(status=200 if self.is_healthy else 503)

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self.model, "object": "model", "owned_by": "vllm", "root": self._encoder.tokenizer}
        return _json({"object": "list", "data": [card | {"max_model_len": self._context_tokens}]})

    async def _metrics(self, _: web.Request) -> web.Response:
        cache = f'block_size="{BLOCK_TOKENS}",kv_cache_size_tokens="{2**40}"'
        return web.Response(
            text=f"process_start_time_seconds {self._started_s}\nvllm:cache_config_info{{{cache}}} 1\n"
            f"vllm:generation_tokens_total {self._answers}\n"
        )

    def _pieces(self, request: _Request) -> list[str]:
        variables = ({"Today": self.today} if self.today else {}) | (request.chat_template_kwargs or {})
        return rendered(request.messages, request.tools, variables, self._rewrites)

    async def _tokenize(self, http: web.Request) -> web.Response:
        """The gateway measures the template by this."""
        pieces = self._pieces(msgspec.json.decode(await http.read(), type=_Request))
        ids = self._encoder.ids(pieces)
        self._probes[tuple(ids)] = "".join(pieces)
        return _json({"count": len(ids), "max_model_len": self._context_tokens, "tokens": ids})

    async def _detokenize(self, http: web.Request) -> web.Response:
        """Only of what `/tokenize` gave, which is all that the gateway asks for."""
        text = self._probes.get(msgspec.json.decode(await http.read(), type=_Ids).tokens)
        return web.Response(status=404) if text is None else _json({"prompt": text})

    async def _chat(self, http: web.Request) -> web.Response:
        request = msgspec.json.decode(await http.read(), type=_Request)
        ids = self._encoder.ids(self._pieces(request))
        if (tokens := len(ids)) >= self._context_tokens:
            message = (
                f"This model's maximum context length is {self._context_tokens} tokens. However, you "
                f"requested 0 output tokens and your prompt contains {tokens} input tokens."
            )
            return _json({"error": {"message": message, "type": "BadRequestError", "code": 400}}, 400)
        cached_tokens = tokens - self.cache.prefill(ids, request.cache_salt)
        self.arrived[request.user] = Arrived(request.messages, ids, cached_tokens, request.cache_salt)
        self.prefilled_tokens += tokens - cached_tokens
        self._answers += 1
        return self._stream(tokens, cached_tokens)

    def _stream(self, tokens: int, cached_tokens: int) -> web.Response:
        common = {
            "id": f"chatcmpl-{self._answers:032x}",
            "object": "chat.completion.chunk",
            "created": int(self._started_s),
            "model": self.model,
        }
        choice = {"index": 0, "delta": {"role": "assistant", "content": "Yes"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
        details = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
        chunks = [common | {"choices": [choice]}, common | {"choices": [], "usage": usage | details}]
        events = b"".join(b"data: %s\n\n" % data for data in [*map(msgspec.json.encode, chunks), b"[DONE]"])
        return web.Response(body=events, content_type="text/event-stream")


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")

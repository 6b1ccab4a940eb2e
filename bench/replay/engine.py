"""A stand-in for vLLM with a real tokenizer, a context and a cache, and no model."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from bench.replay.prompts import BLOCK_TOKENS, EndlessCache, rendered
from bench.workloads.model import Message, Tool
from serving.ports import LOOPBACK, local_url

MODEL = "stand-in"


class Prefill(NamedTuple):
    messages: list[Message]
    prompt_tokens: int
    cached_tokens: int


class _Request(msgspec.Struct):
    messages: list[Message]
    tools: list[Tool] | None = None


class StandIn:
    def __init__(self, tokenizer: str, count: Callable[[str], int], context_tokens: int) -> None:
        self._tokenizer, self._count, self._context_tokens = tokenizer, count, context_tokens
        self._cache, self._started_s, self._answers = EndlessCache(count), time.time(), 0
        # The prompts that it took, for the bench to read and clear.
        self.prefills: list[Prefill] = []

    @contextmanager
    def serving(self) -> Iterator[str]:
        """On loopback, from a thread. Gives its URL."""
        app = web.Application(client_max_size=2**30)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/chat/completions", self._chat)
        loop, runner = asyncio.new_event_loop(), web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, LOOPBACK, 0).start())
        (thread := Thread(target=loop.run_forever, daemon=True)).start()
        try:
            yield local_url(LOOPBACK, runner.addresses[0][1])
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(runner.cleanup())
            loop.close()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": self._tokenizer}
        return _json({"object": "list", "data": [card | {"max_model_len": self._context_tokens}]})

    async def _metrics(self, _: web.Request) -> web.Response:
        cache = f'block_size="{BLOCK_TOKENS}",kv_cache_size_tokens="{2**40}"'
        return web.Response(
            text=f"process_start_time_seconds {self._started_s}\nvllm:cache_config_info{{{cache}}} 1\n"
            f"vllm:generation_tokens_total {self._answers}\n"
        )

    async def _tokenize(self, http: web.Request) -> web.Response:
        """The gateway measures the template by this. An id stands for the place of a token in its message."""
        request = msgspec.json.decode(await http.read(), type=_Request)
        pieces = rendered(request.messages, request.tools)
        ids = [hash((piece, place)) % 2**31 for piece in pieces for place in range(self._count(piece))]
        return _json({"count": len(ids), "max_model_len": self._context_tokens, "tokens": ids})

    async def _chat(self, http: web.Request) -> web.Response:
        request = msgspec.json.decode(await http.read(), type=_Request)
        pieces = rendered(request.messages, request.tools)
        if (tokens := sum(map(self._count, pieces))) >= self._context_tokens:
            message = (
                f"This model's maximum context length is {self._context_tokens} tokens. However, you "
                f"requested 0 output tokens and your prompt contains {tokens} input tokens."
            )
            return _json({"error": {"message": message, "type": "BadRequestError", "code": 400}}, 400)
        cached_tokens = self._cache.prefill(pieces)
        self.prefills.append(Prefill(request.messages, tokens, cached_tokens))
        self._answers += 1
        answer = {"role": "assistant", "content": "Yes"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
        return _json(
            {
                "id": f"chatcmpl-{self._answers:032x}",
                "object": "chat.completion",
                "created": int(self._started_s),
                "model": MODEL,
                "choices": [{"index": 0, "message": answer, "logprobs": None, "finish_reason": "stop"}],
                "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}},
            }
        )


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")

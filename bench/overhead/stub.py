"""An engine that answers at once in vLLM's shapes: `python -m bench.overhead.stub PORT MODEL CONTEXT_TOKENS`.

It reads no prompt. The request's `user` tells it what to report and how to pace a stream.
"""

import asyncio
import math
import sys
import time
from itertools import count
from typing import Any, NamedTuple

import msgspec
import uvloop
from aiohttp import web

from serving.ports import LOOPBACK

_KV_TOKENS, _BLOCK_TOKENS = 2**40, 16
# 1,024 dimensions as JSON numbers, which take four times the bytes of base64.
_VECTOR = msgspec.Raw(msgspec.json.encode([math.sin(n) / 32 for n in range(1024)]))


class Hint(NamedTuple):
    prompt_tokens: int
    cached_tokens: int = 0
    chunk_ms: int = 0
    # 1 asks for the messages back, in the answer's `echo`.
    echo: int = 0

    def __str__(self) -> str:
        return "/".join(map(str, self))


class _Request(msgspec.Struct):
    user: str = "1"
    max_tokens: int = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}
    input: list[msgspec.Raw] = []
    messages: msgspec.Raw = msgspec.Raw()


class Stub:
    def __init__(self, model: str, context_tokens: int) -> None:
        self._model, self._context_tokens, self._ids = model, context_tokens, count()
        self._started_s, self._generated = time.time(), 0

    def app(self) -> web.Application:
        app = web.Application(client_max_size=2**30)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/embeddings", self._embed)
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self._model, "object": "model", "owned_by": "vllm", "root": self._model}
        return web.json_response({"object": "list", "data": [card | {"max_model_len": self._context_tokens}]})

    async def _metrics(self, _: web.Request) -> web.Response:
        cache = f'block_size="{_BLOCK_TOKENS}",kv_cache_size_tokens="{_KV_TOKENS}"'
        return web.Response(
            text=f"process_start_time_seconds {self._started_s}\nvllm:cache_config_info{{{cache}}} 1\n"
            f"vllm:generation_tokens_total {self._generated}\n"
        )

    async def _embed(self, http: web.Request) -> web.Response:
        request = msgspec.json.decode(await http.read(), type=_Request)
        tokens = Hint(*map(int, request.user.split("/"))).prompt_tokens
        data = [{"index": n, "object": "embedding", "embedding": _VECTOR} for n in range(len(request.input))]
        head = {"id": f"embd-{next(self._ids):016x}", "object": "list", "model": self._model}
        body = head | {"data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return web.Response(body=msgspec.json.encode(body), content_type="application/json")

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        request = msgspec.json.decode(await http.read(), type=_Request)
        hint, number = Hint(*map(int, request.user.split("/"))), next(self._ids)
        head = {"id": f"chatcmpl-{number:032x}", "created": int(self._started_s), "model": self._model}

        def usage(output_tokens: int) -> dict[str, Any]:
            tokens = {"prompt_tokens": hint.prompt_tokens, "completion_tokens": output_tokens}
            return tokens | {"total_tokens": hint.prompt_tokens + output_tokens}

        whole_usage = usage(request.max_tokens) | {
            "prompt_tokens_details": {"cached_tokens": hint.cached_tokens}
        }
        if not request.stream:
            self._generated += 1
            message = {"role": "assistant", "content": f"This is answer {number}."}
            choices = [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
            body = head | {"object": "chat.completion", "choices": choices, "usage": whole_usage}
            body |= {"echo": request.messages} if hint.echo else {}
            return web.Response(body=msgspec.json.encode(body), content_type="application/json")

        def event(choices: list[Any], **more: Any) -> bytes:
            chunk = head | {"object": "chat.completion.chunk", "choices": choices} | more
            return b"data: %b\n\n" % msgspec.json.encode(chunk)

        await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(http)
        for sent in range(1, request.max_tokens + 1):
            why = "length" if sent == request.max_tokens else None
            choice = {
                "index": 0,
                "delta": {"content": f" word{sent}"},
                "logprobs": None,
                "finish_reason": why,
            }
            running = {"usage": usage(sent)} if request.stream_options.get("continuous_usage_stats") else {}
            await response.write(event([choice], **running))
            self._generated += 1
            await asyncio.sleep(hint.chunk_ms / 1000)
        closing = event([], usage=whole_usage) if request.stream_options.get("include_usage") else b""
        await response.write_eof(closing + b"data: [DONE]\n\n")
        return response


if __name__ == "__main__":
    port, model, context_tokens = sys.argv[1:]
    web.run_app(
        Stub(model, int(context_tokens)).app(),
        host=LOOPBACK,
        port=int(port),
        backlog=4096,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
        loop=uvloop.new_event_loop(),
    )

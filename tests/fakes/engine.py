"""A stand-in for vLLM: a real tokenizer and block cache, no model, and faults on demand."""

import asyncio
import json
import re
import uuid
from collections import deque
from dataclasses import dataclass

from aiohttp import web

from tests.fakes import template
from tests.fakes.background import BackgroundServer
from tests.fakes.blocks import BlockCache
from tests.fakes.metrics import Metrics

# The prefill time that the fake reports. It does not wait for it.
PREFILL_S_PER_TOKEN = 1e-4


@dataclass
class Received:
    body: dict
    headers: dict
    prompt_tokens: int = 0
    cached_tokens: int = 0
    aborted: bool = False


class Refused(Exception):
    def __init__(self, message, param=None, status=400, kind="BadRequestError"):
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def event(data):
    return b"data: " + json.dumps(data, ensure_ascii=False).encode() + b"\n\n"


class FakeEngine(BackgroundServer):
    """`script` holds aiohttp handlers that answer the next calls in the engine's place."""

    def __init__(
        self,
        context_tokens=131_072,
        block_tokens=16,
        caching=True,
        model=template.MODEL,
        root=template.MODEL,
        reply=None,
        token_s=0.0,
    ):
        super().__init__()
        self.context_tokens, self.caching, self.model, self.root = context_tokens, caching, model, root
        self.reply, self.token_s = reply, token_s
        self.cache = BlockCache(block_tokens)
        self.metrics = Metrics(model, block_tokens, caching)
        self.received = []
        self.script = deque()
        self.healthy = True
        self.tokenizes = True
        # Tokens that each message costs in a call and `/tokenize` does not show, as images do.
        self.hidden_message_tokens = 0

    def routes(self):
        return [
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.post("/tokenize", self._tokenize),
            web.post("/v1/chat/completions", self._call),
            web.post("/v1/completions", self._call),
        ]

    async def _health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def _version(self, _):
        return web.json_response({"version": "fake"})

    async def _metrics(self, _):
        return web.Response(text=self.metrics.text())

    async def _models(self, _):
        card = {"id": self.model, "object": "model", "created": 0, "owned_by": "vllm", "root": self.root}
        card |= {"parent": None, "max_model_len": self.context_tokens}
        return web.json_response({"object": "list", "data": [card]})

    async def _tokenize(self, request):
        if not self.tokenizes:
            raise web.HTTPNotFound
        ids = self._prompt_ids(await request.json())
        return web.json_response({"count": len(ids), "tokens": ids, "max_model_len": self.context_tokens})

    async def _call(self, request):
        try:
            call = Received(await request.json(), dict(request.headers))
        except ValueError:
            return web.json_response(
                Refused("1 validation error: bad JSON", kind="Bad Request").body, status=400
            )
        self.received.append(call)
        try:
            with self.metrics.running.track_inprogress():
                return await (self.script.popleft()(request) if self.script else self._answer(request, call))
        except Refused as refusal:
            return web.json_response(refusal.body, status=refusal.status)
        except (asyncio.CancelledError, ConnectionResetError):
            call.aborted = True
            raise asyncio.CancelledError from None

    def _prompt_ids(self, body):
        try:
            if "prompt" in body:
                return template.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
            return template.render(body["messages"], body.get("tools"))
        except (KeyError, TypeError, AttributeError) as error:
            raise Refused(f"1 validation error: {error!r}", kind="Bad Request") from error

    def _admit(self, body):
        """The prompt's ids and the most tokens to generate, or vLLM's refusal."""
        limit = self.context_tokens
        if body.get("model", self.model) != self.model:
            raise Refused(f"The model `{body['model']}` does not exist.", "model", 404, "NotFoundError")
        if body.get("stream_options") and not body.get("stream"):
            raise Refused("Stream options can only be defined when `stream=True`.", "stream_options")
        if (body.get("temperature") or 0) < 0:
            raise Refused("temperature must be non-negative.", "temperature")
        if body.get("cache_salt") is not None and not re.fullmatch(
            r"[^@/\\\0]{1,128}", str(body["cache_salt"])
        ):
            raise Refused("cache_salt must be 1 to 128 plain characters.", "cache_salt")
        name = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
        wanted = 16 if body.get(name) is None else body[name]
        if not isinstance(wanted, int):
            raise Refused(f"1 validation error: {name} must be an integer", name, kind="Bad Request")
        if wanted < 1:
            raise Refused(f"max_tokens must be at least 1, got {wanted}.", "max_tokens")
        if wanted > limit:
            raise Refused(f"{name}={wanted} cannot be greater than max_model_len={limit}.", name)
        ids = self._prompt_ids(body)
        used = len(ids) + self.hidden_message_tokens * len(body.get("messages", ()))
        if used > limit:
            raise Refused(
                f"This model's maximum context length is {limit} tokens. "
                f"However, your prompt contains at least {limit + 1} input tokens.",
                "input_tokens",
            )
        if used == limit:
            raise Refused("max_tokens must be at least 1, got 0.", "max_tokens")
        return ids, min(wanted, limit - used)

    async def _answer(self, request, call):
        body = call.body
        ids, max_tokens = self._admit(body)
        call.prompt_tokens = len(ids)
        call.cached_tokens = self.cache.prefill(ids, body.get("cache_salt")) if self.caching else 0
        self.metrics.prefilled(
            len(ids), call.cached_tokens, (len(ids) - call.cached_tokens) * PREFILL_S_PER_TOKEN
        )
        words = (self.reply or f"Reply {uuid.uuid4().hex[:12]} ends here.").split(" ")
        pieces = [words[0], *(f" {word}" for word in words[1:])]
        if body.get("ignore_eos"):
            pieces += [" more"] * max_tokens
        why = "length" if len(pieces) >= max_tokens else "stop"
        answer = _Answer(call, pieces[:max_tokens], why)
        if body.get("stream"):
            response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await response.prepare(request)
            for chunk in answer.chunks():
                await response.write(event(chunk))
                await asyncio.sleep(self.token_s)
            await response.write(b"data: [DONE]\n\n")
        else:
            await asyncio.sleep(self.token_s * len(answer.pieces))
            response = web.json_response(answer.whole())
        self.metrics.generated.inc(len(answer.pieces) * answer.n)
        self.metrics.finished[why].inc(answer.n)
        return response


class _Answer:
    def __init__(self, call, pieces, why):
        self.call, self.pieces, self.why = call, pieces, why
        self.chat, self.n = "messages" in call.body, call.body.get("n") or 1
        self.frame = {"id": f"cmpl-{uuid.uuid4().hex}", "created": 0, "model": call.body.get("model")}

    def _usage(self, output_tokens, details=True):
        usage = {
            "prompt_tokens": self.call.prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": self.call.prompt_tokens + output_tokens,
        }
        return (
            usage | {"prompt_tokens_details": {"cached_tokens": self.call.cached_tokens}}
            if details
            else usage
        )

    def whole(self):
        text = "".join(self.pieces)
        output = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        return self.frame | {
            "object": "chat.completion" if self.chat else "text_completion",
            "choices": [{"index": index, **output, "finish_reason": self.why} for index in range(self.n)],
            "usage": self._usage(len(self.pieces) * self.n),
        }

    def chunks(self):
        options = self.call.body.get("stream_options") or {}
        running_usage = options.get("include_usage") and options.get("continuous_usage_stats")
        frame = self.frame | {"object": "chat.completion.chunk" if self.chat else "text_completion"}
        outputs = [{"delta": {"content": piece}} if self.chat else {"text": piece} for piece in self.pieces]
        opening = [(0, {"delta": {"role": "assistant", "content": ""}})] if self.chat else []
        for count, output in [*opening, *enumerate(outputs, 1)]:
            for index in range(self.n):
                why = self.why if count == len(outputs) else None
                chunk = frame | {"choices": [{"index": index, **output, "finish_reason": why}]}
                yield chunk | {"usage": self._usage(count, details=not count)} if running_usage else chunk
        if options.get("include_usage"):
            yield frame | {"choices": [], "usage": self._usage(len(outputs) * self.n)}

"""A stand-in for vLLM: a real tokenizer and block cache, no model, and faults on demand."""

import asyncio
import json
import re
import uuid
from collections import deque
from dataclasses import dataclass, field
from datetime import date, timedelta

from aiohttp import web

from gateway.upstream.replicas.watchdog import TRIAL_AGENT
from tests.fakes.answers import Answer
from tests.fakes.background import BackgroundServer
from tests.fakes.blocks import BlockCache
from tests.fakes.metrics import Metrics
from tests.fakes.template import KINDS, MODEL, TemplateError, decode, encode, render

# The prefill time that the fake reports. It does not wait for it.
PREFILL_S_PER_TOKEN = 1e-4


@dataclass
class Received:
    body: dict
    headers: dict
    prompt_tokens: int = 0
    cached_tokens: int = 0
    aborted: bool = False
    created_cache_tokens: int = 0
    rank: int = 0
    prompt_ids: list = field(default_factory=list, repr=False)


class Refused(Exception):
    def __init__(self, message, param=None, status=400, kind="BadRequestError"):
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def day(days_ahead):
    """For an engine's `today`."""
    return (date.today() + timedelta(days_ahead)).strftime("%d %b %Y")


def event(data):
    return b"data: " + json.dumps(data, ensure_ascii=False).encode() + b"\n\n"


def _without_nulls(tool):
    return tool | {"function": {name: value for name, value in tool["function"].items() if value is not None}}


class FakeEngine(BackgroundServer):
    """`script` holds aiohttp handlers that answer the next calls in the engine's place.

    `template` is one of `KINDS`. `reply` is text, an assistant message, or a function from the request's
    body to either. The options are attributes too, and can be changed while the engine runs.
    `kv_tokens` and `ram_tokens` are only reported: the cache never evicts by itself. `disk` is a `BlockCache`
    that outlasts a restart and that engines may share. Each of several `ranks` has a cache of its own.
    """

    def __init__(
        self,
        context_tokens=131_072,
        block_tokens=16,
        caching=True,
        model=MODEL,
        root=MODEL,
        reply=None,
        token_s=0.0,
        template="chatml",
        api_key=None,
        reports_cached=True,
        kv_tokens=2**28,
        ram_tokens=0,
        disk=None,
        ranks=1,
        text_only=False,
    ):
        super().__init__()
        assert template in KINDS, template
        self.template, self.api_key, self.reports_cached = template, api_key, reports_cached
        self.today, self.text_only = day(0), text_only
        self.context_tokens, self.caching, self.model, self.root = context_tokens, caching, model, root
        self.reply, self.token_s = reply, token_s
        self.cache = BlockCache(block_tokens)
        self.ram_tokens, self.disk, self.ranks = ram_tokens, disk, ranks
        self.metrics = Metrics(model, block_tokens, caching, kv_tokens)
        self.received = []
        # The gateway's trial calls. They take nothing from `script`.
        self.trials = []
        # A handler that answers every call in the engine's place, trial calls too.
        self.fault = None
        # The names of LoRA adapters.
        self.adapters = []
        self.script = deque()
        self.healthy = True
        self.tokenizes = True
        self.has_metrics = True
        # As a sliding-window model does by default: reuse a prompt only up to where an earlier one ended.
        self.checkpoints_only = False
        # Tokens that each message costs in a call and `/tokenize` does not show, as images do.
        self.hidden_message_tokens = 0

    def evict(self):
        """Lose the cache and nothing else."""
        self.cache = BlockCache(self.cache.block_tokens)

    def restart(self):
        """Come back on the same port as a new process would."""
        self.stop()
        self.evict()
        self.metrics = self.metrics.of_next_process()
        self.start()

    def routes(self):
        return [
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._guarded(self._models)),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.post("/v1/chat/completions", self._guarded(self._call)),
            web.post("/v1/completions", self._guarded(self._call)),
        ]

    def _guarded(self, handler):
        """As in vLLM, the key guards only the routes under /v1."""

        async def guarded(request):
            if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        return guarded

    async def _health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def _version(self, _):
        return web.json_response({"version": "fake"})

    async def _metrics(self, _):
        if not self.has_metrics:
            raise web.HTTPNotFound
        return web.Response(text=self.metrics.text(self.ranks, self.ram_tokens, bool(self.disk)))

    async def _models(self, _):
        card = {"id": self.model, "object": "model", "created": 0, "owned_by": "vllm", "root": self.root}
        card |= {"parent": None, "max_model_len": self.context_tokens}
        adapters = [
            card | {"id": name, "root": f"/{name}", "parent": self.model, "max_model_len": None}
            for name in self.adapters
        ]
        return web.json_response({"object": "list", "data": [card, *adapters]})

    async def _tokenize(self, request):
        if not self.tokenizes:
            raise web.HTTPNotFound
        try:
            ids = self.prompt_ids(await request.json())
        except Refused as refusal:
            return web.json_response(refusal.body, status=refusal.status)
        return web.json_response({"count": len(ids), "tokens": ids, "max_model_len": self.context_tokens})

    async def _detokenize(self, request):
        if not self.tokenizes:
            raise web.HTTPNotFound
        return web.json_response({"prompt": decode((await request.json())["tokens"])})

    async def _call(self, request):
        try:
            call = Received(await request.json(), dict(request.headers))
        except ValueError:
            return web.json_response(
                Refused("1 validation error: bad JSON", kind="Bad Request").body, status=400
            )
        is_trial = request.headers.get("user-agent") == TRIAL_AGENT
        (self.trials if is_trial else self.received).append(call)
        handler = self.fault or (self.script.popleft() if self.script and not is_trial else None)
        try:
            with self.metrics.running.track_inprogress():
                return await (handler(request) if handler else self._answer(request, call))
        except Refused as refusal:
            return web.json_response(refusal.body, status=refusal.status)
        except (asyncio.CancelledError, ConnectionResetError):
            call.aborted = True
            raise asyncio.CancelledError from None

    def prompt_ids(self, body):
        """What the model would read for a request's body."""
        effort = {"reasoning_effort": body["reasoning_effort"]} if body.get("reasoning_effort") else {}
        opens, continues = body.get("add_generation_prompt", True), body.get("continue_final_message", False)
        if opens and continues:
            raise Refused("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
        try:
            if "prompt" in body:
                return encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
            variables = effort | (body.get("chat_template_kwargs") or {})
            parts = (
                part for m in body["messages"] if isinstance(m.get("content"), list) for part in m["content"]
            )
            if self.text_only and any(part["type"] != "text" for part in parts):
                raise Refused(f"{self.model} is not a multimodal model")
            tools = body.get("tools")
            # As in vLLM, an argument of that name takes the place of the request's tools.
            if "tools" in variables:
                tools = list(map(_without_nulls, variables.pop("tools")))
            return render(body["messages"], tools, self.template, variables, self.today, opens, continues)
        except TemplateError as error:
            raise Refused(str(error)) from error
        except (KeyError, TypeError, AttributeError) as error:
            raise Refused(f"1 validation error: {error!r}", kind="Bad Request") from error

    def _admit(self, body):
        """The prompt's ids and the most tokens to generate, or vLLM's refusal."""
        limit = self.context_tokens
        if body.get("model", self.model) not in (self.model, *self.adapters):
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
        # A chat answer may run to the end of the context. `ignore_eos` would make that slow.
        default = limit if "messages" in body and not body.get("ignore_eos") else 16
        wanted = default if body.get(name) is None else body[name]
        if not isinstance(wanted, int):
            raise Refused(f"1 validation error: {name} must be an integer", name, kind="Bad Request")
        if wanted < 1:
            raise Refused(f"max_tokens must be at least 1, got {wanted}.", "max_tokens")
        if wanted > limit:
            raise Refused(f"{name}={wanted} cannot be greater than max_model_len={limit}.", name)
        ids = self.prompt_ids(body)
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
        call.prompt_ids, call.prompt_tokens = ids, len(ids)
        if self.caching:
            # vLLM rotates the calls that name no rank.
            call.rank = int(request.headers.get("x-data-parallel-rank", len(self.received) % self.ranks))
            if call.rank >= self.ranks:
                raise Refused(f"data_parallel_rank {call.rank} is out of range [0, {self.ranks}).")
            salt = body.get("cache_salt")
            call.cached_tokens = max(
                self.cache.prefill(ids, (salt, call.rank) if call.rank else salt, self.checkpoints_only),
                self.disk.prefill(ids, salt) if self.disk else 0,
            )
            call.created_cache_tokens = len(ids) - len(ids) % self.cache.block_tokens - call.cached_tokens
        self.metrics.prefilled(
            len(ids), call.cached_tokens, (len(ids) - call.cached_tokens) * PREFILL_S_PER_TOKEN
        )
        reply = self.reply(body) if callable(self.reply) else self.reply
        reply = reply or f"Reply {uuid.uuid4().hex[:12]} ends here."
        answer = Answer(call, reply, max_tokens, self.reports_cached)
        if body.get("stream"):
            response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await response.prepare(request)
            for chunk in answer.chunks():
                await response.write(event(chunk))
                await asyncio.sleep(self.token_s)
            await response.write(b"data: [DONE]\n\n")
            self.metrics.generated.inc(len(answer.pieces) * answer.n)
        else:
            for _ in answer.pieces:
                if self.token_s:
                    await asyncio.sleep(self.token_s)
                self.metrics.generated.inc(answer.n)
            response = web.json_response(answer.whole())
        self.metrics.finished["length" if answer.why == "length" else "stop"].inc(answer.n)
        return response

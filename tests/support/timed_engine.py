"""The simulator's engine in real time, behind vLLM's HTTP API. A request's `seed` picks its reply."""

import asyncio
import math
import time
from collections import deque

from aiohttp import web

from bench.floor import block_hashes
from bench.simulate.engine import Engine
from tests.fakes.answers import Answer
from tests.fakes.engine import FakeEngine, event
from tests.fakes.template import decode, encode, render

# As with vLLM's --stream-interval. A chunk for each token would make this machine's CPU the limit.
CHUNK_TOKENS = 16
_UNRECORDED = {"role": "assistant", "content": "No reply is recorded for this seed."}


def recorded_ids(reply):
    """What a model generates for this message, up to its end-of-turn token."""
    return render([reply], add_generation_prompt=False)[len(render([])) : -len(encode("\n"))]


class Progress:
    """How far one request has come."""

    def __init__(self):
        self.tokens = self.cached_tokens = 0
        self._wanted, self._reached = math.inf, asyncio.Event()

    def gained(self, token):
        self.tokens, self.cached_tokens = self.tokens + 1, token.cached_tokens
        if self.tokens >= self._wanted:
            self._reached.set()

    async def reach(self, tokens):
        if self.tokens < tokens:
            self._wanted = tokens
            self._reached.clear()
            await self._reached.wait()


class Pacer:
    """Each step begins when the one before was due, so that a late wake-up delays no later step."""

    def __init__(self, engine):
        self._engine = engine
        self._step = self._timer = None
        self._due_s = 0.0

    def add(self, progress, hashes, prompt_tokens, output_tokens):
        # Or the request would join steps that were over before it came.
        self.catch_up()
        self._engine.add(progress, hashes, prompt_tokens, output_tokens)
        if not self._step:
            self._due_s = time.monotonic()
            self._begin_step()
            self.catch_up()

    def catch_up(self):
        while self._step and self._due_s <= time.monotonic():
            for token in self._step.tokens:
                token.request.gained(token)
            self._begin_step()
        if self._timer:
            self._timer.cancel()
        self._timer = self._step and asyncio.get_running_loop().call_at(self._due_s, self.catch_up)

    def _begin_step(self):
        self._step = self._engine.step() if self._engine.busy else None
        if self._step:
            self._due_s += self._step.duration_s


class PacedAnswer(Answer):
    """A reply in pieces of about `CHUNK_TOKENS`, counted in the tokenizer's tokens."""

    def __init__(self, call, reply, tokens, cut_short):
        super().__init__(call, "", 2, reports_cached=True)
        calls = reply.get("tool_calls") or []
        texts = [reply.get("content") or "", *(each["function"]["arguments"] for each in calls)]
        size = max(1, math.ceil(sum(map(len, texts)) / (tokens // CHUNK_TOKENS + 2)))
        content, *arguments = [[text[at : at + size] for at in range(0, len(text), size)] for text in texts]
        pieces = [{"content": part} for part in content]
        for index, (each, parts) in enumerate(zip(calls, arguments, strict=True)):
            pieces.append(
                {"tool_calls": [each | {"index": index, "function": {"name": each["function"]["name"]}}]}
            )
            pieces += [{"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in parts]
        self.pieces, self.tokens = pieces or self.pieces, tokens
        self.why = "length" if cut_short else "tool_calls" if calls else "stop"

    def tokens_in(self, pieces):
        """The first piece leaves with the first token, and the last with the last."""
        if pieces >= len(self.pieces):
            return self.tokens
        return pieces and 1 + (self.tokens - 1) * (pieces - 1) // (len(self.pieces) - 1)

    def _usage(self, output_tokens, details=True):
        return super()._usage(self.tokens_in(output_tokens), details)


class TimedEngine(FakeEngine):
    """`replies` are by seed. `generate` gives the ids that take the time of one, which is sent whole."""

    def __init__(self, profile, replies=(), generate=recorded_ids):
        # vLLM does not start with a context that its cache cannot hold.
        context_tokens = min(131_072, profile.kv_tokens - profile.block_tokens)
        super().__init__(context_tokens, profile.block_tokens, kv_tokens=profile.kv_tokens)
        self.received = deque(maxlen=0)
        self.engine = engine = Engine(profile)
        self._pacer = Pacer(engine)
        self._replies, self._generate = dict(replies), generate
        self.metrics.running.set_function(lambda: engine.running_calls)
        self.metrics.waiting.set_function(lambda: engine.waiting_calls)
        usage = self.metrics.registry._names_to_collectors["vllm:kv_cache_usage_perc"]
        usage.labels(engine="0", model_name=self.model).set_function(lambda: engine.kv_usage)

    async def _answer(self, request, call):
        ids, max_tokens = self._admit(call.body)
        output = self._generate(reply := self._replies.get(call.body.get("seed"), _UNRECORDED))
        if cut_short := len(output) > max_tokens:
            output = output[:max_tokens]
            reply = {"content": decode(output)}
        call.prompt_tokens, progress = len(ids), Progress()
        hashes = block_hashes(ids + output, self.engine.profile.block_tokens, call.body.get("cache_salt"))
        self._pacer.add(progress, hashes, len(ids), len(output))
        try:
            answer = PacedAnswer(call, reply, len(output), cut_short)
            response = await self._send(request, answer, progress)
        finally:
            self.engine.abort(progress)
        self.metrics.finished["length" if cut_short else "stop"].inc()
        return response

    async def _send(self, request, answer, progress):
        call, arrived_s = answer.call, time.monotonic()
        if streams := call.body.get("stream"):
            response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await response.prepare(request)
        await progress.reach(1)
        call.cached_tokens = progress.cached_tokens
        self.metrics.prefilled(call.prompt_tokens, call.cached_tokens, time.monotonic() - arrived_s)
        # A chat's stream opens with a chunk that holds no piece.
        for pieces, chunk in enumerate(answer.chunks(), not answer.chat):
            await progress.reach(answer.tokens_in(pieces))
            self.metrics.generated.inc(answer.tokens_in(pieces) - answer.tokens_in(max(0, pieces - 1)))
            if streams:
                await response.write(event(chunk))
        if not streams:
            return web.json_response(answer.whole())
        await response.write_eof(b"data: [DONE]\n\n")
        return response

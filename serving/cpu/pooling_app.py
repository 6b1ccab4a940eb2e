"""The routes of a pooling model. As in vLLM, it has only those of its own tasks."""

import asyncio
import base64
import math
import struct
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, Field

from gateway.protocol.model_tasks import TASK_PATHS
from serving.cpu.base_app import base_app, read_body
from serving.cpu.errors import ApiError, unsupported
from serving.cpu.metrics import Metrics
from serving.cpu.pooler import Pooler
from serving.cpu.schema import Body, Text, TokenIds, Tokens
from serving.cpu.settings import Settings

_Texts = str | Annotated[list[str], Field(min_length=1)]
# Each asks for something that only vLLM does.
_UNSUPPORTED = (
    *("dimensions", "messages", "use_activation", "embed_dtype", "endianness", "padding", "truncation_side"),
    *("max_tokens_per_doc", "max_tokens_per_query", "instruction", "task"),
)


class _Pooling(Body):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None


class _Inputs(_Pooling):
    input: _Texts | Annotated[TokenIds | list[TokenIds], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"

    def each(self) -> list[tuple[str, ...] | list[int]]:
        given: Any = self.input
        entries = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        return [(entry,) if isinstance(entry, str) else entry for entry in entries]


class _Pairs(_Pooling):
    queries: _Texts = Field(validation_alias=AliasChoices("query", "queries", "text_1", "data_1"))
    documents: _Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))
    top_n: Annotated[int, Field(ge=0)] = 0

    def each(self) -> list[tuple[str, str]]:
        queries, documents = (
            [each] if isinstance(each, str) else each for each in (self.queries, self.documents)
        )
        if len(queries) not in (1, len(documents)):
            raise ApiError("Give one query, or one for each document.", "queries")
        return list(zip(queries * (len(documents) // len(queries)), documents, strict=True))


class _Routes:
    def __init__(self, settings: Settings, pooler: Pooler, metrics: Metrics) -> None:
        self._name, self._pooler, self._metrics = settings.name, pooler, metrics
        # For the tokenizer too, which keeps its truncation as state. Calls take turns, an input at a time.
        self._thread = ThreadPoolExecutor(1)

    async def outputs(self, request: Request) -> Response:
        body, path = await read_body(request, _Inputs, self._name), request.url.path
        vectors, head = await self._run(request, body, body.each())
        data: list[dict[str, Any]]
        if path == "/classify":
            labels: Any = self._pooler.network.config.id2label or {}
            data = [
                {"label": labels.get(v.index(max(v))), "probs": v, "num_classes": len(v)} for v in vectors
            ]
        else:
            kind, name = ("pooling", "data") if path == "/pooling" else ("embedding", "embedding")
            data = [
                {"object": kind, name: v if body.encoding_format == "float" else _base64(v)} for v in vectors
            ]
        return JSONResponse(head | {"data": [{"index": n, **item} for n, item in enumerate(data)]})

    async def scores(self, request: Request) -> Response:
        body = await read_body(request, _Pairs, self._name)
        pairs = body.each()
        if self._pooler.mode:
            vectors, head = await self._run(request, body, [(text,) for pair in pairs for text in pair])
            scores = list(map(_cosine, vectors[::2], vectors[1::2]))
        else:
            vectors, head = await self._run(request, body, pairs)
            scores = [vector[0] for vector in vectors]
        if request.url.path in TASK_PATHS["score"]:
            data = [{"index": n, "object": "score", "score": score} for n, score in enumerate(scores)]
            return JSONResponse(head | {"data": data})
        best = sorted(range(len(scores)), key=lambda n: -scores[n])[: body.top_n or None]
        results = [
            {"index": n, "document": {"text": pairs[n][1]}, "relevance_score": scores[n]} for n in best
        ]
        return JSONResponse(head | {"results": results})

    async def tokenize(self, request: Request) -> Response:
        body, tokenizer = await read_body(request, Text, self._name), self._pooler.tokenizer
        options = {"add_special_tokens": body.add_special_tokens, "verbose": False}
        ids = await asyncio.wrap_future(self._thread.submit(tokenizer.encode, body.prompt, **options))
        return JSONResponse({"count": len(ids), "tokens": ids, "max_model_len": self._pooler.context_tokens})

    async def detokenize(self, request: Request) -> Response:
        self._pooler.check_ids(ids := (await read_body(request, Tokens, self._name)).tokens)
        text = await asyncio.wrap_future(self._thread.submit(self._pooler.tokenizer.decode, ids))
        return JSONResponse({"prompt": text})

    async def _run(
        self, request: Request, body: _Pooling, inputs: Sequence[tuple[str, ...] | list[int]]
    ) -> tuple[list[list[float]], dict[str, Any]]:
        """The outputs, and the reply's other fields."""
        for name in _UNSUPPORTED:
            if (body.model_extra or {}).get(name) is not None:
                raise unsupported(name)
        pooler, submit, vectors = self._pooler, self._thread.submit, []
        limit = body.truncate_prompt_tokens
        encoded = await asyncio.wrap_future(submit(lambda: [pooler.encode(each, limit) for each in inputs]))
        with self._metrics.running.track_inprogress():
            for each in encoded:
                if await request.is_disconnected():
                    raise ApiError("The client left.")
                started_s = time.monotonic()
                vectors.append(await asyncio.wrap_future(submit(pooler.run, each)))
                self._metrics.prefilled(len(each["input_ids"]), 0, 0, time.monotonic() - started_s)
        tokens = sum(len(each["input_ids"]) for each in encoded)
        head = {"id": f"pool-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
        return vectors, head | {
            "model": self._name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def create_pooling_app(settings: Settings, pooler: Pooler, metrics: Metrics) -> FastAPI:
    app, routes = (
        base_app(settings, pooler.context_tokens, metrics, lambda: True),
        _Routes(settings, pooler, metrics),
    )
    handlers = {"/tokenize": routes.tokenize, "/detokenize": routes.detokenize, "/pooling": routes.outputs}
    handlers["/v1/embeddings" if pooler.mode else "/classify"] = routes.outputs
    if pooler.mode or pooler.network.config.num_labels == 1:
        handlers |= dict.fromkeys(TASK_PATHS["rerank"] + TASK_PATHS["score"], routes.scores)
    for path, handler in handlers.items():
        app.post(path)(handler)
    return app


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _cosine(one: list[float], other: list[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=True)) / (math.hypot(*one) * math.hypot(*other) or 1)

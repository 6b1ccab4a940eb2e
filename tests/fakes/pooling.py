"""A stand-in for vLLM with a pooling model. Each word is a token, and a vector depends only on its text."""

import json
import struct
from zlib import crc32

from aiohttp import web

from gateway.protocol.model_tasks import TASK_PATHS
from tests.fakes.engine import Refused
from tests.fakes.faulty import POISON, FaultyEngine

POOLING_MODEL = "embedder"
_BODIES = {
    "/v1/embeddings /classify /pooling": {"input": ["a harbour", "a port"]},
    "/v2/embed": {"texts": ["a harbour", "a port"]},
    "/v1/rerank /v2/rerank /rerank": {"query": "harbour", "documents": ["port", "field"]},
    "/score /v1/score": {"queries": "harbour", "documents": ["port", "field"]},
    "/tokenize": {"prompt": "a harbour"},
    "/detokenize": {"tokens": [81, 3568]},
}
# A good request for each path. The model reads four tokens for each that runs it.
REQUESTS = {
    path: {"model": POOLING_MODEL, **body} for paths, body in _BODIES.items() for path in paths.split()
}


class FakePoolingEngine(FaultyEngine):
    """It has only the routes of its `tasks`, and like an encoder reports a cache of one block."""

    def __init__(self, tasks=("embed", "rerank", "score", "classify", "pooling"), dimensions=4, **options):
        super().__init__(**{"model": POOLING_MODEL, "context_tokens": 256, "kv_tokens": 16} | options)
        self.tasks, self.dimensions, self.weights = tasks, dimensions, 0

    def routes(self):
        shared = [route for route in super().routes() if "completions" not in route.path]
        paths = [path for task in self.tasks for path in TASK_PATHS[task]]
        return [*shared, *(web.post(path, self._guarded(self._call)) for path in paths)]

    def vector(self, text):
        return [crc32(f"{n} {text}".encode(), self.weights) / 2**31 - 1 for n in range(self.dimensions)]

    async def _work(self, request, call):
        body = call.body
        if POISON in str(body):
            return await super()._work(request, type(call)({"prompt": POISON}, {}))
        if self._is_dead:
            raise Refused("The engine is dead.", status=500)
        texts = body.get("input") or body.get("texts") or body.get("documents")
        if not texts or None in body.values():
            raise Refused("1 validation error", kind="Bad Request")
        texts, query = [texts] if isinstance(texts, str) else texts, body.get("query") or body.get("queries")
        sizes = [len(f"{query or ''} {text}".split()) for text in texts]
        if max(sizes) > self.context_tokens and "truncate_prompt_tokens" not in body:
            raise Refused(f"This model's maximum context length is {self.context_tokens} tokens.")
        tokens = sum(min(size, self.context_tokens) for size in sizes)
        self.metrics.prefilled(tokens, 0, 0)
        head, usage = {"id": "pool-1", "model": self.model}, {"usage": {"prompt_tokens": tokens}}
        vectors = list(map(self.vector, texts))
        if request.path == "/v2/embed":
            meta = {"billed_units": {"input_tokens": tokens, "image_tokens": 0}}
            return web.json_response({"embeddings": {"float": vectors}, "texts": texts, "meta": meta})
        if "query" in body:
            results = [
                {"index": n, "document": {"text": text}, "relevance_score": vectors[n][0]}
                for n, text in enumerate(texts)
            ]
            return web.json_response(head | usage | {"results": results})
        if body.get("encoding_format") == "bytes":
            shapes = [{"index": n, "shape": [self.dimensions]} for n in range(len(texts))]
            packed = b"".join(struct.pack(f"{self.dimensions}f", *vector) for vector in vectors)
            return web.Response(
                body=packed, headers={"metadata": json.dumps(head | {"data": shapes} | usage)}
            )
        name = {"/v1/embeddings": "embedding", "/classify": "probs"}.get(request.path, "data")
        data = [{"index": n, name: vector} for n, vector in enumerate(vectors)]
        return web.json_response(head | {"data": data} | usage)

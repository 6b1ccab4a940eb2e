"""The routes: the part of vLLM's API that the gateway uses."""

import time
from asyncio import to_thread
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from serving.cpu.calls import plan_choices, respond
from serving.cpu.engine import Engine
from serving.cpu.errors import ApiError, invalid_body, unknown_model
from serving.cpu.metrics import Metrics
from serving.cpu.model import Model
from serving.cpu.replies import ChatReply, CompletionReply
from serving.cpu.schema import Body, Chat, ChatRequest, CompletionRequest, Text, Tokens
from serving.cpu.settings import Settings

AnyBody = TypeVar("AnyBody", bound=Body)


def create_app(settings: Settings, model: Model, engine: Engine, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None)
    prompts = model.prompts
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmline",
        "root": settings.model,
        "parent": None,
        "max_model_len": prompts.context_tokens,
    }

    async def read(request: Request, schema: type[AnyBody]) -> AnyBody:
        # Pydantic's parser refuses lone surrogates and endless nesting, which `json` would let through.
        try:
            body = schema.model_validate_json(await request.body())
        except ValidationError as error:
            raise invalid_body(error) from error
        except ClientDisconnect as error:
            raise ApiError("The client left before the body was complete.") from error
        if body.model and body.model != settings.name:
            raise unknown_model(body.model, settings.name)
        return body

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.body, error.status)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if engine.healthy else 503)

    @app.get("/version")
    async def engine_version() -> dict[str, str]:
        return {"version": f"{version('warmline')}+cpu"}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body: Chat | Text
        if "messages" in ((await read(request, Body)).model_extra or {}):
            body = await read(request, Chat)
            text = await to_thread(prompts.render, body)
        else:
            body = await read(request, Text)
            text = body.prompt
        ids = await to_thread(prompts.encode, text, body.add_special_tokens)
        return JSONResponse({"count": len(ids), "tokens": ids, "max_model_len": prompts.context_tokens})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read(request, Tokens)
        text = await to_thread(prompts.codec.decode, body.tokens, skip_special_tokens=False)
        return JSONResponse({"prompt": text})

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, ChatRequest)
        body.check()
        ids = await to_thread(lambda: prompts.admit(prompts.render(body), body.add_special_tokens))
        reply = ChatReply(body, settings.name, len(ids))
        return await respond(request, engine, plan_choices(body, [ids], model), reply, bool(body.stream))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read(request, CompletionRequest)
        body.check()
        batch = await to_thread(lambda: [prompts.admit(p, body.add_special_tokens) for p in body.prompts()])
        reply = CompletionReply(body, settings.name, sum(map(len, batch)))
        return await respond(request, engine, plan_choices(body, batch, model), reply, bool(body.stream))

    return app

"""The routes of a model that generates: the part of vLLM's API that the gateway uses."""

from asyncio import to_thread

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from serving.cpu.base_app import AnyBody, base_app, read_body
from serving.cpu.calls import plan_choices, respond
from serving.cpu.engine import Engine
from serving.cpu.metrics import Metrics
from serving.cpu.model import Model
from serving.cpu.replies import ChatReply, CompletionReply
from serving.cpu.schema import Body, Chat, ChatRequest, CompletionRequest, Text, Tokens
from serving.cpu.settings import Settings


def create_app(settings: Settings, model: Model, engine: Engine, metrics: Metrics) -> FastAPI:
    prompts = model.prompts
    app = base_app(settings, prompts.context_tokens, metrics, lambda: engine.healthy)

    async def read(request: Request, schema: type[AnyBody]) -> AnyBody:
        return await read_body(request, schema, settings.name)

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

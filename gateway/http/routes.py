"""The routes that carry no inference."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from gateway.config.keys import Caller
from gateway.config.live import LiveSettings
from gateway.http.paths import ROUTES
from gateway.protocol.errors import ApiError, ClientLeft, internal_error, too_deep
from gateway.protocol.model_tasks import ANY_TASK, TASK_PATHS, in_order
from gateway.tenants.catalog import model_named, usable_names
from gateway.upstream.fleet import Fleet
from gateway.upstream.model import ServedModel


def _is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers


def _card(name: str, model: ServedModel, request: Request) -> dict[str, object]:
    card: dict[str, object] = {
        "id": name,
        "object": "model",
        "created": model.created_s,
        "owned_by": "warmline",
        "max_model_len": model.offered_tokens,
    }
    if model.tasks != ANY_TASK:
        card["tasks"] = in_order(model.tasks)
    if _is_anthropic(request):
        card |= {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(model.created_s, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": model.offered_tokens,
        }
    return card


def _error_response(request: Request, error: ApiError) -> Response:
    body = error.body_for(request.scope["path"], request.headers)
    return Response(body, error.status, error.headers, "application/json")


def add_routes(
    app: FastAPI,
    live: LiveSettings,
    fleet: Fleet,
    scrape: Callable[[], Awaitable[CollectorRegistry]],
    stopping: asyncio.Event,
) -> None:
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready(request: Request) -> Response:
        usable = {url for name in fleet.models for url in fleet.replicas_for(name, task=None)}
        # A rollout asks about replicas alone, or a new gateway would get calls before it knows any.
        serves_hosted = fleet.hosted and request.query_params.get("of") != "replicas"
        is_ready = bool(usable or serves_hosted) and not stopping.is_set()
        state: dict[str, object] = {"ready": is_ready, "replicas_up": len(usable)}
        caller: Caller | None = request.user
        if caller and caller.admin:
            state["replicas"] = [{"url": url, "up": url in usable} for url in fleet.replicas]
            state["models"] = [
                {
                    "id": name,
                    "context_tokens": m.counter.context_tokens,
                    "tokenizer": m.counter.tokenizer.name,
                }
                for name, m in fleet.models.items()
            ]
        return JSONResponse(state, 200 if is_ready else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        # Thousands of series take long enough to stall streams.
        page = await asyncio.to_thread(encode, await scrape())
        return Response(page, headers={"content-type": content_type})

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, object]:
        settings = live.current
        fleet.require_models(settings)
        names, usable = fleet.names(settings), usable_names(settings, fleet, request.user, "generate")
        # Pooling models come last, as many clients chat with the first. Anthropic's API has no use for them.
        if not _is_anthropic(request):
            usable = list(dict.fromkeys(usable + usable_names(settings, fleet, request.user)))
        cards = [_card(name, fleet.models[names[name]], request) for name in usable]
        listing: dict[str, object] = {"object": "list", "data": cards}
        if _is_anthropic(request):
            first, last = (usable[0], usable[-1]) if usable else (None, None)
            listing |= {"has_more": False, "first_id": first, "last_id": last}
        return listing

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> dict[str, object]:
        return _card(name, fleet.models[model_named(name, live.current, fleet, request.user)], request)

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return _error_response(request, error)

    @app.exception_handler(RecursionError)
    async def nested(request: Request, _: RecursionError) -> Response:
        return _error_response(request, too_deep())

    @app.exception_handler(ClientLeft)
    async def left(request: Request, _: ClientLeft) -> Response:
        return Response(status_code=400)

    @app.exception_handler(Exception)
    async def failed(request: Request, _: Exception) -> Response:
        # The framework raises it again, and the server logs it.
        return _error_response(request, internal_error())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if path in ROUTES:
            return _error_response(request, ApiError(405, f"{path} takes POST.", headers={"allow": "POST"}))
        own = [path for path, route in ROUTES.items() if route.dialect and not route.counts_only]
        paths = ", ".join(dict.fromkeys(own + [paths[0] for paths in TASK_PATHS.values()]))
        message = f"No route for {request.method} {path}. The API has {paths} and /v1/models."
        return _error_response(request, ApiError(error.status_code, message, headers=error.headers))

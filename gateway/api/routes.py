"""The routes that carry no inference."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from gateway.api.errors import ApiError
from gateway.api.request import PATHS
from gateway.replicas.fleet import Fleet
from gateway.replicas.model import ServedModel


def _card(name: str, model: ServedModel) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": model.created_s,
        "owned_by": "warmline",
        "max_model_len": model.counter.context_tokens,
    }


def _error_response(error: ApiError) -> Response:
    return Response(error.body(), error.status, error.headers, "application/json")


def add_routes(app: FastAPI, fleet: Fleet) -> None:
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Response:
        usable = {url for name in fleet.models for url in fleet.replicas_for(name)}
        state = {
            "ready": bool(usable),
            "replicas": [{"url": url, "up": url in usable} for url in fleet.replicas],
            "models": [
                {
                    "id": name,
                    "context_tokens": m.counter.context_tokens,
                    "tokenizer": m.counter.tokenizer.name,
                }
                for name, m in fleet.models.items()
            ],
        }
        return JSONResponse(state, 200 if usable else 503)

    @app.get("/v1/models")
    async def models() -> dict[str, object]:
        fleet.require_models()
        return {"object": "list", "data": [_card(name, model) for name, model in fleet.models.items()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, object]:
        return _card(name, fleet.model(name))

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return _error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if path in PATHS.values():
            return _error_response(ApiError(405, f"{path} takes POST.", headers={"allow": "POST"}))
        message = (
            f"No route for {request.method} {path}. The API has {', '.join(PATHS.values())} and /v1/models."
        )
        return _error_response(ApiError(error.status_code, message, headers=error.headers))

"""The routes that every model has, and the reading of a body."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from serving.cpu.errors import ApiError, invalid_body, unknown_model
from serving.cpu.metrics import Metrics
from serving.cpu.schema import Body
from serving.cpu.settings import Settings

AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, schema: type[AnyBody], model_name: str) -> AnyBody:
    # Pydantic's parser refuses lone surrogates and endless nesting, which `json` would let through.
    try:
        body = schema.model_validate_json(await request.body())
    except ValidationError as error:
        raise invalid_body(error) from error
    except ClientDisconnect as error:
        raise ApiError("The client left before the body was complete.") from error
    if body.model and body.model != model_name:
        raise unknown_model(body.model, model_name)
    return body


def base_app(
    settings: Settings, context_tokens: int, metrics: Metrics, is_healthy: Callable[[], bool]
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmline",
        "root": settings.model,
        "parent": None,
        "max_model_len": context_tokens,
    }

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.body, error.status)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if is_healthy() else 503)

    @app.get("/version")
    async def engine_version() -> dict[str, str]:
        return {"version": f"{version('warmline')}+cpu"}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    return app

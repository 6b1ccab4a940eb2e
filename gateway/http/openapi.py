"""Serve the API's description. It is written by hand, since inference goes around the framework."""

from functools import cache
from pathlib import Path

import msgspec
from fastapi import FastAPI, Response
from ruamel.yaml import YAML


@cache
def description() -> bytes:
    """The same for every gateway and caller, so it tells nothing of models, replicas or tenants."""
    return msgspec.json.encode(YAML(typ="safe", pure=True).load(Path(__file__).with_suffix(".yaml")))


def add_description_route(app: FastAPI) -> None:
    # Not `async`, so that the first reading happens in a thread.
    @app.get("/openapi.json")
    def describe() -> Response:
        return Response(description(), media_type="application/json")

"""The console's files, and the fleet's state. The authenticator lets only admin keys reach these paths."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from gateway.cluster.admission import Admission
from gateway.http.admin import PRIVATE_HEADERS
from gateway.http.console.fleet import fleet_report
from gateway.upstream.fleet import Fleet

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
    # With no policy to make trusted types, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {**PRIVATE_HEADERS, "content-security-policy": _POLICY, "referrer-policy": "no-referrer"}


def add_console_routes(app: FastAPI, fleet: Fleet, admission: Admission) -> None:
    files = {
        path.name: (path.read_bytes(), _TYPES[path.suffix])
        for path in _STATIC.iterdir()
        if path.suffix in _TYPES
    }
    page, _ = files.pop("index.html")

    @app.api_route("/console", methods=["GET", "HEAD"])
    async def console() -> Response:
        return Response(page, headers=_HEADERS, media_type="text/html")

    @app.get("/console/{name}")
    async def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        body, media_type = files[name]
        return Response(body, headers=_HEADERS, media_type=media_type)

    @app.get("/admin/fleet")
    async def replicas() -> Response:
        return JSONResponse(await fleet_report(fleet, admission), headers=_HEADERS)

"""The ledger's reports as JSON. The authenticator lets only admin keys reach these paths."""

import logging
import threading
from collections.abc import Callable

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import SQLAlchemyError

from gateway.ledger.reports import questions
from gateway.ledger.reports.explain import BadQuery, NotFound
from gateway.ledger.write.ledger import Ledger
from gateway.protocol.errors import ApiError
from gateway.store.errors import reason

log = logging.getLogger(__name__)

PRIVATE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
# Reports share the database's connections with the request path, and must leave it some.
_MAX_QUERIES = 4
FLUSH_TIMEOUT_S = 0.5


def add_admin_routes(app: FastAPI, ledger: Ledger) -> None:
    slots = threading.Semaphore(_MAX_QUERIES)

    def answer(name: str, parameters: dict[str, str]) -> Response:
        if name == "transcript":
            lines = questions.transcript(ledger.database, parameters)
            return StreamingResponse(lines, headers=PRIVATE_HEADERS, media_type="application/x-ndjson")
        report = questions.report(ledger.database, name, parameters)
        return Response(msgspec.json.encode(report), headers=PRIVATE_HEADERS, media_type="application/json")

    def route(name: str) -> Callable[[Request], Response]:
        # Not `async`, so that the framework runs it in a thread.
        def endpoint(request: Request) -> Response:
            # So that a report holds the call that has just been answered.
            ledger.flush(FLUSH_TIMEOUT_S)
            try:
                with slots:
                    return answer(name, dict(request.query_params))
            except BadQuery as fault:
                error = ApiError(400, str(fault), code="invalid_value")
            except NotFound as fault:
                error = ApiError(404, str(fault), code="not_found")
            except SQLAlchemyError as fault:
                log.warning("a report failed: %s", reason(fault))
                error = ApiError(503, f"The ledger cannot be read: {reason(fault)}", code="store_unavailable")
            return Response(error.body(), error.status, PRIVATE_HEADERS, "application/json")

        return endpoint

    for name in (*questions.REPORTS, "transcript"):
        app.add_api_route(f"/admin/{name}", route(name))

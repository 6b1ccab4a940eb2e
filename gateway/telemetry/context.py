"""The request that the running task serves. Tasks and threads that it starts inherit it."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

_MAX_ID_CHARS = 128


class RequestContext(NamedTuple):
    request_id: str
    client_request_id: str | None
    path: str
    trace_headers: Mapping[str, str]


current_request: ContextVar[RequestContext | None] = ContextVar("current_request", default=None)


def enter_request(request_id: str, path: str, headers: Mapping[str, str]) -> None:
    """Never undone: each request has its own task, and the server logs an escaped error from within it."""
    given = headers.get("x-request-id") or headers.get("x-client-request-id")
    trace_headers = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
    current_request.set(RequestContext(request_id, given and given[:_MAX_ID_CHARS], path, trace_headers))

"""A client's connection, with the limits that uvicorn lacks: on a request's head, and on slow clients.

No request has a timer. Each connection is inspected once a second.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from gateway.pipeline.body import BODY_FAULT
from gateway.pipeline.client import ON_DISCONNECT
from gateway.protocol.errors import ApiError

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 65_536
MIN_BYTES_PER_S = 8192
MAX_PIPELINED = 16
# Closing a socket with unread input resets it, and the client may then never see its refusal.
_LINGER_S = 2.0
_NOT_HTTP = "The request is not valid HTTP/1.1."
_HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES:,} bytes."


class _Corked:
    """Holds a response's head until its body begins, so that the two take one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.close, self.is_closing, self._transport = transport.close, transport.is_closing, transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
        else:
            self.write = self._transport.write  # type: ignore[method-assign]
            self.write(self._head + data)


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, on_open: Callable[[set[Any]], None], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._on_open = on_open
        # When it was opened, or its latest request's head was whole.
        self.active_s = time.monotonic()
        # Bytes since the last that were a body's: a head, or a chunk's framing, or trailers.
        self._framing_bytes = 0
        self._body_bytes = self.unsent_bytes = 0
        self._is_mid_request = self._is_refused = False
        # By when the client must send more, and read more. None while it owes nothing.
        self._send_by_s: float | None = None
        self._read_by_s: float | None = None
        # With pipelining, the requests before `cycle`, which uvicorn does not tell of a disconnect.
        self._earlier: list[RequestResponseCycle] = []

    @property
    def is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._on_open(self.connections)

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in [*self._earlier, self.cycle] if self.cycle else ():
            cycle.disconnected = True
            cycle.message_event.set()
            scope = cast(dict[str, Any], cycle.scope)
            interrupt, scope[ON_DISCONNECT] = scope.get(ON_DISCONNECT), None
            if interrupt:
                interrupt()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        self._framing_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(ApiError(400, _NOT_HTTP, code="invalid_http"))
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse(ApiError(431, _HEAD_TOO_LARGE, code="request_too_large"))

    def on_headers_complete(self) -> None:
        if self._framing_bytes > MAX_HEAD_BYTES and self._head_bytes() > MAX_HEAD_BYTES:
            self._refuse(ApiError(431, _HEAD_TOO_LARGE, code="request_too_large"))
        elif len(self.pipeline) >= MAX_PIPELINED:
            self._is_refused = True
            self.transport.abort()
        if self._is_refused:
            raise ConnectionAbortedError  # The only way to stop the parser.
        if self.parser.should_upgrade():
            return
        if self.is_serving:
            self._earlier = [cycle for cycle in (*self._earlier, self.cycle) if not cycle.response_complete]
        super().on_headers_complete()
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            self.cycle.transport = cast(asyncio.Transport, _Corked(self.transport))
        self.active_s, self._send_by_s = time.monotonic(), None
        self._framing_bytes, self._is_mid_request = 0, True

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_mid_request:
            self._framing_bytes, self._is_mid_request, self._send_by_s = 0, False, None
            super().on_message_complete()
            # Only a connection that is read shows that its client has left.
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._read_by_s = None
        super().resume_writing()

    def inspect(self, now_s: float, timeout_s: float) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes:
            self._read_by_s = None
        elif self._read_by_s is None or unsent_bytes < self.unsent_bytes:
            self._read_by_s = now_s + timeout_s
        elif now_s >= self._read_by_s:
            log.info("dropped a client that read nothing for %g s", timeout_s)
            return self.transport.abort()
        self.unsent_bytes, earned_s, self._body_bytes = unsent_bytes, self._body_bytes / MIN_BYTES_PER_S, 0
        if not self._owes_bytes():
            self._send_by_s = None
        elif self._send_by_s is None:
            self._send_by_s = now_s + timeout_s
        else:
            # The rest of a body that was refused earns no time.
            self._send_by_s = min(now_s + timeout_s, self._send_by_s + (earned_s if self.is_serving else 0))
            if now_s >= self._send_by_s:
                self._time_out(timeout_s)
        return None

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser skips the body after an offer of HTTP/2, so read the head anew without the offer."""
        if (method := self.parser.get_method()) == b"CONNECT":
            self._refuse(ApiError(400, _NOT_HTTP, code="invalid_http"))
            return
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser, self._framing_bytes = httptools.HttpRequestParser(self), 0
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _owes_bytes(self) -> bool:
        if not self.is_serving:
            # Between requests uvicorn keeps the time, but only until the next byte.
            return self.timeout_keep_alive_task is None or self._has_begun_head()
        is_held_up = self.flow.read_paused or self.cycle.waiting_for_100_continue or bool(self.pipeline)
        return self._is_mid_request and not is_held_up

    def _time_out(self, timeout_s: float) -> None:
        if self.is_serving:
            message = (
                f"The body stopped for {timeout_s:g} s, or came at under {MIN_BYTES_PER_S:,} bytes a second."
            )
            self._fail_body(ApiError(408, message, code="request_timeout"))
        elif self._has_begun_head() and not self._is_refused:
            message = f"The request's headers did not arrive within {timeout_s:g} s."
            self._refuse(ApiError(408, message, code="request_timeout"))
        else:
            self.transport.close()

    def _has_begun_head(self) -> bool:
        return self.scope is not None and (self.cycle is None or self.cycle.scope is not self.scope)

    def _head_bytes(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + len(": \r\n") for name, value in self.headers)

    def _fail_body(self, error: ApiError) -> None:
        """The application has the request, so it gives the answer and writes the ledger's row."""
        cast(dict[str, Any], self.cycle.scope)[BODY_FAULT] = error
        self.cycle.keep_alive = False
        self.cycle.message_event.set()

    def _refuse(self, error: ApiError) -> None:
        """Refuse the request that is coming in, and read no other."""
        was_refused, self._is_refused = self._is_refused, True
        if was_refused or self.transport.is_closing():
            return
        if self.is_serving and self._is_mid_request:
            self._fail_body(error)
            return
        if self.is_serving or self._is_mid_request:
            # Another answer is under way, or has been given.
            self.transport.close()
            return
        path = self.url[:100].decode("latin-1") if self._has_begun_head() else ""
        body = error.body_for(path, {name.decode("latin-1"): "" for name, _ in self.headers or ()})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(
            body
        )
        self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.write_eof()
        self.url, self._send_by_s = b"", time.monotonic() + _LINGER_S
        if self.headers:
            self.headers.clear()

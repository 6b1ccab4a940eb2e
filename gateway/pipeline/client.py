"""The client's end of one call, over raw ASGI."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from gateway.pipeline.body import read_body
from gateway.pipeline.inflight import Hold
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.error_page import PAGE_HEADERS, error_page, wants_page
from gateway.protocol.errors import ApiError, ClientLeft
from gateway.protocol.sse import encode_event

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}
# The key in a scope of what the connection calls when it is lost. It then leaves None there.
ON_DISCONNECT = "warmline.on_disconnect"
# The longest silence of a stream. It is well within the minute after which proxies commonly drop a response.
KEEP_ALIVE_S = 10.0


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.path: str = scope["path"]
        self.translator: Translator | None = None
        # Set once the request is let in.
        self.hold: Hold
        self.request_headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.request_id = secrets.token_hex(12)
        # They go out with whatever answer comes, and can be changed until then.
        self.response_headers: dict[str, str] = {"x-request-id": self.request_id}
        # The names of what the request gave and that has no effect, beside the translator's.
        self.ignored: set[str] = set()
        if "anthropic-version" in self.request_headers:
            self.response_headers["request-id"] = self.request_id
        # A stream is open from its first keep-alive, and streaming from its first event.
        self._is_open = self.streaming = self._ended = self._has_left = self._has_pieces = False
        self._task: asyncio.Task[Any] | None = None
        # Whether nothing was written since the timer last fired, and the keep-alive that is being written.
        self._is_quiet = False
        self._timer: asyncio.TimerHandle | None = None
        self._keeping: asyncio.Task[None] | None = None

    def read_body(self, max_bytes: int) -> Awaitable[bytes]:
        return read_body(self._scope, self._receive, self.request_headers, max_bytes, self.hold)

    def __enter__(self) -> None:
        """Interrupt the block with `ClientLeft` if the client leaves. Enter it after the body is read."""
        if ON_DISCONNECT in self._scope:
            raise ClientLeft
        self._task, self._scope[ON_DISCONNECT] = asyncio.current_task(), self._interrupt

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task, self._scope[ON_DISCONNECT] = self._task, None, None
        if self._timer:
            self._timer.cancel()
        if self._has_left and task and not task.uncancel() and kind is asyncio.CancelledError:
            raise ClientLeft from None

    async def send_json(self, status: int, body: bytes) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, last=True)

    async def send_no_content(self, headers: Mapping[str, str]) -> None:
        await self._start(204, headers)
        await self._write(b"", last=True)

    async def send_piece(self, headers: Mapping[str, str], piece: bytes, last: bool) -> None:
        """Of a body that is no event stream. `headers` go out with the first."""
        if not self._has_pieces:
            self._has_pieces = True
            await self._start(200, {**headers, "content-length": str(len(piece))} if last else headers)
        await self._write(piece, last)

    async def send_events(self, events: bytes, last: bool = False) -> None:
        self.streaming = True
        if events or last:
            if self._keeping:
                await asyncio.wait([self._keeping])
            if not self._is_open:
                await self._open_stream()
            await self._write(events, last)

    def keep_alive(self, may_open: Callable[[], bool]) -> None:
        """Until the `with` block ends, send a comment whenever the stream is quiet.

        The first sends the headers as they stand, and any later error can only be an event.
        """
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S / 2, self._on_timer, may_open)

    async def send_error(self, error: ApiError) -> None:
        # Its frames refer to it and to the request, which would stay in memory until the collector came.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        translator = self.translator
        error = translator.own_words(error) if translator else error
        if self._keeping:
            await asyncio.wait([self._keeping])
        if self._is_open:
            self.streaming = True
            # No [DONE] follows: a client that skips the error must not take the answer for whole.
            await self._write(
                translator.failure(error) if translator else encode_event(error.body()), last=True
            )
        elif wants_page(self.path, self.request_headers):
            await self._start(error.status, {**error.headers, **PAGE_HEADERS})
            await self._write(error_page(error), last=True)
        # Any other body has no place for an error. It is left unfinished, which closes the connection.
        elif not self._has_pieces:
            self.response_headers.update(error.headers)
            await self.send_json(
                error.status, error.body_for(self.path, self.request_headers, self.request_id)
            )

    async def send_for_framework(self, message: Message) -> None:
        """An ASGI `send` that adds the response headers."""
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *_encoded(self.response_headers)]
        await self._send(message)

    def _interrupt(self) -> None:
        if self._task and not self._ended:
            self._has_left = self._task.cancel()

    def _on_timer(self, may_open: Callable[[], bool]) -> None:
        if self._is_quiet and not (self._keeping or self._ended) and (self._is_open or may_open()):
            self._keeping = asyncio.create_task(self._send_comment())
        self._is_quiet = True
        self.keep_alive(may_open)

    async def _send_comment(self) -> None:
        try:
            if not self._is_open:
                await self._open_stream()
            await self._write(b": waiting\n\n", last=False)
        finally:
            self._keeping = None

    async def _open_stream(self) -> None:
        self._is_open = True
        await self._start(200, _STREAM_HEADERS)

    def _start(self, status: int, headers: Mapping[str, str]) -> Awaitable[None]:
        headers = {**self.response_headers, **headers}
        if ignored := self.ignored | self.translator.ignored if self.translator else self.ignored:
            headers["x-warmline-ignored"] = ", ".join(sorted(ignored))
        return self._send({"type": "http.response.start", "status": status, "headers": _encoded(headers)})

    def _write(self, body: bytes, last: bool) -> Awaitable[None]:
        self._ended, self._is_quiet = last, False
        return self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _encoded(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]

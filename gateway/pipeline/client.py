"""The client's end of one call, over raw ASGI."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager

from starlette.types import Message, Receive, Scope, Send

from gateway.pipeline.body import read_body
from gateway.pipeline.inflight import Hold
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.errors import ApiError, ClientLeft
from gateway.protocol.sse import encode_event

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


_IGNORED_HEADER = "x-warmline-ignored"


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._path: str = scope["path"]
        self.translator: Translator | None = None
        # Set once the request is let in.
        self.hold: Hold
        self.request_headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.request_id = secrets.token_hex(12)
        # They go out with whatever answer comes, and can be changed until then.
        self.response_headers: dict[str, str] = {"x-request-id": self.request_id}
        if "anthropic-version" in self.request_headers:
            self.response_headers["request-id"] = self.request_id
        # A stream is open from its first keep-alive, and streaming from its first event.
        self._is_open = self.streaming = self._ended = False

    @property
    def response_id(self) -> str | None:
        """What the client knows the answer by, where that is not the engine's id."""
        return self.translator.response_id if self.translator else None

    def read_body(self, max_bytes: int) -> Awaitable[bytes]:
        declared_bytes = int(self.request_headers.get("content-length", 0))
        return read_body(self._scope, self._receive, declared_bytes, max_bytes, self.hold)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Interrupt the block with `ClientLeft` if the client leaves. Enter it after the body is read."""

        async def watch(deadline: asyncio.Timeout) -> None:
            await self._receive()
            # The server also reports a disconnect once the response has ended.
            if not self._ended:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch(deadline))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientLeft from None
            raise

    async def send_json(self, status: int, body: bytes) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, last=True)

    async def send_events(self, events: bytes, last: bool = False) -> None:
        self.streaming = True
        if events or last:
            await self._write_stream(events, last)

    async def keep_alive(self) -> None:
        """This sends the headers as they stand, and any later error can only be an event."""
        await self._write_stream(b": waiting\n\n", last=False)

    async def send_error(self, error: ApiError) -> None:
        # Its frames refer to it and to the request, which would stay in memory until the collector came.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        translator = self.translator
        error = translator.own_words(error) if translator else error
        if self._is_open:
            self.streaming = True
            # No [DONE] follows: a client that skips the error must not take the answer for whole.
            await self._write(
                translator.failure(error) if translator else encode_event(error.body()), last=True
            )
        else:
            self.response_headers.update(error.headers)
            await self.send_json(
                error.status, error.body_for(self._path, self.request_headers, self.request_id)
            )

    async def send_for_framework(self, message: Message) -> None:
        """An ASGI `send` that adds the response headers."""
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *_encoded(self.response_headers)]
        await self._send(message)

    async def _write_stream(self, body: bytes, last: bool) -> None:
        if not self._is_open:
            self._is_open = True
            await self._start(200, _STREAM_HEADERS)
        await self._write(body, last)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        if self.translator and self.translator.ignored:
            names = [*sorted(self.translator.ignored), self.response_headers.get(_IGNORED_HEADER)]
            headers = {**headers, _IGNORED_HEADER: ", ".join(filter(None, names))}
        encoded = _encoded({**self.response_headers, **headers})
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, body: bytes, last: bool) -> None:
        self._ended = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _encoded(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]

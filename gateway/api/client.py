"""The client's end of one call, over raw ASGI."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.types import Message, Receive, Scope, Send

from gateway.api.errors import ApiError
from gateway.api.sse import encode_event

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class ClientLeft(Exception):
    pass


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.request_headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.request_id = secrets.token_hex(12)
        # They go out with whatever answer comes, and can be changed until then.
        self.response_headers: dict[str, str] = {"x-request-id": self.request_id}
        # A stream is open from its first keep-alive, and streaming from its first event.
        self._is_open = self.streaming = self._ended = False

    async def read_body(self, max_bytes: int) -> bytes:
        chunks: list[bytes] = []
        size_bytes, declared_bytes = 0, int(self.request_headers.get("content-length", 0))
        while max(size_bytes, declared_bytes) <= max_bytes:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            chunks.append(message.get("body", b""))
            size_bytes += len(chunks[-1])
            if not message.get("more_body") and size_bytes <= max_bytes:
                return b"".join(chunks)
        raise ApiError(413, f"The body is over the limit of {max_bytes:,} bytes.", code="request_too_large")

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
        await self._write_stream(events, last)

    async def keep_alive(self) -> None:
        """This sends the headers as they stand, and any later error can only be an event."""
        await self._write_stream(b": waiting\n\n", last=False)

    async def send_error(self, error: ApiError) -> None:
        if self._is_open:
            # No [DONE] follows: a client that skips the error must not take the answer for whole.
            await self.send_events(encode_event(error.body()), last=True)
        else:
            self.response_headers.update(error.headers)
            await self.send_json(error.status, error.body())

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
        encoded = _encoded({**self.response_headers, **headers})
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, body: bytes, last: bool) -> None:
        self._ended = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _encoded(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]

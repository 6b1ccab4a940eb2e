"""Read a request's body and expand it, within the limits on its size, its speed and the values in it."""

from collections.abc import Mapping
from functools import partial

from starlette.types import Receive, Scope

from gateway.pipeline.inflight import Hold
from gateway.protocol.compression import Expander, encoding_of
from gateway.protocol.errors import ClientLeft, too_large
from gateway.protocol.jsontext import MAX_VALUES, has_too_many_values
from gateway.tasks import LARGE_BYTES, in_thread

# The key under which the connection leaves in a scope the error for a body that is too slow or badly framed.
BODY_FAULT = "warmline.body_fault"
# A body this small is not counted, so short calls go on while long ones fill the gateway.
SMALL_BYTES = 16_384


async def read_body(
    scope: Scope, receive: Receive, headers: Mapping[str, str], max_bytes: int, hold: Hold
) -> bytes:
    encoding = encoding_of(headers["content-encoding"]) if "content-encoding" in headers else None
    chunks: list[bytes] = []
    size_bytes, declared_bytes = 0, int(headers.get("content-length", 0))
    if SMALL_BYTES < declared_bytes <= max_bytes:
        hold.expect(declared_bytes)
    try:
        while declared_bytes <= max_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            chunk: bytes = message.get("body", b"")
            if (size_bytes := size_bytes + len(chunk)) > max_bytes:
                break
            if size_bytes > SMALL_BYTES:
                hold.grow_to(size_bytes)
            # A body sent a byte at a time would cost some forty times its size.
            chunks.append(chunks.pop() + chunk if chunks and len(chunks[-1]) < 1024 else chunk)
            if not message.get("more_body"):
                body = b"".join(chunks)
                chunks.clear()
                if encoding:
                    body = await _expanded(Expander(encoding, body), size_bytes, max_bytes, hold)
                if len(body) > 2 * MAX_VALUES and await in_thread(
                    partial(has_too_many_values, body), len(body)
                ):
                    raise too_large(f"The body's JSON is over the limit of {MAX_VALUES:,} values.")
                return body
            if BODY_FAULT in scope:
                raise scope.pop(BODY_FAULT)
    finally:
        # An error's traceback keeps this frame until the collector comes.
        chunks.clear()
        body = b""
    raise too_large(f"The body is over the limit of {max_bytes:,} bytes.")


async def _expanded(expander: Expander, compressed_bytes: int, max_bytes: int, hold: Hold) -> bytes:
    """In stages, each counted against the limits before the next begins."""
    parts: list[bytes] = []

    def expand_to(stop_bytes: int) -> None:
        while not expander.is_done and expander.size_bytes <= stop_bytes:
            parts.append(expander.step())

    def count() -> None:
        if expander.size_bytes > max_bytes:
            raise too_large(f"Once expanded, the body is over the limit of {max_bytes:,} bytes.")
        if expander.size_bytes > SMALL_BYTES:
            hold.grow_to(expander.size_bytes)

    try:
        # A thread costs more than a small body's first step, which is most often its only one.
        if compressed_bytes <= SMALL_BYTES:
            parts.append(expander.step())
            count()
        # A tenant's large bodies take turns in one thread, so only one at a time grows to the limit.
        for stop_bytes in (min(LARGE_BYTES, max_bytes), max_bytes):
            if not expander.is_done:
                await in_thread(partial(expand_to, stop_bytes), max(stop_bytes, compressed_bytes))
                count()
        return b"".join(parts)
    finally:
        parts.clear()

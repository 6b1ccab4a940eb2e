"""Read a request's body, within the limits on its size, its speed and the values in it."""

from functools import partial

from starlette.types import Receive, Scope

from gateway.pipeline.inflight import Hold
from gateway.protocol.errors import ClientLeft, too_large
from gateway.protocol.jsontext import MAX_VALUES, has_too_many_values
from gateway.tasks import in_thread

# The key under which the connection leaves in a scope the error for a body that is too slow or badly framed.
BODY_FAULT = "warmline.body_fault"
# A body this small is not counted, so short calls go on while long ones fill the gateway.
SMALL_BYTES = 16_384


async def read_body(scope: Scope, receive: Receive, declared_bytes: int, max_bytes: int, hold: Hold) -> bytes:
    chunks: list[bytes] = []
    size_bytes = 0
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
                if size_bytes > 2 * MAX_VALUES and await in_thread(
                    partial(has_too_many_values, body), size_bytes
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

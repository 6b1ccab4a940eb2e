"""Expand a compressed request body a step at a time, so that its reader can stop at any size."""

import sys
import zlib
from typing import Any, Literal

from gateway.protocol.errors import ApiError, too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Encoding = Literal["gzip", "zstd"]

_ENCODINGS: dict[str, Encoding | None] = {
    "gzip": "gzip",
    "x-gzip": "gzip",
    "zstd": "zstd",
    "identity": None,
    "": None,
}
# The most that a step reads, and the most that it gives.
STEP_BYTES = 262_144
# An empty frame costs a step, and brings the size limit no nearer.
MAX_FRAMES = 1024
# The decoder's own memory: 8 MiB, which is the most that RFC 9659 lets a sender need.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


def encoding_of(content_encoding: str) -> Encoding | None:
    if (name := content_encoding.strip().lower()) not in _ENCODINGS:
        message = f"`Content-Encoding` is {content_encoding[:80]!r}. Send gzip, zstd or no encoding."
        raise ApiError(415, message, code="unsupported_encoding", headers={"accept-encoding": "gzip, zstd"})
    return _ENCODINGS[name]


class Expander:
    def __init__(self, encoding: Encoding, compressed: bytes) -> None:
        self._encoding, self._compressed = encoding, memoryview(compressed)
        self._read_bytes = self._frames = 0
        # Both formats allow several frames in a row, and each needs a decoder of its own.
        self._decoder: Any = None
        # Of what it has given so far.
        self.size_bytes = 0
        self.is_done = False

    def step(self) -> bytes:
        """The next part of the body, which may be empty."""
        decoder = self._decoder = self._decoder or self._new_decoder()
        if self._encoding == "gzip":
            fed = decoder.unconsumed_tail or self._read()
        else:
            fed = self._read() if decoder.needs_input else b""
        try:
            part: bytes = decoder.decompress(fed, STEP_BYTES)
        except (zlib.error, zstd.ZstdError) as error:
            raise self._damaged(str(error)) from None
        if decoder.eof:
            self._read_bytes -= len(decoder.unused_data)
            self._decoder, self.is_done = None, self._read_bytes == len(self._compressed)
        elif not (part or fed) and self._read_bytes == len(self._compressed):
            raise self._damaged("it ends too early")
        self.size_bytes += len(part)
        return part

    def _read(self) -> memoryview:
        fed = self._compressed[self._read_bytes : self._read_bytes + STEP_BYTES]
        self._read_bytes += len(fed)
        return fed

    def _new_decoder(self) -> Any:
        self._frames += 1
        if self._frames > MAX_FRAMES:
            raise too_large(f"The body is over the limit of {MAX_FRAMES:,} {self._encoding} frames.")
        if self._encoding == "gzip":
            return zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        return zstd.ZstdDecompressor(options=_ZSTD_OPTIONS)

    def _damaged(self, cause: str) -> ApiError:
        message = f"The body cannot be expanded as {self._encoding}, its `Content-Encoding`: {cause}."
        return ApiError(400, message, code="invalid_encoding")

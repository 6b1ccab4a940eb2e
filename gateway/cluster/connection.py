"""A connection between a gateway and the leader: batches of messages, each signed with the secret."""

import asyncio
import hmac
import operator
import secrets
from collections.abc import Callable
from functools import reduce
from hashlib import blake2b
from typing import Any, cast

from msgspec import DecodeError, msgpack

from gateway.cluster.messages import VERSION, Message

BEAT_S = 0.5
# Counting its own beats, and not seconds, a gateway blames no other for a pause of its own.
_MISSED_BEATS = 4
OTHER_SECRET = "it has another `secret`"

_GREETING = b"warmline cluster %03d\n" % VERSION
_NONCE_BYTES = _MAC_BYTES = 16
_LENGTH_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _MAC_BYTES
_KINDS: Any = reduce(operator.or_, Message.__subclasses__())
_decode, _encode = msgpack.Decoder(list[tuple[int, _KINDS]]).decode, msgpack.Encoder().encode


class _Signer:
    """For one direction of one connection, so that no batch can be replayed or reflected."""

    def __init__(self, secret: bytes, label: bytes) -> None:
        self._key, self._count = hmac.digest(secret, _GREETING + label, "sha256"), 0

    def sign(self, body: bytes | bytearray) -> bytes:
        self._count += 1
        return blake2b(body, digest_size=_MAC_BYTES, key=self._key, salt=self._count.to_bytes(16)).digest()


class Connection(asyncio.Protocol):
    """Each side sends a nonce, and the gateway then an empty batch. The leader signs nothing before that."""

    def __init__(self, secret: bytes, at_leader: bool) -> None:
        self._secret, self._at_leader, self._nonce = secret, at_leader, secrets.token_bytes(_NONCE_BYTES)
        self._loop = asyncio.get_running_loop()
        self.hear: Callable[[int, Message], None] = lambda *_: None
        # Gives the reason.
        self.closed: asyncio.Future[str] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._signers: tuple[_Signer, _Signer] | None = None
        self._received, self._is_trusted, self._missed_beats = bytearray(), False, 0
        self._is_refused = False
        self._batch: list[tuple[int, Message]] = []

    def send(self, number: int, message: Message) -> None:
        """All that is sent in one pass of the event loop leaves together."""
        if not self._batch:
            self._loop.call_soon(self._flush)
        self._batch.append((number, message))

    def close(self, why: str = "it was closed") -> None:
        if not self.closed.done():
            self.closed.set_result(why)
            if self._transport:
                self._write()
                # What a silent gateway has not taken would keep the socket open.
                if self._transport.get_write_buffer_size():
                    self._transport.abort()
                self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed.done():
            transport.close()
            return
        self._transport.write(_GREETING + self._nonce)
        self._loop.call_later(BEAT_S, self._beat)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.close("it closed the connection")

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        received = self._received
        received += data
        if not self._signers and len(received) >= len(_GREETING) + _NONCE_BYTES:
            self._greeted()
        while self._signers and len(received) >= _HEADER_BYTES and not self.closed.done():
            end = _HEADER_BYTES + int.from_bytes(received[:_LENGTH_BYTES])
            if self._at_leader and not self._is_trusted and end > _HEADER_BYTES + 1:
                self.close("it is no gateway")
                return
            if len(received) < end:
                break
            mac, body = received[_LENGTH_BYTES:_HEADER_BYTES], received[_HEADER_BYTES:end]
            del received[:end]
            self._take(hmac.compare_digest(mac, self._signers[1].sign(body)), body)
        if self._is_trusted:
            self._missed_beats = 0

    def _greeted(self) -> None:
        if not self._received.startswith(_GREETING):
            self.close("it speaks another version of the protocol")
            return
        theirs = bytes(self._received[len(_GREETING) :][:_NONCE_BYTES])
        del self._received[: len(_GREETING) + _NONCE_BYTES]
        nonces = self._nonce + theirs if self._at_leader else theirs + self._nonce
        down, up = (_Signer(self._secret, side + nonces) for side in (b"leader", b"gateway"))
        self._signers = (down, up) if self._at_leader else (up, down)
        first, self._batch = self._batch, []
        self._write()
        self._batch = first
        self._flush()

    def _take(self, is_signed: bool, body: bytearray) -> None:
        if not is_signed and self._at_leader and not self._is_trusted and self._transport:
            # A batch with no signature says why, and gives nothing to guess against. The other side closes.
            self._is_refused = True
            self._received.clear()
            self._transport.write(bytes(_HEADER_BYTES))
            return
        if not is_signed:
            self.close(OTHER_SECRET)
            return
        self._is_trusted = True
        try:
            batch = _decode(body)
        except DecodeError as error:
            self.close(f"it sent what this version cannot read: {error}")
            return
        for number, message in batch:
            self.hear(number, message)

    def _flush(self) -> None:
        if self._batch and not self.closed.done():
            self._write()

    def _write(self) -> None:
        if self._transport and self._signers and (self._is_trusted or not self._at_leader):
            batch, self._batch = self._batch, []
            body = _encode(batch)
            self._transport.write(len(body).to_bytes(_LENGTH_BYTES) + self._signers[0].sign(body) + body)

    def _beat(self) -> None:
        self._missed_beats += 1
        if self._missed_beats > _MISSED_BEATS:
            self.close("it has fallen silent")
        if not self.closed.done():
            self._write()
            self._loop.call_later(BEAT_S, self._beat)

"""Server-sent events, as bytes: a network chunk may end anywhere, even inside a character."""

import re

from gateway.protocol.errors import ReplicaFailed

DONE = b"[DONE]"
# The end of a response follows its last event at once.
END_OF_BODY_S = 0.05
# The log probabilities of a long prompt come in one event.
MAX_EVENT_BYTES = 128 * 2**20
_ONE_EVENT = re.compile(rb"data: (.*+)(?<!\r)\n\n")


def encode_event(data: bytes) -> bytes:
    return b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"


class EventParser:
    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data: list[bytes] = []
        self._bytes_since_event = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        # Nearly every chunk of a stream is one whole event.
        if not (self._data or self._partial_line) and (whole := _ONE_EVENT.fullmatch(chunk)):
            return [whole[1]]
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._partial_line += rest
        events = []
        for line in lines:
            line = line.removesuffix(b"\r")
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        if events or not (self._data or self._partial_line):
            self._bytes_since_event = 0
        else:
            self._bytes_since_event += len(chunk)
            if self._bytes_since_event > MAX_EVENT_BYTES:
                raise ReplicaFailed(f"sent an event of over {MAX_EVENT_BYTES:,} bytes")
        return events

"""Write an engine's reply for the client. Each API has an encoder; this file has the chat API's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from gateway.protocol.chunk import Chunk, Parsed
from gateway.protocol.jsontext import decode_fields
from gateway.protocol.removal import Removed
from gateway.protocol.request import Request
from gateway.protocol.sse import DONE, encode_event


class Encoder(ABC):
    # What the gateway adds: the first is set before the first chunk, and the second before the last.
    removed: Removed | None = None
    diagnostics: Mapping[str, Any] | None = None

    @abstractmethod
    async def whole(self, reply: Parsed) -> bytes: ...

    @abstractmethod
    def events(self, chunks: Iterable[Parsed], last: bool) -> bytes:
        """All that these chunks say, but for the end itself."""

    @abstractmethod
    async def ending(self) -> bytes:
        """The last events. This can fail, when the answer is to be stored."""

    def added_fields(self) -> dict[str, Any]:
        fields = self.removed.as_fields() if self.removed else {}
        return fields | {"prompt_cache_diagnostics": self.diagnostics} if self.diagnostics else fields


class ChatEncoder(Encoder):
    """It passes on the engine's own bytes wherever it can."""

    def __init__(self, request: Request) -> None:
        self._request, self._has_begun = request, False
        self._renaming = {"model": request.alias} if request.alias else {}
        # The latest finish and the usage after it. They wait for the end if there are fields to add to them.
        self._held: list[Parsed] = []
        # The latest chunk whose usage was taken out, until a closing chunk gives the totals.
        self._untold_usage: bytes | None = None

    async def whole(self, reply: Parsed) -> bytes:
        return _with_fields(reply[1], self._renaming | self.added_fields())

    def events(self, chunks: Iterable[Parsed], last: bool) -> bytes:
        events, held, holds_end = bytearray(), self._held, self._request.comparison_id or self.removed
        for chunk, data in chunks:
            # SDKs keep only the first chunk's own fields.
            if self.removed and not self._has_begun:
                data, self._has_begun = _with_fields(data, self.removed.as_fields()), True
            if held and chunk.choices:
                events += self._released({})
            if holds_end and (held or any(choice.finish_reason for choice in chunk.choices or ())):
                held.append((chunk, data))
            else:
                events += self._as_asked(chunk, data)
        return bytes(events)

    async def ending(self) -> bytes:
        events = self._released(self.added_fields())
        # Some servers send no closing chunk, and give the totals with their last choice.
        if self._untold_usage and self._request.final_usage:
            events += encode_event(_with_fields(self._untold_usage, {"choices": []}))
        return events + encode_event(DONE)

    def _released(self, added: Mapping[str, Any]) -> bytes:
        events = b"".join([self._as_asked(chunk, _with_fields(data, added)) for chunk, data in self._held])
        self._held.clear()
        return events

    def _as_asked(self, chunk: Chunk, data: bytes) -> bytes:
        """The event under the client's name for the model, with only the usage that it asked for."""
        if self._renaming:
            data = _with_fields(data, self._renaming)
        if chunk.usage is None or self._request.running_usage:
            return encode_event(data)
        if not chunk.choices:
            self._untold_usage = None
            data = _with_fields(data, {"choices": []}) if chunk.choices is None else data
            return encode_event(data) if self._request.final_usage else b""
        self._untold_usage, fields = data, decode_fields(data)
        del fields["usage"]
        return encode_event(msgspec.json.encode(fields))


def _with_fields(data: bytes, added: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode({**decode_fields(data), **added}) if added else data

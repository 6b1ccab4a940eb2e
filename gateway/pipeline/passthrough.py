"""Relay and record a call that goes on as it came. Its reply may be very large, and is never held whole."""

import time
from itertools import zip_longest

from msgspec.structs import replace

from gateway.misses.counts import Counts
from gateway.pipeline.backends.passthrough import PassthroughBackend
from gateway.pipeline.call import PassthroughCall
from gateway.pipeline.client import Client
from gateway.pipeline.meter import Meter
from gateway.pipeline.retries import with_retries
from gateway.protocol.chunk import error_in
from gateway.protocol.errors import ApiError, ReplicaFailed, from_engine
from gateway.protocol.passthrough_reply import END_BYTES, is_answer, renamed, used_tokens
from gateway.store.entry import Entry
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Pieces
from gateway.upstream.fleet import Fleet

# The client sees nothing before this much has come, or all. Until then a failure can be retried.
HELD_BYTES = 2**20
_NO_ROUTE = (404, 405, 501)
# vLLM's `encoding_format: bytes`. A header then holds what the JSON would have had beside the vectors.
_BINARY, _METADATA = "application/octet-stream", "metadata"


class PassthroughRelay:
    """For one call."""

    def __init__(
        self, call: PassthroughCall, backend: PassthroughBackend, client: Client, fleet: Fleet
    ) -> None:
        self._call, self._backend, self._client, self._fleet = call, backend, client, fleet
        self._is_hosted = call.model in fleet.hosted
        self._renames = self._is_hosted or call.model != call.request.model
        self._attempts: list[Attempt] = []

    async def deliver(self) -> None:
        backend = self._backend
        await with_retries(backend.begin, self._send, backend.end, backend.recovers)

    def record(self, entry: Entry, meter: Meter) -> None:
        """Write a row for each attempt, the call's own entry last."""
        entry.queue_ms = round(1000 * self._backend.waited_s)
        rows = [
            replace(entry, outcome="retried", elapsed_ms=round(1000 * (each.ended_s - each.started_s)))
            for each in self._attempts[:-1]
        ] + [entry]
        for row, attempt in zip(rows, self._attempts, strict=False):
            row.replica = attempt.replica
            if attempt.accepted and self._call.request.task != "tokenize":
                tokens = attempt.reply.input_tokens
                counts = Counts(tokens or self._call.tokens, estimated=not tokens)
                # A provider's time is not the operator's GPU time.
                if not self._is_hosted:
                    meter.learn(attempt, counts)
                meter.charge(row, attempt, counts)
                row.distinct_tokens = counts.input_tokens
        for row, ended in zip_longest(rows, self._attempts):
            meter.write(row, ended)

    async def _send(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        self._client.response_headers["x-warmline-replica"] = attempt.replica
        async with self._backend.post(attempt) as response:
            start, has_more = await _gather(response, b"")
            is_binary = response.headers.get("content-type") == _BINARY
            if response.status != 200:
                raise self._refusal(attempt, response.status, start)
            if not (is_binary or is_answer(start)):
                raise ReplicaFailed("sent a malformed reply")
            attempt.output_s, attempt.reply.has_output, attempt.reply.cached_tokens = (
                time.monotonic(),
                True,
                0,
            )
            headers = {"content-type": _BINARY if is_binary else "application/json"}
            if not is_binary:
                start = self._read_start(attempt, start)
            elif metadata := response.headers.get(_METADATA):
                headers[_METADATA] = self._read_start(attempt, metadata.encode(errors="replace")).decode()
                self._read_end(attempt, metadata.encode(errors="replace"))
            unsent = start
            while has_more:
                await self._client.send_piece(headers, unsent[:-END_BYTES], last=False)
                unsent, has_more = await _gather(response, unsent[-END_BYTES:])
            unsent = unsent if is_binary else self._read_end(attempt, unsent)
            await self._client.send_piece(headers, unsent, last=True)

    def _read_start(self, attempt: Attempt, data: bytes) -> bytes:
        start = data[:END_BYTES]
        attempt.reply.input_tokens = used_tokens(start)
        return renamed(start, self._call.request.model) + data[END_BYTES:] if self._renames else data

    def _read_end(self, attempt: Attempt, data: bytes) -> bytes:
        end = data[-END_BYTES:]
        attempt.reply.input_tokens = attempt.reply.input_tokens or used_tokens(end)
        return data[:-END_BYTES] + renamed(end, self._call.request.model) if self._renames else data

    def _refusal(self, attempt: Attempt, status: int, body: bytes) -> ApiError | ReplicaFailed:
        request, error = self._call.request, error_in(body)
        # vLLM explains a 404 only if it is about the model.
        if status in _NO_ROUTE and not (error and self._fleet.server(attempt.replica).is_vllm):
            message = (
                f"The server of `{request.model}` does not serve it at {request.path} (status {status})."
            )
            return ApiError(400, message, param="model")
        return from_engine(status, error, request.input_field)


async def _gather(response: Pieces, before: bytes) -> tuple[bytes, bool]:
    """The next part of a reply, and whether more may follow."""
    pieces, size_bytes = [before] if before else [], 0
    while size_bytes < HELD_BYTES and (piece := await response.piece()):
        pieces.append(piece)
        size_bytes += len(piece)
    return b"".join(pieces), size_bytes >= HELD_BYTES

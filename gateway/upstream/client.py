"""Inference calls to replicas, and what each tells of its replica. aiohttp's errors end here."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import aiohttp

from gateway.protocol.errors import ReplicaDeclined, ReplicaFailed, ReplicaUnreachable
from gateway.protocol.sse import END_OF_BODY_S, EventParser
from gateway.upstream.attempt import Attempt
from gateway.upstream.providers.wire import Providers
from gateway.upstream.replicas.hang_detector import Flight, HangDetector
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.watchdog import BUSY_STATUSES

# vLLM closes a connection after five idle seconds; a call must not race that.
_KEEP_ALIVE_S = 3.0
_CONNECT_S = 5.0


class Response(Protocol):
    """An engine's answer, or a provider's in the same form."""

    status: int

    async def read(self) -> bytes: ...

    async def events(self) -> list[bytes]:
        """The data of the next events, or none at the stream's end."""

    async def finish(self) -> None:
        """Read a stream to its end, so that the connection can be used again."""


class _ReplicaResponse:
    """A wait on it raises `ReplicaFailed` if the watchdog gives the call up."""

    def __init__(self, attempt: Attempt, hang_detector: HangDetector) -> None:
        self.status = 0
        self.flight = Flight(attempt.prompt.tokens, attempt.streamed, time.monotonic(), self._abort)
        self._reply, self._hang_detector, self._parser = attempt.reply, hang_detector, EventParser()
        self._deadline, self._cause = asyncio.timeout(None), ""
        self._http: aiohttp.ClientResponse

    async def open(
        self, session: aiohttp.ClientSession, url: str, body: bytes, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        try:
            async with self._deadline:
                self._http = await session.post(url, data=body, headers=headers, allow_redirects=False)
        except TimeoutError:
            if self._deadline.expired():
                raise ReplicaFailed(self._cause) from None
            raise
        self.status = self._http.status
        return self._http

    async def read(self) -> bytes:
        body = await self._http.read()
        self.flight.held = True
        return body

    async def events(self) -> list[bytes]:
        # Neither a keep-alive comment nor an opening chunk shows that the model is running.
        if self._reply.has_output:
            self._hang_detector.heard(self.flight, time.monotonic())
        self.flight.held = False
        while chunk := await self._http.content.readany():
            if events := self._parser.feed(chunk):
                self.flight.held = True
                return events
        return []

    async def finish(self) -> None:
        with suppress(TimeoutError, aiohttp.ClientError, ReplicaFailed):
            async with asyncio.timeout(END_OF_BODY_S):
                await self._http.content.read()

    def _abort(self, cause: str) -> None:
        self.flight.held, self._cause = True, cause
        if self.status:
            self._http.content.set_exception(ReplicaFailed(cause))
        elif not self._deadline.expired():
            self._deadline.reschedule(0)


class Upstream:
    def __init__(self, headers: Mapping[str, str], replicas: Mapping[str, Replica]) -> None:
        self._replicas, self.providers = replicas, Providers()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            # An answer may take any time, as long as the replica shows progress.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
            headers={**headers, "content-type": "application/json", "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @asynccontextmanager
    async def post(self, attempt: Attempt, path: str, body: bytes) -> AsyncIterator[Response]:
        """Leaving the block early closes the connection, and the engine then aborts the call."""
        replica = self._replicas[attempt.replica]
        response = _ReplicaResponse(attempt, replica.hang_detector)
        replica.hang_detector.flights.add(response.flight)
        replica.last_model, replica.last_path = attempt.prompt.fingerprint.model, path
        try:
            async with await response.open(self._session, replica.server_url + path, body, replica.headers):
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            replica.mark_down("it cannot be reached")
            raise ReplicaUnreachable("could not be reached") from error
        except aiohttp.ClientError as error:
            replica.outlier_detector.failed()
            raise ReplicaFailed("broke the connection") from error
        except ReplicaFailed as failure:
            if _declined(replica, response.status):
                raise ReplicaDeclined(str(failure)) from None
            replica.outlier_detector.failed()
            raise
        else:
            _note_success(replica, attempt, response.flight)
        finally:
            replica.hang_detector.flights.discard(response.flight)

    async def close(self) -> None:
        await self._session.close()
        await self.providers.close()


def _declined(replica: Replica, status: int) -> bool:
    """Whether it has unloaded an adapter, or is only full. Ejecting a full replica would fill the others."""
    if status == 404:
        return any(card.parent for card in replica.cards.values())
    has_work = replica.busy_calls or any(flight.has_output for flight in replica.hang_detector.flights)
    return status in BUSY_STATUSES and bool(has_work) and replica.hang_detector.is_working(time.monotonic())


def _note_success(replica: Replica, attempt: Attempt, flight: Flight) -> None:
    reply, now_s = attempt.reply, time.monotonic()
    replica.hang_detector.heard(flight, now_s)
    replica.outlier_detector.served(now_s)
    if reply.input_tokens and reply.cached_tokens is not None:
        took_s = (attempt.output_s or now_s) - attempt.started_s
        replica.hang_detector.prefilled(reply.input_tokens - reply.cached_tokens, took_s)

"""Inference calls to replicas, and what each tells of its replica. aiohttp's errors end here."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Protocol, Self

import aiohttp
from aiohttp import ClientResponse

from gateway.protocol.chunk import Parsed, error_in
from gateway.protocol.errors import (
    ReplicaDeclined,
    ReplicaFailed,
    ReplicaStopped,
    ReplicaUnreachable,
    from_engine,
)
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS
from gateway.protocol.reply import Reply
from gateway.protocol.sse import END_OF_BODY_S, EventParser
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet
from gateway.upstream.providers.wire import Providers
from gateway.upstream.replicas.hang_detector import OpenCall
from gateway.upstream.replicas.health import UNREACHABLE, Replica
from gateway.upstream.replicas.watchdog import BUSY_STATUSES, HANGS

# vLLM closes a connection after five idle seconds; a call must not race that.
_KEEP_ALIVE_S = 3.0
_CONNECT_S = 5.0
# vLLM describes each vector of a binary reply in one header.
_MAX_HEADER_BYTES = 2**20
_BROKE = "broke the connection"


class ReplicaCrashed(ReplicaFailed):
    """The replica went down, unasked, while it had the call."""


class Pieces(Protocol):
    """A reply as it came."""

    status: int

    @property
    def headers(self) -> Mapping[str, str]: ...

    async def piece(self) -> bytes:
        """Empty at its end."""


class Response(Pieces, Protocol):
    """An engine's answer, or a provider's in the same form."""

    async def read(self) -> bytes: ...

    async def events(self) -> list[bytes]:
        """The data of the next events, or none at the stream's end."""

    async def finish(self) -> None:
        """Read a stream to its end, so that the connection can be used again."""


async def read_whole(response: Response, reply: Reply) -> Parsed:
    body = await response.read()
    if response.status != 200:
        raise from_engine(response.status, error_in(body), reply.prompt_field)
    return reply.add_whole(body)


class _ReplicaResponse:
    """A wait on it raises `ReplicaFailed` if the watchdog gives the call up."""

    def __init__(
        self, attempt: Attempt, fleet: Fleet, replica: Replica, post: Callable[[], Awaitable[ClientResponse]]
    ) -> None:
        self.status, self._fleet = 0, fleet
        self._attempt, self._replica, self._post, self._parser = attempt, replica, post, EventParser()
        self._flight = OpenCall(attempt.prompt.tokens, attempt.streamed, time.monotonic(), self._abort)
        self._flight.hidden_tokens = 0 if attempt.streamed else attempt.hidden_tokens
        self._deadline, self._cause = asyncio.timeout(None), ""
        self._http: ClientResponse

    async def __aenter__(self) -> Self:
        self._replica.hang_detector.open_calls.add(self._flight)
        try:
            async with self._deadline:
                self._http = await self._post()
        except BaseException as error:
            if isinstance(error, TimeoutError) and self._deadline.expired():
                await self._end(ReplicaFailed(self._cause))
            await self._end(error)
            raise
        self.status = self._http.status
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._http.release()
        await self._end(error)

    @property
    def headers(self) -> Mapping[str, str]:
        return self._http.headers

    async def piece(self) -> bytes:
        self._flight.held = False
        piece = await self._http.content.readany()
        if self.status == 200:
            self._replica.hang_detector.heard(self._flight, time.monotonic())
        self._flight.held = True
        return piece

    async def read(self) -> bytes:
        body = await self._http.read()
        self._flight.held = True
        return body

    async def events(self) -> list[bytes]:
        # Neither a keep-alive comment nor an opening chunk shows that the model is running.
        if self._attempt.reply.has_output:
            self._replica.hang_detector.heard(self._flight, time.monotonic())
        self._flight.held = False
        while chunk := await self._http.content.readany():
            if events := self._parser.feed(chunk):
                self._flight.held, self._flight.hidden_tokens = True, self._attempt.hidden_tokens
                return events
        return []

    async def finish(self) -> None:
        with suppress(TimeoutError, aiohttp.ClientError, ReplicaFailed):
            async with asyncio.timeout(END_OF_BODY_S):
                await self._http.content.read()

    def _abort(self, cause: str) -> None:
        self._flight.held, self._cause = True, cause
        if self.status:
            self._http.content.set_exception(ReplicaFailed(cause))
        elif not self._deadline.expired():
            self._deadline.reschedule(0)

    async def _end(self, error: BaseException | None) -> None:
        """Tell the replica how the call went, and raise a failure in the gateway's terms."""
        replica, flight = self._replica, self._flight
        try:
            if error is None:
                _note_success(replica, self._attempt, flight)
            elif isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                replica.mark_down(UNREACHABLE)
                raise ReplicaUnreachable("could not be reached") from error
            elif isinstance(error, ReplicaFailed) and _declined(replica, self.status):
                raise ReplicaDeclined(str(error)) from None
            elif isinstance(error, aiohttp.ClientError | ReplicaFailed):
                replica.outlier_detector.failed()
                cause, flight.held = str(error) if isinstance(error, ReplicaFailed) else _BROKE, True
                has_crashed = not isinstance(error, ReplicaStopped) and await self._has_crashed(cause)
                raise (ReplicaCrashed if has_crashed else ReplicaFailed)(cause) from None
        finally:
            replica.hang_detector.open_calls.discard(flight)
            # The two would stay in a cycle, with the request's body, until the collector came.
            del self._flight

    async def _has_crashed(self, cause: str) -> bool:
        replica, fleet = self._replica, self._fleet
        if replica.was_closing(time.monotonic()) or fleet.replicas.is_retiring(replica):
            return False
        return cause == HANGS or await fleet.was_lost(replica, self._attempt.started_s)


class _UnwatchedResponse:
    def __init__(self, http: ClientResponse) -> None:
        self.status, self.headers, self._content = http.status, http.headers, http.content

    async def piece(self) -> bytes:
        return await self._content.readany()


class Upstream:
    def __init__(self, headers: Mapping[str, str], fleet: Fleet) -> None:
        self._fleet, self.providers = fleet, Providers()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            # An answer may take any time, as long as the replica shows progress.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
            headers={**headers, "content-type": "application/json", "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=_MAX_HEADER_BYTES,
        )

    def post(self, attempt: Attempt, path: str, body: bytes) -> AbstractAsyncContextManager[Response]:
        """Leaving the block early closes the connection, and the engine then aborts the call."""
        replica = self._fleet.replicas[attempt.replica]
        # A trial call must not imitate one for a route that the server lacks.
        if path not in PASSTHROUGH_PATHS:
            replica.last_model, replica.last_path = attempt.prompt.fingerprint.model, path
        url, headers = replica.server_url + path, replica.headers
        post = partial(self._session.post, url, data=body, headers=headers, allow_redirects=False)
        return _ReplicaResponse(attempt, self._fleet, replica, post)

    @asynccontextmanager
    async def post_unwatched(self, replica: Replica, path: str, body: bytes) -> AsyncIterator[Pieces]:
        """For a call that runs no model. The watchdog must not take its answer for a sign of work."""
        timeout = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_S, sock_read=replica.hang_detector.timeouts.unsure_s
        )
        try:
            async with self._session.post(
                replica.server_url + path, data=body, timeout=timeout, allow_redirects=False
            ) as http:
                yield _UnwatchedResponse(http)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            replica.mark_down(UNREACHABLE)
            raise ReplicaUnreachable("could not be reached") from error
        except aiohttp.ClientError as error:
            raise ReplicaFailed("gave no answer" if isinstance(error, TimeoutError) else _BROKE) from None

    async def close(self) -> None:
        await self._session.close()
        await self.providers.close()


def _declined(replica: Replica, status: int) -> bool:
    """Whether it has unloaded an adapter, or is only full. Ejecting a full replica would fill the others."""
    if status == 404:
        return any(card.parent for card in replica.cards.values())
    has_work = replica.busy_calls or any(flight.has_output for flight in replica.hang_detector.open_calls)
    return status in BUSY_STATUSES and bool(has_work) and replica.hang_detector.is_working(time.monotonic())


def _note_success(replica: Replica, attempt: Attempt, flight: OpenCall) -> None:
    reply, now_s = attempt.reply, time.monotonic()
    replica.hang_detector.heard(flight, now_s)
    replica.outlier_detector.served(now_s)
    if reply.input_tokens and reply.cached_tokens is not None:
        took_s = (attempt.output_s or now_s) - attempt.started_s
        replica.hang_detector.prefilled(reply.input_tokens - reply.cached_tokens, took_s)

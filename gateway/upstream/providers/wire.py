"""Calls to providers. They have a session of their own, which never holds the replicas' key."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import aiohttp

from gateway.config.hosting import Hosting
from gateway.protocol.errors import ReplicaFailed
from gateway.protocol.jsontext import UNREADABLE
from gateway.protocol.sse import END_OF_BODY_S, EventParser
from gateway.upstream.providers.failures import ProviderFailed, error_of, problem_in

# Long enough to spare most rounds a TLS handshake.
_KEEP_ALIVE_S = 30.0
_CONNECT_S = 10.0
_MAX_ERROR_BYTES = 65_536


class ReplyConverter(Protocol):
    def whole(self, body: bytes) -> bytes: ...

    def chunks(self, data: bytes) -> list[bytes]: ...


class ProviderResponse:
    """A provider's answer, read as an engine's."""

    status = 200

    def __init__(self, http: aiohttp.ClientResponse, converter: ReplyConverter) -> None:
        self._http, self._converter, self._parser = http, converter, EventParser()
        self._unread: deque[bytes] = deque()

    @property
    def headers(self) -> Mapping[str, str]:
        return self._http.headers

    async def piece(self) -> bytes:
        """As it came."""
        return await self._http.content.readany()

    async def read(self) -> bytes:
        return self._converter.whole(await self._http.read())

    async def events(self) -> list[bytes]:
        """One of the provider's at a time, so that what came before a failure goes first."""
        while self._unread or await self._fill():
            if self._unread and (chunks := self._converter.chunks(self._unread.popleft())):
                return chunks
        return []

    async def finish(self) -> None:
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(END_OF_BODY_S):
                await self._http.content.read()

    async def _fill(self) -> bool:
        data = await self._http.content.readany()
        self._unread += self._parser.feed(data)
        return bool(data)


class Providers:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers={"content-type": "application/json", "user-agent": "warmline"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @asynccontextmanager
    async def post(
        self, hosting: Hosting, headers: Mapping[str, str], body: bytes, converter: ReplyConverter
    ) -> AsyncIterator[ProviderResponse]:
        """Every failure leaves the block as an `ApiError`. Leaving it early closes the connection."""
        try:
            async with self._session.post(
                hosting.url,
                data=body,
                headers=headers,
                # A redirect would take the key and the prompt elsewhere.
                allow_redirects=False,
                proxy=str(hosting.proxy) if hosting.proxy else None,
                timeout=aiohttp.ClientTimeout(
                    total=None, sock_connect=_CONNECT_S, sock_read=hosting.timeout_s
                ),
            ) as http:
                if http.status != 200:
                    problem = problem_in(await _start_of(http.content))
                    raise error_of(problem, http.status, http.headers.get("retry-after", ""))
                yield ProviderResponse(http, converter)
        except aiohttp.SocketTimeoutError:
            raise ProviderFailed(f"was silent for {hosting.timeout_s:g} s", may_retry=False) from None
        except aiohttp.ClientSSLError:
            raise ProviderFailed("could not be reached over verified TLS", may_retry=False) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise ProviderFailed("could not be reached") from None
        except aiohttp.ClientError:
            raise ProviderFailed("broke the connection") from None
        except UNREADABLE:
            raise ProviderFailed("sent a malformed reply") from None
        except ReplicaFailed as failure:
            raise ProviderFailed(str(failure)) from None

    async def close(self) -> None:
        await self._session.close()


async def _start_of(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial

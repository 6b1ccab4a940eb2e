"""Inference calls to replicas. aiohttp's errors end here."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp

from gateway.api.errors import ReplicaFailed, ReplicaUnreachable

# vLLM closes a connection after five idle seconds; a call must not race that.
_KEEP_ALIVE_S = 3.0
_CONNECT_S = 5.0


class Upstream:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            # An answer may take any time: the client decides, by leaving.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
            headers={**headers, "content-type": "application/json", "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @asynccontextmanager
    async def post(self, url: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, and the engine then aborts the call."""
        try:
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ReplicaUnreachable("could not be reached") from error
        except aiohttp.ClientError as error:
            raise ReplicaFailed("broke the connection") from error

    async def close(self) -> None:
        await self._session.close()

"""One streamed chat call, timed."""

import asyncio
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
from msgspec import Struct

from bench.errors import BenchError
from gateway.protocol.sse import DONE, EventParser
from gateway.upstream.replicas.ranks import rank_headers, split_rank

CALL_LIMIT_S = 900
_LONGEST_RETRY_S = 30.0


class Answer(NamedTuple):
    sent_tokens: int
    # None if the server does not say.
    cached_tokens: int | None
    first_token_s: float
    whole_s: float
    headers: Mapping[str, str] = MappingProxyType({})
    output_tokens: int = 0

    @property
    def edits(self) -> str:
        """What Warmline says that it changed in the prompt."""
        return self.headers.get("x-warmline-edits", "")


class CallFailed(Exception):
    def __init__(self, reason: str, status: int = 200) -> None:
        super().__init__(" ".join(reason.split())[:300])
        self.status, self.reason = status, reason


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Choice(Struct):
    delta: dict[str, Any] | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None

    @property
    def has_output(self) -> bool:
        deltas = (choice.delta or {} for choice in self.choices or ())
        return any(value for delta in deltas for name, value in delta.items() if name != "role")


class ChatClient:
    def __init__(self, api_key: str | None, limit_s: float = CALL_LIMIT_S) -> None:
        self._limit_s = limit_s
        self._headers = {"content-type": "application/json", **bearer(api_key)}

    async def __aenter__(self) -> Self:
        # Servers drop idle connections after seconds, and a call must not be lost to that race.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        timeout = aiohttp.ClientTimeout(total=None)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, url: str, body: Mapping[str, Any], headers: Mapping[str, str]) -> Answer:
        """Raises `CallFailed`. A call that is told to wait does, and the wait counts in its time."""
        server, rank = split_rank(url)
        path, headers = f"{server}/v1/chat/completions", {**headers, **rank_headers(rank)}
        data, started_s = msgspec.json.encode(body), time.monotonic()
        try:
            async with asyncio.timeout(self._limit_s):
                while True:
                    async with self._session.post(
                        path, data=data, headers=headers, allow_redirects=False
                    ) as reply:
                        if reply.status == 200:
                            return await _read(reply, started_s)
                        wait = reply.headers.get("retry-after", "")
                        if reply.status != 429 or not wait.isdecimal():
                            raise CallFailed(
                                f"{reply.status}: {await reply.text(errors='replace')}", reply.status
                            )
                    await asyncio.sleep(min(max(1, int(wait)), _LONGEST_RETRY_S))
        except aiohttp.ClientConnectorError as error:
            raise BenchError(f"{url} did not answer: {error}") from error
        except TimeoutError:
            raise CallFailed(f"no answer within {self._limit_s:.0f} s") from None
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            raise CallFailed(f"the stream broke: {error}") from error


def bearer(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}


async def _read(reply: aiohttp.ClientResponse, started_s: float) -> Answer:
    parser, usage, first_token_s = EventParser(), None, None
    async for piece in reply.content.iter_any():
        for data in parser.feed(piece):
            chunk = _Chunk() if data == DONE else msgspec.json.decode(data, type=_Chunk)
            if chunk.error:
                raise CallFailed(f"error event: {data.decode(errors='replace')}")
            if first_token_s is None and chunk.has_output:
                first_token_s = time.monotonic() - started_s
            usage = chunk.usage or usage
    if usage is None:
        raise CallFailed("the stream ended without usage, so its tokens cannot be counted")
    whole_s, details = time.monotonic() - started_s, usage.prompt_tokens_details
    # A few tokens can all be special ones, which show no text.
    return Answer(
        usage.prompt_tokens,
        details.cached_tokens if details else None,
        first_token_s or whole_s,
        whole_s,
        reply.headers,
        usage.completion_tokens,
    )

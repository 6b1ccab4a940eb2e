"""Calls that cost their sender little, so that the router is what is measured."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from msgspec import Raw

from bench.errors import BenchError
from bench.launcher import Server
from bench.measure.client import bearer
from bench.overhead.dialects import CHAT
from bench.overhead.stub import Hint
from bench.workloads.text import Filler

# Of filler text, with its space.
_WORD_BYTES = 5.7


def words_in(message_bytes: int) -> int:
    return max(1, round((message_bytes - 30) / _WORD_BYTES))


class _Choice(msgspec.Struct):
    message: Raw


class _Answer(msgspec.Struct):
    choices: list[_Choice]


class Caller:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._url, self._model = session, url, model

    def body(self, hint: Hint, **fields: Any) -> bytes:
        return msgspec.json.encode({"model": self._model, "user": str(hint), **fields})

    @asynccontextmanager
    async def post(self, body: bytes, path: str = CHAT.path) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._url + path
        try:
            async with self._session.post(url, data=body) as response:
                if response.status != 200:
                    raise BenchError(f"{url} answered {response.status}: {(await response.text())[:300]}")
                yield response
        except aiohttp.ClientError as error:
            raise BenchError(f"a call to {url} failed: {error!r}") from error

    async def embed(self, texts: list[str], tokens: int) -> float:
        """Returns the call's seconds."""
        body, started_s = self.body(Hint(tokens), input=texts), time.monotonic()
        async with self.post(body, "/v1/embeddings") as response:
            answer = await response.read()
        took_s = time.monotonic() - started_s
        if (vectors := answer.count(b'"index"')) != len(texts):
            raise BenchError(f"{self._url} passed on {vectors} of {len(texts)} vectors")
        return took_s

    async def stream(self, talk: "Talk", chunks: int, chunk_ms: int) -> list[float]:
        """When each piece of the answer came."""
        hint, times_s, words = Hint(talk.tokens, 0, chunk_ms), [], 0
        body = self.body(hint, messages=talk.messages, stream=True, max_tokens=chunks)
        async with self.post(body) as response:
            async for piece, _ in response.content.iter_chunks():
                times_s.append(time.monotonic())
                words += piece.count(b'" word')
        # A word can be split between two pieces.
        if words < 0.9 * chunks:
            raise BenchError(f"{self._url} passed on {words} of {chunks} chunks")
        return times_s


@asynccontextmanager
async def calling(server: Server, model: str) -> AsyncIterator[Caller]:
    connector, headers = (
        # A server may close a connection after five idle seconds, just as a call goes out on it.
        aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        {"content-type": "application/json", **bearer(server.api_key)},
    )
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        yield Caller(session, server.url, model)


class Talk:
    """A conversation of about that size, whose text no other has. It ends with a question."""

    def __init__(self, filler: Filler, messages: int, message_bytes: int) -> None:
        self._filler, self._words = filler, words_in(message_bytes)
        self.messages: list[Raw] = []
        self.tokens = self._cached_tokens = 0
        for number in range(messages | 1):
            self._add("assistant" if number % 2 else "user")

    async def go_on(self, caller: Caller) -> float:
        """Send it, and add the answer and another question. Returns the call's seconds."""
        body = caller.body(Hint(self.tokens, self._cached_tokens), messages=self.messages)
        started_s = time.monotonic()
        async with caller.post(body) as response:
            answer = await response.read()
        took_s, self._cached_tokens = time.monotonic() - started_s, self.tokens
        self.messages.append(msgspec.json.decode(answer, type=_Answer).choices[0].message)
        self._add("user")
        return took_s

    def _add(self, role: str) -> None:
        self.messages.append(
            Raw(msgspec.json.encode({"role": role, "content": self._filler.text(self._words)}))
        )
        self.tokens += self._words

"""Data-parallel ranks. Each has a cache of its own, so each is a replica, named `URL#rank=N`."""

import asyncio
import re

import httpx

_RANK = re.compile(r"(.+)#rank=(0|[1-9][0-9]{0,3})")


def rank_urls(server_url: str, ranks: int) -> list[str]:
    return [f"{server_url}#rank={rank}" for rank in range(ranks)] if ranks > 1 else [server_url]


def split_rank(url: str) -> tuple[str, int | None]:
    """The server's URL, and the rank if it has several."""
    return (match[1], int(match[2])) if (match := _RANK.fullmatch(url)) else (url, None)


def rank_headers(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"x-data-parallel-rank": str(rank)}


class MetricsPage:
    """A server's /metrics. Ranks that ask at the same time share one answer, as it has the figures of all."""

    def __init__(self, server_url: str) -> None:
        self._url = f"{server_url}/metrics"
        self._lock, self._answers = asyncio.Lock(), 0
        self._latest: httpx.Response

    async def get(self, http: httpx.AsyncClient) -> httpx.Response:
        answers = self._answers
        async with self._lock:
            if self._answers == answers:
                self._latest = await http.get(self._url)
                self._answers += 1
            return self._latest

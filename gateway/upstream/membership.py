"""Who is in the fleet: the replicas that are configured or discovered, with admins' stored changes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Literal, TypeVar

import sqlalchemy
from sqlalchemy.exc import SQLAlchemyError

from gateway.config.settings import Settings
from gateway.protocol.errors import ApiError, invalid
from gateway.store.errors import reason
from gateway.store.executor import StoreExecutor
from gateway.store.replicas import StoredReplica, forget_replica, keep_replica, stored_replicas
from gateway.tasks import TaskSet
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.discovery import Source
from gateway.upstream.replicas.ranks import split_rank

log = logging.getLogger(__name__)

T = TypeVar("T")
Action = Literal["add", "cordon", "uncordon", "remove"]

_STORE_TIMEOUT_S = 5.0
# The gateway answers nothing, not even /health, until its sources have been tried or this has passed.
_FIRST_ANSWER_S = 3.0


def members(configured: Sequence[str], stored: Sequence[StoredReplica]) -> dict[str, bool]:
    """Whether each server is cordoned, and any of their ranks that is so by itself."""
    states = dict.fromkeys(configured, "open") | {
        r.url: r.state for r in stored if r.added or r.url in configured
    }
    kept = {url: state == "cordoned" for url, state in states.items() if state != "removed"}
    kept = kept or dict.fromkeys(configured, False)
    return kept | {r.url: True for r in stored if r.url not in kept and split_rank(r.url)[0] in kept}


class Membership:
    def __init__(self, settings: Settings, fleet: Fleet, database: sqlalchemy.Engine) -> None:
        self._settings, self._fleet, self._database = settings, fleet, database
        self._executor = StoreExecutor(database, readers=1)
        self._lock = asyncio.Lock()
        self._sources = [Source(address, settings, self._apply) for address in settings.discover]
        fleet.replicas.sources = self._sources
        self._changes = stored_replicas(database)
        # Every address that has been discovered, until the store is rid of any change to it.
        self._seen: set[str] = set()
        self._apply(at_start=True)
        for url in settings.replicas:
            if url not in fleet.replicas.servers:
                log.warning("replica %s stays removed until `warmline replicas add` brings it back", url)

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Take up what is discovered, and what is changed through other gateways."""
        loops = TaskSet()
        for work in (self._follow, *(source.follow for source in self._sources)):
            loops.keep_running(work)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_ANSWER_S):
                    for source in self._sources:
                        await source.tried.wait()
            yield
        finally:
            await loops.close()
            self._executor.close()

    async def change(self, action: Action, url: str) -> None:
        """In force on return. Raises `ApiError`."""
        try:
            async with self._lock:
                await self._read()
                await self._change(action, url)
                await self._read()
        except (TimeoutError, SQLAlchemyError) as error:
            raise ApiError(503, f"The store failed: {reason(error)}", code="store_unavailable") from None
        log.info("an admin's change to replica %s: %s", url, action)

    async def _change(self, action: Action, url: str) -> None:
        replicas, added = self._fleet.replicas, url not in self._named()
        server, rank = split_rank(url)
        if rank is not None and action in ("add", "remove"):
            raise invalid(
                "url", f"A rank can be cordoned, but is added and removed with its server, {server}."
            )
        if action == "add" and url in replicas.servers:
            return
        if action != "add" and url not in replicas and url not in replicas.servers:
            raise ApiError(404, f"{url} is not one of the replicas.", code="not_found", param="url")
        if action == "remove" and len(replicas.servers) == 1:
            raise ApiError(409, "That is the only replica. Add another first.", code="last_replica")
        if action == "cordon":
            await self._stored(keep_replica, StoredReplica(url, "cordoned", added and rank is None))
            return
        await self._forget_ranks(url)
        if rank is not None or (action == "remove") == added:
            # It is now as the settings have it.
            await self._stored(forget_replica, url)
        else:
            await self._stored(keep_replica, StoredReplica(url, "open" if added else "removed", added))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(self._settings.health_interval_s)
            self._fleet.replicas.forget_old(time.monotonic())
            # Others report an outage of the store.
            with suppress(TimeoutError, SQLAlchemyError):
                async with self._lock:
                    await self._read()
                    await self._forget_departed()

    async def _read(self) -> None:
        self._changes = await self._stored(stored_replicas)
        self._apply()

    async def _forget_departed(self) -> None:
        """The next pod to get an address must not inherit a cordon."""
        for url in self._seen - self._named().keys():
            if any(change.url == url and not change.added for change in self._changes):
                await self._stored(forget_replica, url)
            await self._forget_ranks(url)
            self._seen.discard(url)

    async def _forget_ranks(self, server_url: str) -> None:
        for change in self._changes:
            if change.url != server_url == split_rank(change.url)[0]:
                await self._stored(forget_replica, change.url)

    def _named(self) -> dict[str, bool]:
        """By the settings or a source, and whether a source has it cordoned."""
        found = {url: cordoned for source in self._sources for url, cordoned in source.found.items()}
        return dict.fromkeys(self._settings.replicas, False) | found

    def _apply(self, at_start: bool = False) -> None:
        named = self._named()
        self._seen |= named.keys()
        kept = members(list(named), self._changes)
        self._fleet.replicas.set_servers(
            {url: kept[url] or named.get(url, False) for url in kept}, not at_start
        )

    async def _stored(self, work: Callable[..., T], *arguments: object) -> T:
        return await self._executor.run(partial(work, self._database, *arguments), timeout_s=_STORE_TIMEOUT_S)

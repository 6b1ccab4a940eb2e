"""Who is in the fleet: the replicas in the settings, with the changes that admins have stored."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Literal, TypeVar

import sqlalchemy
from sqlalchemy.exc import SQLAlchemyError

from gateway.api.errors import ApiError
from gateway.config import Settings
from gateway.replicas.fleet import Fleet
from gateway.store.errors import reason
from gateway.store.replicas import StoredReplica, forget_replica, keep_replica, stored_replicas

log = logging.getLogger(__name__)

T = TypeVar("T")
Action = Literal["add", "cordon", "uncordon", "remove"]

_STORE_TIMEOUT_S = 5.0


def members(configured: Sequence[str], stored: Sequence[StoredReplica]) -> dict[str, bool]:
    """Whether each is cordoned."""
    states = dict.fromkeys(configured, "open") | {
        r.url: r.state for r in stored if r.added or r.url in configured
    }
    kept = {url: state == "cordoned" for url, state in states.items() if state != "removed"}
    return kept or dict.fromkeys(configured, False)


class Roster:
    def __init__(self, settings: Settings, fleet: Fleet, database: sqlalchemy.Engine) -> None:
        self._settings, self._fleet, self._database = settings, fleet, database
        # Its own, so that a store that hangs holds up no other work.
        self._thread = ThreadPoolExecutor(1)
        self._turn = asyncio.Lock()
        fleet.set_members(members(settings.replicas, stored_replicas(database)), gently=False)
        for url in settings.replicas:
            if url not in fleet.replicas:
                log.warning("replica %s stays removed until `warmline replicas add` brings it back", url)

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Take up what is changed through other gateways."""
        task = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def change(self, action: Action, url: str) -> None:
        """In force on return. Raises `ApiError`."""
        try:
            async with self._turn:
                await self._read()
                await self._change(action, url)
                await self._read()
        except (TimeoutError, SQLAlchemyError) as error:
            raise ApiError(503, f"The store failed: {reason(error)}", code="store_unavailable") from None
        log.info("an admin's change to replica %s: %s", url, action)

    async def _change(self, action: Action, url: str) -> None:
        replicas, added = self._fleet.replicas, url not in self._settings.replicas
        if action == "add" and url in replicas:
            return
        if action != "add" and url not in replicas:
            raise ApiError(404, f"{url} is not one of the replicas.", code="not_found", param="url")
        if action == "remove" and len(replicas) == 1:
            raise ApiError(409, "That is the only replica. Add another first.", code="last_replica")
        if action == "cordon":
            await self._stored(keep_replica, StoredReplica(url, "cordoned", added))
        elif (action == "remove") == added:
            # It is now as the settings have it.
            await self._stored(forget_replica, url)
        else:
            await self._stored(keep_replica, StoredReplica(url, "open" if added else "removed", added))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(self._settings.health_interval_s)
            # Others report an outage of the store.
            with suppress(TimeoutError, SQLAlchemyError):
                async with self._turn:
                    await self._read()

    async def _read(self) -> None:
        self._fleet.set_members(members(self._settings.replicas, await self._stored(stored_replicas)))

    async def _stored(self, work: Callable[..., T], *arguments: object) -> T:
        async with asyncio.timeout(_STORE_TIMEOUT_S):
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, work, self._database, *arguments
            )

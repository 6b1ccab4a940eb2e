"""A point in a run at which no call is in flight, so that a replica can be replaced without failing any."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Midway:
    def __init__(self, calls_before: int | None) -> None:
        """With None there is no such point."""
        self._calls_before, self._started, self._ended = calls_before, 0, 0
        self._is_quiet, self._resumed = asyncio.Event(), asyncio.Event()
        self._note_if_quiet()

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        """Around each call. Those after the point wait here until `resume`."""
        if self._started == self._calls_before:
            await self._resumed.wait()
        self._started += 1
        try:
            yield
        finally:
            self._ended += 1
            self._note_if_quiet()

    async def reached(self, playing: asyncio.Task[None]) -> bool:
        """False if the run ended first, as it does when many calls fail."""
        quiet = asyncio.create_task(self._is_quiet.wait())
        await asyncio.wait([playing, quiet], return_when=asyncio.FIRST_COMPLETED)
        quiet.cancel()
        return not playing.done()

    def resume(self) -> None:
        self._resumed.set()

    def _note_if_quiet(self) -> None:
        if self._ended == self._calls_before:
            self._is_quiet.set()

"""Work that runs beside the calls: tasks that outlive one, and long work in a thread."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import lru_cache
from typing import Any, TypeVar

from gateway.prompt.effort import TooMuchWork, within

log = logging.getLogger(__name__)

T = TypeVar("T")

# Passes over a larger request than this would stall other streams, even if all of it has been seen before.
LARGE_BYTES = 2**20
_RESTART_S = 1.0

# Whom the running task works for.
current_tenant: ContextVar[str | None] = ContextVar("current_tenant", default=None)


async def in_thread_if_long(work: Callable[[], T], size_bytes: int, max_new_bytes: int = 2**17) -> T:
    """In place unless it reads too much that is new, since a thread costs more than most calls' work."""
    if size_bytes <= LARGE_BYTES:
        with suppress(TooMuchWork):
            return within(max_new_bytes, work)
    return await in_thread(work, size_bytes)


async def in_thread(work: Callable[[], T], size_bytes: int) -> T:
    """Each tenant has a thread for large requests and one for the rest, so a flood delays only its like."""
    thread = _thread(current_tenant.get(), size_bytes > LARGE_BYTES)
    return await asyncio.get_running_loop().run_in_executor(thread, copy_context().run, work)


@lru_cache(64)
def _thread(_tenant: str | None, _is_large: bool) -> ThreadPoolExecutor:
    """One that drops out of the cache ends when its work is done."""
    return ThreadPoolExecutor(1, "tenant")


class TaskSet:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def running(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.adopt(task)
        return task

    def keep_running(self, loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """For work that lasts as long as the gateway. It is started again if it fails."""

        async def supervise() -> None:
            while True:
                try:
                    return await loop()
                except Exception:
                    log.exception("a background loop failed, and is started again")
                await asyncio.sleep(_RESTART_S)

        self.start(supervise())

    def adopt(self, task: asyncio.Task[None] | None) -> None:
        if task:
            self._tasks.add(task)
            task.add_done_callback(self._finished)

    async def wait(self, timeout_s: float | None = None) -> None:
        """For those that are running now."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    async def close(self, grace_s: float = 0.0) -> None:
        """Stop what is not done by then, and wait for it to clean up."""
        await self.wait(grace_s)
        for task in self._tasks:
            task.cancel()
        await self.wait()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            log.error("background work failed", exc_info=fault)

"""Work that runs beside the calls: tasks that outlive one, and long work in a thread."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from gateway.prompt.effort import TooMuchWork, within

log = logging.getLogger(__name__)

T = TypeVar("T")

# Passes over a larger request than this would stall other streams, even if all of it has been seen before.
_INLINE_BYTES = 2**20


async def in_thread_if_long(work: Callable[[], T], size_bytes: int, max_new_bytes: int = 2**17) -> T:
    """In place unless it reads too much that is new, since a thread costs more than most calls' work."""
    if size_bytes <= _INLINE_BYTES:
        with suppress(TooMuchWork):
            return within(max_new_bytes, work)
    return await asyncio.to_thread(work)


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

    def adopt(self, task: asyncio.Task[None] | None) -> None:
        if task:
            self._tasks.add(task)
            task.add_done_callback(self._finished)

    async def close(self, grace_s: float = 0.0) -> None:
        """Stop what is not done by then, and wait for it to clean up."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            log.error("background work failed", exc_info=fault)

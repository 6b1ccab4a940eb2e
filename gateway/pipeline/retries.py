"""The one retry loop, for every kind of call and for replicas and providers alike."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.upstream.attempt import Attempt

T = TypeVar("T")


async def with_retries(
    begin: Callable[[], Awaitable[Attempt]],
    send: Callable[[Attempt], Awaitable[T]],
    end: Callable[[Attempt, BaseException | None], None],
    recovers: Callable[[ApiError | ReplicaFailed, bool], Awaitable[bool]],
) -> T:
    """Every attempt that is begun is ended. `recovers` is told whether the one that failed gave output."""
    while True:
        has_output = False
        try:
            attempt = await begin()
            try:
                taken = await send(attempt)
            except BaseException as failure:
                has_output = attempt.reply.has_output
                attempt.reply.has_broken = isinstance(failure, Exception)
                attempt.end(isinstance(failure, ApiError | ReplicaFailed))
                end(attempt, failure)
                raise
            attempt.end(has_failed=False)
            end(attempt, None)
            return taken
        except (ApiError, ReplicaFailed) as failure:
            if not await recovers(failure, has_output):
                raise

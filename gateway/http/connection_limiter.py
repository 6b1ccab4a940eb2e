"""The limits that hold across a server's connections."""

import heapq
import logging
import time
from typing import Any

log = logging.getLogger(__name__)


class ConnectionLimiter:
    """Its methods take the server's set of `Connection`s."""

    def __init__(self, max_connections: int, max_unsent_bytes: int, timeout_s: float) -> None:
        self._max_connections, self._max_unsent_bytes = max_connections, max_unsent_bytes
        self._timeout_s = timeout_s

    def inspect(self, connections: set[Any]) -> None:
        now_s = time.monotonic()
        for connection in tuple(connections):
            connection.inspect(now_s, self._timeout_s)
        # An answer that is not streamed is written at once, however little of it is read.
        behind = sorted((c for c in connections if c.unsent_bytes), key=lambda c: c.unsent_bytes)
        unsent_bytes = sum(connection.unsent_bytes for connection in behind)
        while unsent_bytes > self._max_unsent_bytes:
            connection = behind.pop()
            log.info("dropped a client with %d bytes unread, to free memory", connection.unsent_bytes)
            unsent_bytes -= connection.unsent_bytes
            connection.transport.abort()

    def make_room(self, connections: set[Any]) -> None:
        """Close those unused for longest, so that idle ones cannot keep a new client or a probe out."""
        if len(connections) > self._max_connections:
            idle = (connection for connection in connections if not connection.is_serving)
            # Many at once, since finding them takes a look at all.
            for connection in heapq.nsmallest(1 + len(connections) // 16, idle, lambda c: c.active_s):
                connections.discard(connection)
                connection.transport.abort()

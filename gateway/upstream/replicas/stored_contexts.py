"""Each model's context, so that neither a restart nor another gateway settles on another."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, select

from gateway.store.executor import StoreExecutor
from gateway.store.sql import lock_out_others, put
from gateway.store.tables import contexts
from gateway.upstream.replicas.context import Context, settled

_REFRESH_S = 30.0
_STORE_TIMEOUT_S = 2.0


class Contexts:
    """While the store fails, this goes by what it has seen itself."""

    def __init__(self, executor: StoreExecutor) -> None:
        self._executor = executor
        self._latest: dict[str, tuple[Context, list[int], float]] = {}

    async def tokens(self, model: str, lengths: Sequence[int]) -> int:
        own, lengths_before, settled_s = self._latest.get(model, (None, [], 0.0))
        if own and sorted(lengths) == lengths_before and time.monotonic() - settled_s < _REFRESH_S:
            return own.tokens

        def settle(connection: Connection) -> Context:
            lock_out_others(connection, "contexts")
            row = connection.execute(select(*contexts.c[1:]).filter_by(model=model)).first()
            context = settled(Context(*row) if row else own, lengths, time.time())
            put(connection, contexts, [(model, *context)])
            return context

        stored = None
        with suppress(TimeoutError):
            stored = await asyncio.wait_for(self._executor.write(settle), _STORE_TIMEOUT_S)
        context = stored or settled(own, lengths, time.time())
        self._latest[model] = context, sorted(lengths), time.monotonic()
        return context.tokens

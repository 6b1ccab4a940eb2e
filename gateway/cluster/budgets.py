"""Tenants' budgets across gateways and restarts.

Each gateway counts what it charges: tokens where the call was taken, and GPU seconds at the leader. It stores
its counts, and reads those of the others. For a tenant that has a budget it also tells them all at once.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import Spent
from gateway.config.settings import SettingsError
from gateway.config.tenant import Tenant
from gateway.store.disk import require_room
from gateway.store.errors import reason
from gateway.store.executor import StoreExecutor
from gateway.store.ledger_tables import DAY_S
from gateway.store.spending import KEPT_DAYS, Count, store_counts, stored_counts
from gateway.tasks import TaskSet
from gateway.tenants.budgets import Budget, budgets_of, month_of, refuse_if_spent
from gateway.tenants.spending import Spending

log = logging.getLogger(__name__)

# Between two exchanges with the store. The short one applies while a tenant with a budget is spending.
_LONGEST_PAUSE_S, _SHORTEST_PAUSE_S = 2.0, 0.2
_TIMEOUT_S, _CLOSE_TIMEOUT_S = 10.0, 2.0


class Budgets:
    """Raises `SettingsError` if the store cannot be read, since a start must not reopen a budget."""

    def __init__(self, tenants: Callable[[str], Tenant], cluster: ClusterClient, database: Engine) -> None:
        self._tenants, self._cluster, self._database = tenants, cluster, database
        self._executor = StoreExecutor(database, readers=1)
        self._spending = Spending(secrets.token_hex(8))
        self._unstored: dict[tuple[str, int], Count] = {}
        # By tenant, the latest count that the others were told. A new leader is told them again.
        self._told: dict[str, Count] = {}
        self._is_due, self._read_day, self._is_failing = asyncio.Event(), _today(), False
        try:
            self._spending.merge(stored_counts(database, month_of(self._read_day).start))
        except SQLAlchemyError as error:
            raise SettingsError(f"cannot read tenants' spending from the store: {reason(error)}") from None
        cluster.on(Spent, lambda _, told: self._spending.merge(told.counts))
        cluster.on_attach.append(self._tell_again)

    def has_any(self, tenant: str) -> bool:
        return self._tenants(tenant).has_budget

    def of(self, tenant: str) -> list[Budget]:
        return budgets_of(tenant, self._tenants(tenant), self._spending, time.time())

    def check(self, tenant: str) -> None:
        """Raises 402."""
        if self.has_any(tenant):
            refuse_if_spent(self.of(tenant), time.time())

    def charge(self, tenant: str, tokens: int = 0, gpu_s: float = 0.0) -> None:
        """Every tenant is counted, so that a budget that is set later covers the whole day or month."""
        if not (tokens or gpu_s):
            return
        count = self._spending.charge(tenant, _today(), tokens, gpu_s)
        self._unstored[tenant, count.day] = count
        if self.has_any(tenant):
            self._told[tenant] = count
            self._cluster.tell(0, Spent([count]))
            self._is_due.set()

    async def flush(self, timeout_s: float = _TIMEOUT_S) -> bool:
        """Store what has been charged so far. False if the store fails."""
        if not (counts := self._unstored.copy()):
            return True
        try:
            await self._executor.run(partial(self._write, list(counts.values())), True, timeout_s)
        except (TimeoutError, SQLAlchemyError) as error:
            if not self._is_failing:
                log.warning("tenants' spending waits in memory until the store takes it: %s", reason(error))
            self._is_failing = True
            return False
        self._unstored = {key: now for key, now in self._unstored.items() if now is not counts.get(key)}
        self._is_failing = False
        return True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = TaskSet()
        tasks.keep_running(self._keep_exchanging)
        try:
            yield
        finally:
            await tasks.close()
            if not await self.flush(_CLOSE_TIMEOUT_S):
                log.warning("the spending that waited in memory is lost, and budgets will lack it")
            self._executor.close()

    async def _keep_exchanging(self) -> None:
        while True:
            await asyncio.sleep(_SHORTEST_PAUSE_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_PAUSE_S - _SHORTEST_PAUSE_S):
                    await self._is_due.wait()
            self._is_due.clear()
            await self.flush()
            # What was last read stays in force. The key store logs an outage.
            with suppress(TimeoutError, SQLAlchemyError):
                await self._read()

    async def _read(self) -> None:
        """Other gateways add to today's counts, and just after midnight to yesterday's."""
        today = _today()
        first_day = today - 1 if today == self._read_day else min(today - 1, month_of(today).start)
        self._spending.merge(await self._executor.run(partial(stored_counts, self._database, first_day)))
        if today != self._read_day:
            self._spending.drop_before(today - KEPT_DAYS)
        self._read_day = today

    def _write(self, counts: list[Count]) -> None:
        require_room(self._database)
        store_counts(self._database, counts)

    def _tell_again(self) -> None:
        if self._told:
            self._cluster.tell(0, Spent(list(self._told.values())))


def _today() -> int:
    return int(time.time() // DAY_S)

"""Tenants' limits and budgets across gateways. Only a tenant that has one waits for the leader's word."""

from collections.abc import Callable

from gateway.cluster.budgets import Budgets
from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import Admit, End, Permission, Reserve, Reserved
from gateway.config.tenant import Tenant
from gateway.tenants.limits import Cost


class Quotas:
    def __init__(self, tenants: Callable[[str], Tenant], cluster: ClusterClient, budgets: Budgets) -> None:
        self._tenants, self._cluster, self._budgets = tenants, cluster, budgets

    async def admit(self, tenant: str) -> int:
        """A slot to `close`, or 0 if there is no limit. Raises 402 or 429, which cost the tenant nothing."""
        limits = self._tenants(tenant)
        if limits.has_budget:
            self._budgets.check(tenant)
        elif not (limits.requests_per_minute or limits.tokens_per_minute or limits.concurrency):
            return 0
        await self._cluster.ask(Admit(tenant), Permission, slot := self._cluster.next_number())
        self._cluster.open[slot] = Admit(tenant, held_tokens=0)
        return slot

    async def reserve(self, slot: int, cost: Cost) -> None:
        """Raises 402 or 429 if others took the balance while the body was read."""
        if not isinstance(held := self._cluster.open.get(slot), Admit):
            return
        self._budgets.check(held.tenant)
        if self._tenants(held.tenant).tokens_per_minute or cost.prompts > 1:
            given = await self._cluster.ask(Reserve(slot, cost), Reserved)
            self._cluster.open[slot] = Admit(held.tenant, given.tokens)

    def close(self, tenant: str, slot: int, used_tokens: int, output_tokens: int = 0) -> None:
        self._budgets.charge(tenant, used_tokens)
        if slot:
            self._cluster.end(slot, End(used_tokens=used_tokens, output_tokens=output_tokens))

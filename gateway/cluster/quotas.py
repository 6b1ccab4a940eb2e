"""Tenants' limits across gateways. Only a tenant that has a limit waits for the leader's word."""

from collections.abc import Callable

from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import Admit, End, Permission, Reserve, Reserved
from gateway.config.tenant import Tenant
from gateway.tenants.limits import Cost


class Quotas:
    def __init__(self, tenants: Callable[[str], Tenant], cluster: ClusterClient) -> None:
        self._tenants, self._cluster = tenants, cluster

    async def admit(self, tenant: str) -> int:
        """A slot to `close`, or 0 if there is no limit. Raises 429, which costs the tenant nothing."""
        limits = self._tenants(tenant)
        if not (limits.requests_per_minute or limits.tokens_per_minute or limits.concurrency):
            return 0
        await self._cluster.ask(Admit(tenant), Permission, slot := self._cluster.next_number())
        self._cluster.open[slot] = Admit(tenant, held_tokens=0)
        return slot

    async def reserve(self, slot: int, cost: Cost) -> None:
        """Raises 429 if others took the balance meanwhile."""
        held = self._cluster.open.get(slot)
        if isinstance(held, Admit) and (self._tenants(held.tenant).tokens_per_minute or cost.prompts > 1):
            given = await self._cluster.ask(Reserve(slot, cost), Reserved)
            self._cluster.open[slot] = Admit(held.tenant, given.tokens)

    def close(self, slot: int, used_tokens: int, output_tokens: int = 0) -> None:
        if slot:
            self._cluster.end(slot, End(used_tokens=used_tokens, output_tokens=output_tokens))

"""Tenants' limits across gateways. Only a tenant that has a limit waits for a turn."""

import time

from gateway.peers.peers import Peers
from gateway.tenants.limits import Balances, Limiter, Reservation, Spent


class Quotas:
    def __init__(self, limiter: Limiter, peers: Peers) -> None:
        self._limiter, self._peers = limiter, peers
        limiter.tell = peers.tell
        peers.on(Spent, lambda gateway, news: limiter.hear_spent(gateway, news, time.monotonic()))
        peers.on(Balances, lambda gateway, news: limiter.hear_balances(gateway, news, time.monotonic()))
        peers.on_meeting.append(lambda: peers.tell(limiter.balances(time.monotonic())))
        peers.on_parting.append(limiter.forget_gateway)

    async def admit(self, tenant: str) -> Reservation:
        """Raises 429, which costs the tenant nothing. The ticket must be closed."""

        def admit() -> Reservation:
            return self._limiter.admit(tenant, time.monotonic(), self._peers.silent)

        if not self._peers.count or not self._limiter.limits(tenant, time.monotonic()):
            return admit()
        return await self._peers.in_turn(admit, undo=lambda ticket: ticket.close(0, time.monotonic()))

    async def reserve(self, ticket: Reservation, tokens: int) -> None:
        """Raises 429 if others took the balance meanwhile."""
        if ticket.counts_tokens:
            await self._peers.in_turn(lambda: ticket.reserve(tokens, time.monotonic()))
        else:
            ticket.reserve(tokens, time.monotonic())

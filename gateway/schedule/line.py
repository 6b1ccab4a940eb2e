"""The calls that wait: interactive before batch, the tenant that holds least first, then the oldest turn."""

import heapq
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from gateway.schedule.ticket import Ticket

# How far down the line a replica with room looks, so that its work does not grow with the line.
_WINDOW = 8

_Lane = tuple[bool, str]


class Line:
    def __init__(self, tenant_tokens: Counter[str]) -> None:
        self._tenant_tokens = tenant_tokens
        self._by_arrival: OrderedDict[Ticket, None] = OrderedDict()
        # Each set of replicas has a line of its own, so that one model's calls never hold up another's.
        self._pools: dict[frozenset[str], dict[_Lane, list[Ticket]]] = {}
        self._by_home: dict[str | None, dict[Ticket, None]] = {}
        self.by_tenant: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._by_arrival)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._by_arrival

    def __iter__(self) -> Iterator[Ticket]:
        """The longest waiting first."""
        return iter(self._by_arrival)

    def add(self, ticket: Ticket) -> None:
        self._by_arrival[ticket] = None
        self._by_home.setdefault(ticket.demand.warm_on, {})[ticket] = None
        self.by_tenant[ticket.demand.tenant] += 1
        self._join_pool(ticket)

    def remove(self, ticket: Ticket) -> None:
        home, tenant = ticket.demand.warm_on, ticket.demand.tenant
        del self._by_arrival[ticket], self._by_home[home][ticket]
        if not self._by_home[home]:
            del self._by_home[home]
        self.by_tenant[tenant] -= 1
        if not self.by_tenant[tenant]:
            del self.by_tenant[tenant]
        self._leave_pool(ticket)

    def redirect(self, ticket: Ticket, replicas: frozenset[str]) -> None:
        self._leave_pool(ticket)
        ticket.replicas = replicas
        self._join_pool(ticket)

    def waiting_from(self, replica: str) -> int:
        return len(self._by_home.get(replica, ()))

    def first(self, replica: str) -> Ticket | None:
        return min((lane[0] for lane in self._lanes(replica)), key=self.order, default=None)

    def first_of(self, replicas: frozenset[str]) -> Ticket | None:
        return min((lane[0] for lane in self._pools.get(replicas, {}).values()), key=self.order, default=None)

    def front(self, replica: str) -> list[Ticket]:
        """The first few that may go to the replica, and the latest from it, which may still be warm."""
        lanes = heapq.nsmallest(_WINDOW, self._lanes(replica), key=lambda lane: self.order(lane[0]))
        latest = islice(reversed(self._by_home.get(replica, {})), _WINDOW)
        own = [ticket for ticket in latest if replica in ticket.replicas]
        return [*own, *(ticket for lane in lanes for ticket in lane[: max(1, _WINDOW // len(lanes))])]

    def order(self, ticket: Ticket) -> tuple[bool, int, int]:
        return ticket.demand.batch, self._tenant_tokens.get(ticket.demand.tenant, 0), ticket.rank[1]

    def _lanes(self, replica: str) -> list[list[Ticket]]:
        return [lane for pool, lanes in self._pools.items() if replica in pool for lane in lanes.values()]

    def _join_pool(self, ticket: Ticket) -> None:
        # Tickets share one copy of the set, which also makes it quick to look up.
        ticket.replicas = next((pool for pool in self._pools if pool == ticket.replicas), ticket.replicas)
        lanes = self._pools.setdefault(ticket.replicas, {})
        insort(lanes.setdefault(_lane(ticket), []), ticket, key=attrgetter("rank"))

    def _leave_pool(self, ticket: Ticket) -> None:
        lanes = self._pools[ticket.replicas]
        lanes[_lane(ticket)].remove(ticket)
        if not lanes[_lane(ticket)]:
            del lanes[_lane(ticket)]
        if not lanes:
            del self._pools[ticket.replicas]


def _lane(ticket: Ticket) -> _Lane:
    return ticket.demand.batch, ticket.demand.tenant

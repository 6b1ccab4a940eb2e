"""The calls that wait: interactive before batch, the tenant that holds least first, then the oldest turn."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from gateway.schedule.ticket import Ticket

# How far down the queue a replica with room looks, so that its work does not grow with the queue.
_WINDOW = 8

_Lane = tuple[bool, str]
_deadline_s = attrgetter("deadline_s")


class WaitQueue:
    def __init__(self, tenant_tokens: Counter[str]) -> None:
        self._tenant_tokens = tenant_tokens
        self._by_deadline: list[Ticket] = []
        # Each set of replicas has a line of its own, so that one model's calls never hold up another's.
        self._pools: dict[frozenset[str], dict[_Lane, list[Ticket]]] = {}
        self._leading: dict[frozenset[str], list[list[Ticket]]] = {}
        self._by_home: dict[str | None, dict[Ticket, None]] = {}
        self.by_tenant: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._by_deadline)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._by_home.get(ticket.request.warm_on, ())

    def __iter__(self) -> Iterator[Ticket]:
        """The one whose wait ends soonest first."""
        return iter(self._by_deadline)

    def add(self, ticket: Ticket) -> None:
        insort(self._by_deadline, ticket, key=_deadline_s)
        self._by_home.setdefault(ticket.request.warm_on, {})[ticket] = None
        self.by_tenant[ticket.request.tenant] += 1
        self._join_pool(ticket)

    def remove(self, ticket: Ticket) -> None:
        home, tenant = ticket.request.warm_on, ticket.request.tenant
        start = bisect_left(self._by_deadline, ticket.deadline_s, key=_deadline_s)
        del self._by_deadline[self._by_deadline.index(ticket, start)], self._by_home[home][ticket]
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

    def calls_from(self, replica: str) -> int:
        return len(self._by_home.get(replica, ()))

    def reorder(self) -> None:
        """Take note of what each tenant now holds. Doing so for every replica would cost too much."""
        self._leading.clear()

    def first(self, replica: str) -> Ticket | None:
        firsts = [self._leading_lanes(pool)[0][0] for pool in self._pools if replica in pool]
        return min(firsts, key=self.order, default=None)

    def first_of(self, replicas: frozenset[str]) -> Ticket | None:
        return self._leading_lanes(replicas)[0][0] if replicas in self._pools else None

    def front(self, replica: str) -> list[Ticket]:
        """The first few that may go to the replica, and the latest from it, which may still be warm."""
        lanes = [lane for pool in self._pools if replica in pool for lane in self._leading_lanes(pool)]
        latest = islice(reversed(self._by_home.get(replica, {})), _WINDOW)
        own = [ticket for ticket in latest if replica in ticket.replicas]
        return [*own, *(ticket for lane in lanes for ticket in lane[: max(1, _WINDOW // len(lanes))])]

    def order(self, ticket: Ticket) -> tuple[bool, int, int]:
        return ticket.request.batch, self._tenant_tokens.get(ticket.request.tenant, 0), ticket.rank[1]

    def _leading_lanes(self, pool: frozenset[str]) -> list[list[Ticket]]:
        if pool not in self._leading:
            lanes = self._pools[pool].values()
            self._leading[pool] = heapq.nsmallest(_WINDOW, lanes, key=lambda lane: self.order(lane[0]))
        return self._leading[pool]

    def _join_pool(self, ticket: Ticket) -> None:
        # Tickets share one copy of the set, which also makes it quick to look up.
        ticket.replicas = next((pool for pool in self._pools if pool == ticket.replicas), ticket.replicas)
        lanes = self._pools.setdefault(ticket.replicas, {})
        insort(lanes.setdefault(_lane(ticket), []), ticket, key=attrgetter("rank"))
        self.reorder()

    def _leave_pool(self, ticket: Ticket) -> None:
        self.reorder()
        lanes = self._pools[ticket.replicas]
        lanes[_lane(ticket)].remove(ticket)
        if not lanes[_lane(ticket)]:
            del lanes[_lane(ticket)]
        if not lanes:
            del self._pools[ticket.replicas]


def _lane(ticket: Ticket) -> _Lane:
    return ticket.request.batch, ticket.request.tenant

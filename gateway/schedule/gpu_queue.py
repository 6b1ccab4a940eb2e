"""The calls that a replica has room to keep, and wait until its GPU has room to run them.

The engine would queue them too, but first come, first served: a batch job that fills a large RAM tier would
stand in front of every interactive call.
"""

from collections import Counter
from functools import partial

from gateway.schedule.residency import Resident, Tally
from gateway.schedule.ticket import Allocation


class GpuQueue:
    """Interactive before batch, then the tenant that runs least, then the oldest call."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[bool, str], dict[Allocation, Resident]] = {}
        self._sent: dict[Allocation, Resident] = {}
        self._tally, self._tenant_tokens = Tally(), Counter[str]()

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def add(self, lease: Allocation, tokens: int) -> None:
        """`tokens` are those beyond its head."""
        request, lease.send_now = lease.request, partial(self._send, lease)
        lane = self._lanes.setdefault((request.batch, request.tenant), {})
        lane[lease] = Resident(lease, request.tenant, lease.resident.head, tokens)

    def fill(self, limit_tokens: float) -> None:
        while self._lanes and self._tally.tokens <= limit_tokens:
            lane = min(self._lanes, key=lambda lane: (lane[0], self._tenant_tokens[lane[1]]))
            self._send(next(iter(self._lanes[lane])))

    def remove(self, lease: Allocation) -> None:
        if lease.send_now:
            self._dequeue(lease)
        elif call := self._sent.pop(lease, None):
            self._count(call, -1)

    def _send(self, lease: Allocation) -> None:
        call = self._sent[lease] = self._dequeue(lease)
        self._count(call, 1)
        if lease.on_sent:
            lease.on_sent()

    def _dequeue(self, lease: Allocation) -> Resident:
        key, lease.send_now = (lease.request.batch, lease.request.tenant), None
        call = self._lanes[key].pop(lease)
        if not self._lanes[key]:
            del self._lanes[key]
        return call

    def _count(self, call: Resident, sign: int) -> None:
        self._tally.add(call, sign)
        self._tenant_tokens[call.tenant] += sign * call.tokens
        if not self._tenant_tokens[call.tenant]:
            del self._tenant_tokens[call.tenant]

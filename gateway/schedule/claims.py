"""The claims of conversations that are running a tool: how long each lasts, and when it lapses."""

import heapq
import itertools
import math
from collections.abc import Iterator

from gateway.schedule.gaps import Gaps
from gateway.schedule.replica_state import ReplicaState
from gateway.schedule.request import Sequel
from gateway.schedule.residency import CachedHead, Resident

_LEAST_SWEPT = 1024


class Claims:
    def __init__(self) -> None:
        self.gaps, self._serial = Gaps(), itertools.count()
        self._deadlines: list[tuple[float, int, ReplicaState, Resident]] = []
        self._sweep_at = _LEAST_SWEPT

    @property
    def next_lapse_s(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def length_s(self, state: ReplicaState, head: CachedHead, tokens: int) -> float:
        """`tokens` are those beyond the head."""
        if tokens <= 0:
            return 0.0
        return self.gaps.claim_s(state.miss_s(tokens, head.tokens), tokens / state.capacity.tokens)

    def watch(self, state: ReplicaState, resident: Resident) -> None:
        if resident.claim_until_s is not None:
            heapq.heappush(self._deadlines, (resident.claim_until_s, next(self._serial), state, resident))
        # Behind one long claim, the deadlines of all that were taken up meanwhile would pile up.
        if len(self._deadlines) >= self._sweep_at:
            self._deadlines = [each for each in self._deadlines if each[3].claim_until_s == each[0]]
            heapq.heapify(self._deadlines)
            self._sweep_at = max(_LEAST_SWEPT, 2 * len(self._deadlines))

    def came_back(self, state: ReplicaState, resident: Resident, now_s: float) -> bool:
        """Whether its work is in progress. A user who answers as quickly as a tool is an agent's harness."""
        gap_s = now_s - resident.idle_since_s
        if resident.sequel is Sequel.ROUND:
            self.gaps.returned(gap_s, resident.lapsed)
            return True
        return resident.sequel is Sequel.TURN and gap_s < self.length_s(state, resident.head, resident.tokens)

    def lapse(self, now_s: float) -> Iterator[ReplicaState]:
        """End the claims whose time is up, and give their replicas."""
        while self._deadlines:
            until_s, _, state, resident = self._deadlines[0]
            # Otherwise it was taken up or given up meanwhile.
            if resident.claim_until_s == until_s:
                if until_s > now_s:
                    return
                resident.lapsed = True
                self.gaps.lapsed()
                state.residency.unclaim(resident)
                yield state
            heapq.heappop(self._deadlines)

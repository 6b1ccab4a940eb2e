"""Have a peer confirm an engine's refusal, since a replica that is set up wrongly refuses good calls."""

import time

from gateway.protocol.errors import ApiError
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.pool import ReplicaPool

# For how long a refusal waits for room on a peer, if it comes from a replica that serves other calls.
_LONGEST_WAIT_S = 1.0


class SecondOpinion:
    """For one call, which `refuser` has refused."""

    def __init__(self, refuser: Replica, refusal: ApiError) -> None:
        self.refuser, self._asked_s = refuser, time.monotonic()
        # Not the error itself, whose traceback would tie the call and its body into a cycle.
        self._status, self._message, self._param = refusal.status, refusal.message, refusal.param

    def refusal(self) -> ApiError:
        return ApiError(self._status, self._message, param=self._param)

    def peers(self, urls: list[str], pool: ReplicaPool) -> list[str]:
        """Those to ask. Raises the refusal if it is to stand."""
        is_late = time.monotonic() - self._asked_s > _LONGEST_WAIT_S
        peers = [url for url in urls if url != self.refuser.url]
        if not peers or (is_late and not self.refuser.refusals.is_streak):
            raise self.refusal()
        # One that has just refused a call may be set up the same way, and would look idle.
        return [url for url in peers if not pool[url].refusals.in_a_row] or peers

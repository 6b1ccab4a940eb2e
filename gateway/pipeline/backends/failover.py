"""Which replicas one call may still go to, and what its failures say of them."""

import logging
import time

from gateway.pipeline.backends.second_opinion import SecondOpinion
from gateway.protocol.errors import ApiError, ReplicaDeclined, ReplicaFailed, ReplicaUnreachable, unavailable
from gateway.protocol.model_tasks import Task
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import ReplicaCrashed
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.health import Replica

log = logging.getLogger(__name__)

# A request that fails everywhere must not be offered to every replica.
_MAX_FAILED_REPLICAS = 3


class Failover:
    """`features` are the parts of the request that one replica may refuse while its peers serve them."""

    def __init__(self, fleet: Fleet, model: str, task: Task, features: frozenset[str]) -> None:
        self._fleet, self._model, self._task, self._features = fleet, model, task, features
        # By replica, how the call failed there and when.
        self._failures: dict[str, tuple[ReplicaFailed, float]] = {}
        # Of the latest attempt.
        self._url = ""
        # The one that has just refused it, until a peer is asked.
        self._refuser: Replica | None = None
        self._opinion: SecondOpinion | None = None

    def replicas(self, needs_vllm: bool) -> list[str]:
        """For the next attempt. Raises the call's error if there is none."""
        model, pool, self._refuser = self._model, self._fleet.replicas, None
        replicas = self._fleet.replicas_for(model, needs_vllm, self._task)
        if self._failures:
            replicas = [url for url in replicas if url not in self._failures]
            reached = [
                each for each, _ in self._failures.values() if not isinstance(each, ReplicaUnreachable)
            ]
            if reached and (not replicas or len(reached) >= _MAX_FAILED_REPLICAS):
                raise _failed(reached[-1])
        if not replicas:
            raise unavailable(f"No replica of `{model}` is up.")
        replicas = pool.suited_to(self._features, replicas, time.monotonic())
        return self._opinion.peers(replicas, pool) if self._opinion else replicas

    def on_output(self) -> None:
        if opinion := self._opinion:
            self._opinion = None
            opinion.refuser.refused_wrongly(self._features)

    def end(self, attempt: Attempt, failure: BaseException | None) -> None:
        replica, self._url = self._fleet.replicas[attempt.replica], attempt.replica
        # No model runs for it, so it says nothing of the replica's other calls.
        if self._task == "tokenize":
            return
        if failure is None:
            replica.refusals.served(self._features)
            self.on_output()
            self._blame_failures()
        # The gateway's own errors have a code.
        elif isinstance(failure, ApiError) and not (failure.code or attempt.reply.has_output):
            replica.refusals.in_a_row += 1
            self._refuser = replica

    def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        if isinstance(failure, ApiError):
            return not is_streaming and self._asks_a_peer(failure)
        # A copy, since the traceback would tie the call and its body into a cycle.
        self._failures[self._url] = type(failure)(*failure.args), time.monotonic()
        if not isinstance(failure, ReplicaUnreachable):
            log.warning("replica %s %s", self._url, failure)
        if is_streaming:
            raise _failed(failure) from None
        return True

    def _asks_a_peer(self, error: ApiError) -> bool:
        if self._opinion:
            # Unless the peer answers, the first refusal stands.
            raise self._opinion.refusal() from None
        if self._refuser:
            self._opinion = SecondOpinion(self._refuser, error)
        return bool(self._opinion)

    def _blame_failures(self) -> None:
        """A failure may be the request's doing. Once another replica has served it, it was not."""
        for url, (failure, at_s) in self._failures.items():
            if not isinstance(failure, ReplicaUnreachable | ReplicaDeclined):
                replica = self._fleet.replicas[url]
                replica.outlier_detector.blamed(f"its calls fail: it {failure}", at_s, time.monotonic())
                # It may pass trial calls and serve all others, and so never be ejected.
                if self._features and replica.up and not isinstance(failure, ReplicaCrashed):
                    replica.refused_wrongly(self._features)


def _failed(failure: ReplicaFailed) -> ApiError:
    return ApiError(502, f"The call failed: the engine {failure}.", code="replica_failed")

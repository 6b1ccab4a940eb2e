"""Place calls only where the quarantine lets them go, and tell it how each ends."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.cluster.messages import Message, Place, Placed, Refused, Running
from gateway.cluster.placer import Placement, Placer
from gateway.protocol.errors import ApiError
from gateway.schedule.quarantine import Quarantine, Run
from gateway.schedule.request import Copy, Outcome
from gateway.schedule.scheduler import Scheduler
from gateway.upstream.fleet import Fleet

log = logging.getLogger(__name__)

# The code of a refusal that only means "ask again soon". No client sees it.
HELD = "held"
QUARANTINED = "request_quarantined"


@dataclass(slots=True)
class _Guarded:
    copy: Copy
    # Where its gateway would send it, and since when that has been asking.
    replicas: list[str]
    since_s: float
    run: Run | None = None


class GuardedPlacer(Placer):
    """`on_refused` is given the key of each request that is refused from now on."""

    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, quarantine: Quarantine, on_refused: Callable[[bytes], None]
    ) -> None:
        super().__init__(fleet, scheduler)
        self._quarantine, self._on_refused = quarantine, on_refused
        self._guarded: dict[Placement, _Guarded] = {}
        quarantine.forget_runs()

    def place(self, asked: Place, tell: Callable[[Message], None]) -> Placement:
        if (copy := asked.request.copy) is None:
            return super().place(asked, tell)
        call = _Guarded(copy, asked.replicas, time.monotonic() - copy.held_s)
        if not (allowed := self._allowed(call)):
            raise self._refusal(call)
        asked = asked if allowed is asked.replicas else replace(asked, replicas=allowed)
        placement = super().place(asked, lambda word: tell(self._checked(call, word)))
        self._guarded[placement] = call
        return placement

    def look_again(self, placement: Placement, replicas: list[str]) -> None:
        if (call := self._guarded.get(placement)) and not call.run:
            call.replicas = replicas
            replicas = self._allowed(call) or replicas
        super().look_again(placement, replicas)

    def resume(self, call: Running) -> Placement:
        placement, now_s = super().resume(call), time.monotonic()
        if copy := call.request.copy:
            run = self._quarantine.start(copy, call.replica, 0, now_s)
            run.output_s = now_s if call.is_prefilled else None
            self._guarded[placement] = _Guarded(copy, [call.replica], now_s, run)
        return placement

    def prefilled(self, placement: Placement) -> None:
        super().prefilled(placement)
        if (call := self._guarded.get(placement)) and call.run:
            call.run.output_s = time.monotonic()

    def end(self, placement: Placement, outcome: Outcome) -> None:
        if (call := self._guarded.pop(placement, None)) and (run := call.run):
            request, now_s = placement.ticket.request, time.monotonic()
            if outcome.has_crashed and (cost := self._quarantine.crashed(run, now_s)):
                message = "a request of tenant %s, in conversation %s, is quarantined: %s crashed under it"
                log.warning(message, request.tenant, request.conversation, " and ".join(cost))
                self._on_refused(call.copy.key)
            self._quarantine.end(run, outcome.is_answered, now_s)
            if outcome.token_s and (replica := self._fleet.replicas.get(run.replica)):
                replica.pace.observe(request.call, outcome.token_s)
        super().end(placement, outcome)

    def _allowed(self, call: _Guarded) -> list[str]:
        if self._quarantine.refused_for_s(call.copy.key, now_s := time.monotonic()):
            return []
        return self._quarantine.allowed(call.copy, call.replicas, call.since_s, now_s)

    def _checked(self, call: _Guarded, word: Message) -> Message:
        """Other copies and suspects may have started while it waited for room."""
        if not isinstance(word, Placed):
            return word
        if word.replica not in self._allowed(call):
            error = self._refusal(call)
            return Refused(error.status, error.message, error.code, dict(error.headers))
        prefill_s = self.scheduler.state(word.replica).backlog.wait_s(now_s := time.monotonic())
        call.run = self._quarantine.start(call.copy, word.replica, prefill_s, now_s)
        return word

    def _refusal(self, call: _Guarded) -> ApiError:
        if not (left_s := self._quarantine.refused_for_s(call.copy.key, time.monotonic())):
            return ApiError(503, "The call must wait for another to be tried.", code=HELD)
        message = (
            "Two engines crashed while they were working on this request, so it is refused for "
            f"{math.ceil(left_s)} more seconds. Change the request. Other requests are not affected."
        )
        return ApiError(400, message, code=QUARANTINED, headers={"x-should-retry": "false"})

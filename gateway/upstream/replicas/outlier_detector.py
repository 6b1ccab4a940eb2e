"""Whether a replica is in service, and how it comes back. No I/O; the clock is an argument."""

from dataclasses import dataclass
from math import inf

SLOW_START_S = 30.0
_LEAST_WEIGHT = 0.1
# In health checks' intervals.
_LONGEST_REST = 32
# After this long in service, earlier ejections are forgotten.
_RESET_AFTER_S = 300.0
_FAILURES_IN_A_ROW = 3


@dataclass(slots=True)
class OutlierDetector:
    """up → ejected, and resting → on trial, if its calls were the fault → slow start → up"""

    first_rest_s: float = 2.0
    # False for a replica that the gateway starts with: there is no other to favour.
    slow_start: bool = False
    up: bool = False
    # Why it is not up.
    fault: str | None = None
    # Whether its last health check passed. That can be so while it is ejected.
    answers: bool = False
    ejections: int = 0
    _needs_trial: bool = False
    _rests_until_s: float = -inf
    _up_since_s: float = -inf
    _served_s: float = -inf
    _slow_start_from_s: float = -inf
    # Since its last good answer: calls that failed, and those among them that another replica then served.
    _failures: int = 0
    _blamed: int = 0

    def weight(self, now_s: float) -> float:
        return min(1.0, max(_LEAST_WEIGHT, (now_s - self._slow_start_from_s) / SLOW_START_S))

    def wants_trial(self, now_s: float) -> bool:
        if self.up:
            return self._failures >= _FAILURES_IN_A_ROW
        return self.answers and self._needs_trial and now_s >= self._rests_until_s

    def check_passed(self, now_s: float) -> None:
        self.answers = True
        self._return_if_due(now_s)

    def check_failed(self, fault: str, now_s: float) -> None:
        if self.up:
            self._rest(now_s)
        self.answers, self.fault = False, fault

    def restarted(self, now_s: float) -> None:
        self._slow_start_from_s = now_s

    def cut_rest_short(self) -> None:
        """For a model's last replica."""
        self._rests_until_s = -inf

    def served(self, now_s: float) -> None:
        self._failures, self._blamed, self._served_s = 0, 0, now_s
        # What was already running when it was ejected proves nothing.
        if now_s >= self._rests_until_s:
            self._needs_trial = False
            self._return_if_due(now_s)

    def failed(self) -> None:
        """The request may be at fault, so this alone never ejects."""
        self._failures += 1

    def blamed(self, fault: str, failed_s: float, now_s: float) -> None:
        """Another replica served a call that had failed here."""
        self._blamed += self.up and failed_s >= max(self._up_since_s, self._served_s)
        if self._blamed >= _FAILURES_IN_A_ROW:
            self.eject(fault, now_s)

    def trial_passed(self, now_s: float) -> None:
        self._failures, self._needs_trial = 0, False
        self._return_if_due(now_s)

    def trial_failed(self, fault: str, now_s: float) -> None:
        if self.wants_trial(now_s):
            self._rest(now_s)
            self.fault, self._needs_trial = fault, True

    def eject(self, fault: str, now_s: float) -> None:
        """For a fault that health checks do not show."""
        if self.up:
            self._rest(now_s)
        if self.answers:
            self.fault, self._needs_trial = fault, True

    def _rest(self, now_s: float) -> None:
        if self.up and now_s - self._up_since_s > _RESET_AFTER_S:
            self.ejections = 0
        self._rests_until_s = now_s + self.first_rest_s * min(2**self.ejections, _LONGEST_REST)
        self.up, self.slow_start, self._failures, self._blamed = False, True, 0, 0
        self.ejections += 1

    def _return_if_due(self, now_s: float) -> None:
        if self.answers and not (self.up or self._needs_trial) and now_s >= self._rests_until_s:
            self.up, self.fault, self._up_since_s = True, None, now_s
            if self.slow_start:
                self._slow_start_from_s = now_s

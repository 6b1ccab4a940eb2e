"""Tell a replica that hangs from one that is slow. No I/O; the clock is an argument."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

# A prefill this short is mostly fixed work, and says little of the speed.
_TIMED_TOKENS = 256
# A long context, or a batch that is shared, prefills this much more slowly than the best that was seen.
_PREFILL_MARGIN = 10
_OVERTAKEN_UNTIL_LOST = 3
# The same for decoding, against the slowest of the latest calls, and until one has been timed.
_DECODE_MARGIN, _UNTIMED_TOKEN_S = 10, 1.0
# While the engine has a queue, a call that was passed may be in it: preempted, or of a lower priority.
_QUEUE_PATIENCE = 10


class Timeouts(NamedTuple):
    # Without a sign of work for this long, a replica is sent a trial call.
    quiet_s: float = 5.0
    # How long that call may then take, if the replica's counters can be read.
    trial_s: float = 20.0
    # Where there is less to go by.
    unsure_s: float = 60.0
    # Where silence can be work: an answer that is not streamed, or a tool call that a parser holds back.
    blind_s: float = 600.0
    # Until a faster prefill has been seen.
    prefill_s_per_token: float = 0.05


TIMEOUTS = Timeouts()


@dataclass(slots=True, eq=False)
class OpenCall:
    """One open call."""

    prompt_tokens: int
    streamed: bool
    # When it was sent, or last gave output.
    heard_s: float
    # Ends it as failed, with what the replica did.
    abort: Callable[[str], None]
    has_output: bool = False
    # While the gateway passes on what it has, a slow client may be the one who is silent.
    held: bool = False
    # Trial calls that a replica with no sign of work has answered at once, while this one waited.
    overtaken: int = 0
    # What the engine may generate for it by now without showing any.
    hidden_tokens: float = inf
    # For how long it has had no output since a later call passed it. None until one has.
    passed_for_s: float | None = None


@dataclass(slots=True)
class HangDetector:
    timeouts: Timeouts = field(default_factory=lambda: TIMEOUTS)
    open_calls: set[OpenCall] = field(default_factory=set)
    _work: tuple[float, ...] = ()
    _worked_s: float = -inf
    # When the first trial call of this silence was sent.
    _asked_s: float | None = None
    _prefill_s_per_token: float = inf
    # Hangs that no restart has confirmed. Each may have been a slow engine, and makes the next wait longer.
    _unconfirmed_hangs: int = 0
    # When the latest call that has given output was sent, and when the open calls were last judged.
    _served_from_s: float = -inf
    _judged_s: float = -inf

    def heard(self, flight: OpenCall, now_s: float) -> None:
        if not flight.has_output:
            self._served_from_s = max(self._served_from_s, flight.heard_s)
        flight.heard_s, flight.has_output, flight.overtaken = now_s, True, 0
        self._worked_s, self._asked_s = now_s, None

    def counted(self, work: tuple[float, ...], now_s: float) -> None:
        """Take a reading of the engine's counters, which is empty if it has none."""
        if work != self._work:
            self._work, self._worked_s, self._asked_s = work, now_s, None

    def prefilled(self, new_tokens: int, took_s: float) -> None:
        if new_tokens >= _TIMED_TOKENS:
            self._prefill_s_per_token = min(self._prefill_s_per_token, _PREFILL_MARGIN * took_s / new_tokens)

    def restarted(self) -> None:
        self._asked_s, self._unconfirmed_hangs = None, 0

    def is_working(self, now_s: float) -> bool:
        return now_s - self._worked_s < self.timeouts.quiet_s

    def is_quiet(self, now_s: float) -> bool:
        """Whether calls have waited, with no sign of work, for long enough to send a trial call."""
        if self._asked_s is not None:
            return True
        return not self.is_working(now_s) and bool(self._waiting(now_s - self.timeouts.quiet_s))

    def has_unexplained_wait(self, now_s: float) -> bool:
        """Whether a call has long had no output, and no later one has shown if it is only in the queue."""
        waiting = self._waiting(now_s - self.timeouts.trial_s)
        return any(not flight.has_output and flight.passed_for_s is None for flight in waiting)

    def asked(self, now_s: float) -> None:
        if self._asked_s is None:
            self._asked_s = now_s

    def answered(self, sent_s: float, now_s: float) -> None:
        quiet_s, self._served_from_s = self.timeouts.quiet_s, max(self._served_from_s, sent_s)
        if self._asked_s is not None and now_s - sent_s < quiet_s:
            for flight in self._waiting(sent_s - quiet_s):
                flight.overtaken += 1
        self._worked_s, self._asked_s = now_s, None

    def trial_limit_s(self, passes_checks: bool = True) -> float:
        """How long a trial call may wait behind the open calls, with no sign of work."""
        timeouts, waiting, has_counters = self.timeouts, self._waiting(inf), bool(self._work)
        if has_counters and not passes_checks:
            return timeouts.trial_s
        if not has_counters and not all(flight.streamed for flight in waiting):
            return timeouts.blind_s
        tokens = max((flight.prompt_tokens for flight in waiting if not flight.has_output), default=0)
        limit_s = (timeouts.trial_s if has_counters else timeouts.unsure_s) + self._prefill_s(tokens)
        return min(limit_s * (1 << min(self._unconfirmed_hangs, 2)), timeouts.blind_s)

    def take_hung(self, now_s: float, passes_checks: bool) -> list[OpenCall] | None:
        """If the whole replica hangs, the calls to give up."""
        # The calls that began the silence may be gone: clients that give up early must not hide a hang.
        if self._asked_s is None or now_s - self._asked_s < self.trial_limit_s(passes_checks):
            return None
        self._asked_s, self._unconfirmed_hangs = None, self._unconfirmed_hangs + 1
        return self._waiting(inf)

    def lost(self, now_s: float, busy_calls: int) -> list[OpenCall]:
        """The calls that a replica which serves others is not working on."""
        timeouts, has_counters = self.timeouts, any(self._work)

        def is_lost(flight: OpenCall) -> bool:
            passed_over = has_counters and flight.overtaken >= _OVERTAKEN_UNTIL_LOST
            if flight.has_output:
                return passed_over or now_s - flight.heard_s >= timeouts.blind_s
            # Before the engine counts a call, its server tokenizes it and fetches its media.
            return passed_over and not busy_calls and now_s - flight.heard_s >= timeouts.unsure_s

        return list(filter(is_lost, self._waiting(inf)))

    def passed_over(self, now_s: float, queued_calls: int, token_s: float | None) -> list[OpenCall]:
        """The calls that have had no output for too long since later ones passed them. Call it often.

        An engine starts calls in the order of their arrival, so time in its queue never counts.
        """
        timeouts, found = self.timeouts, []
        step_s, self._judged_s = now_s - self._judged_s, now_s
        token_s = _DECODE_MARGIN * token_s if token_s else _UNTIMED_TOKEN_S
        for flight in self._waiting(self._served_from_s - timeouts.quiet_s):
            if flight.has_output:
                continue
            if flight.passed_for_s is None:
                flight.passed_for_s = 0.0
            else:
                flight.passed_for_s += step_s / (_QUEUE_PATIENCE if queued_calls else 1)
            decode_s = min(flight.hidden_tokens * token_s, timeouts.blind_s if flight.streamed else inf)
            if flight.passed_for_s >= timeouts.unsure_s + self._prefill_s(flight.prompt_tokens) + decode_s:
                found.append(flight)
        return found

    def _prefill_s(self, tokens: int) -> float:
        return tokens * min(self._prefill_s_per_token, self.timeouts.prefill_s_per_token)

    def _waiting(self, since_s: float) -> list[OpenCall]:
        return [flight for flight in self.open_calls if not flight.held and flight.heard_s <= since_s]

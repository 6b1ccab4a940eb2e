"""Keep a request that crashes engines to two replicas, and serve the calls that only ran beside it.

Every call on a crashed replica is a suspect. Its retry is *on probation* until it has got further than it
did before the crash. A replica takes one such retry at a time, so a second crash has one culprit.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway.schedule.request import Copy

REFUSED_S = 600.0
_MOST_CRASHES = 2
# After this long, a suspect shares its replica with others.
_LONGEST_HOLD_S = 5.0
# For a crash's other calls to be reported, and for replicas that died with it to be missed.
_SETTLE_S = 0.1
# A held call that has not asked again by then has lost its client.
_ASKS_WITHIN_S = 0.5
# How far past the point of its crash a call must get. That point is vaguer in an answer that is not streamed.
_STREAM_MARGIN_S, _WHOLE_MARGIN_S = 0.5, 2.0
_MOST_REMEMBERED = 20_000


@dataclass(slots=True, eq=False)
class _Crash:
    replica: str
    at_s: float
    # Whether a request has been refused for it.
    is_explained: bool = False


@dataclass(slots=True, eq=False)
class _Request:
    runs: set["Run"] = field(default_factory=set)
    # Those at which it was present since it was last answered.
    crashes: tuple[_Crash, ...] = ()
    # At the latest of them: for how long the engine had worked on it, and whether it had shown output.
    ran_s: float = 0.0
    had_output: bool = False
    is_answered: bool = False
    until_s: float = math.inf


@dataclass(slots=True, eq=False)
class Run:
    """One copy of a request on one replica."""

    copy: Copy
    request: _Request
    replica: str
    started_s: float
    # How long its prefill should take, with those ahead of it.
    prefill_s: float
    output_s: float | None = None

    @property
    def probation_ends_s(self) -> float:
        ran_s = 0.0 if self.copy.form == "rest" else self.request.ran_s
        if self.copy.form == "whole":
            return self.started_s + 2 * (self.prefill_s + ran_s) + _WHOLE_MARGIN_S
        return math.inf if self.output_s is None else self.output_s + 2 * ran_s + _STREAM_MARGIN_S


class Quarantine:
    def __init__(self) -> None:
        # By key: those with a run, and for a while those that were suspects or came in several copies.
        self._running: dict[bytes, _Request] = {}
        self._remembered: OrderedDict[bytes, _Request] = OrderedDict()
        self._refused_until_s: dict[bytes, float] = {}
        self._runs: defaultdict[str, set[Run]] = defaultdict(set)
        # The latest of each replica.
        self._crashes: dict[str, _Crash] = {}
        # Of each suspect that is held: when it last asked, its turn, and where it could go.
        self._held: dict[bytes, tuple[float, tuple[bool, float], Sequence[str]]] = {}

    def forget_runs(self) -> None:
        """They were placed by a scheduler that is gone, and their ends will not be told."""
        for request in self._running.values():
            request.runs.clear()
        self._running.clear()
        self._runs.clear()

    def refused_for_s(self, key: bytes, now_s: float) -> float:
        return max(0.0, self._refused_until_s.get(key, now_s) - now_s)

    def refuse(self, key: bytes, now_s: float) -> None:
        self._refused_until_s = {each: at_s for each, at_s in self._refused_until_s.items() if at_s > now_s}
        self._refused_until_s[key] = now_s + REFUSED_S

    def allowed(self, copy: Copy, replicas: list[str], since_s: float, now_s: float) -> list[str]:
        """Where a call that has been asking since then may go now. If nowhere, it must soon ask again."""
        request = self._find(copy.key, now_s)
        if request is None or request.is_answered:
            return replicas
        is_overdue = now_s - since_s >= _LONGEST_HOLD_S
        crashed = {crash.replica for crash in request.crashes}
        # Any request could be the one, so its copies share two replicas until one of them is answered.
        used = {run.replica for run in request.runs if not self._crash_under(run)}
        if len(used) + bool(crashed) >= _MOST_CRASHES:
            return [url for url in replicas if url in used] or (replicas if is_overdue else [])
        if not crashed:
            return replicas
        replicas = [url for url in replicas if url not in crashed] or replicas
        return replicas if is_overdue else self._apart(copy.key, request, replicas, now_s)

    def start(self, copy: Copy, replica: str, prefill_s: float, now_s: float) -> Run:
        request = self._running[copy.key] = self._find(copy.key, now_s) or _Request()
        request.runs.add(run := Run(copy, request, replica, now_s, prefill_s))
        self._runs[replica].add(run)
        self._held.pop(copy.key, None)
        return run

    def end(self, run: Run, is_answered: bool, now_s: float) -> None:
        key, request = run.copy.key, run.request
        request.runs.discard(run)
        self._runs[run.replica].discard(run)
        if not self._runs[run.replica]:
            del self._runs[run.replica]
        if not request.runs:
            del self._running[key]
        if is_answered:
            request.crashes, request.is_answered = (), True
            if request.runs:
                self._remember(key, request, now_s)

    def crashed(self, run: Run, now_s: float) -> list[str]:
        """Its replica has crashed. If its request is refused from now on, gives the replicas that it cost."""
        key, request, crash = run.copy.key, run.request, self._crash_under(run)
        if crash is None:
            self._crashes = {url: c for url, c in self._crashes.items() if now_s - c.at_s < REFUSED_S}
            crash = self._crashes[run.replica] = _Crash(run.replica, now_s)
        is_known = any(c.replica == run.replica and c.at_s >= run.started_s for c in request.crashes)
        if is_known or self.refused_for_s(key, now_s):
            return []
        is_on_probation = bool(request.crashes) and crash.at_s < run.probation_ends_s
        request.crashes, request.is_answered = (*request.crashes, crash), False
        if is_on_probation or len(request.crashes) > _MOST_CRASHES:
            self.refuse(key, now_s)
            for each in request.crashes:
                each.is_explained = True
            return [each.replica for each in request.crashes]
        began_s = run.started_s if run.copy.form == "whole" else run.output_s
        request.ran_s = 0.0 if began_s is None else max(0.0, crash.at_s - began_s)
        request.had_output = run.output_s is not None
        self._remember(key, request, now_s)
        return []

    def _apart(self, key: bytes, request: _Request, replicas: list[str], now_s: float) -> list[str]:
        # The likeliest go first: those that the engine had only just begun.
        turn = request.had_output, request.ran_s
        self._held[key] = now_s, turn, replicas
        if now_s - request.crashes[-1].at_s < _SETTLE_S:
            return []
        free = [url for url in replicas if not self._has_suspect(url, now_s)]
        if not free:
            return []
        self._held = {each: held for each, held in self._held.items() if now_s - held[0] < _ASKS_WITHIN_S}
        ahead = sum(other < turn and not {*free}.isdisjoint(urls) for _, other, urls in self._held.values())
        return free if ahead < len(free) else []

    def _has_suspect(self, replica: str, now_s: float) -> bool:
        return any(
            run.request.crashes and now_s < run.probation_ends_s for run in self._runs.get(replica, ())
        )

    def _crash_under(self, run: Run) -> _Crash | None:
        crash = self._crashes.get(run.replica)
        return crash if crash and crash.at_s >= run.started_s else None

    def _find(self, key: bytes, now_s: float) -> _Request | None:
        if request := self._running.get(key):
            return request
        if (request := self._remembered.get(key)) is None or request.until_s <= now_s:
            return None
        # Not while it runs: of two suspects at one crash, the first to be reported must not clear the other.
        request.crashes = tuple(crash for crash in request.crashes if not crash.is_explained)
        return request

    def _remember(self, key: bytes, request: _Request, now_s: float) -> None:
        request.until_s, self._remembered[key] = now_s + REFUSED_S, request
        self._remembered.move_to_end(key)
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.popitem(last=False)

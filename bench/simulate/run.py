"""One run: clients play their conversations through a router to a fleet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from simpy import Environment

from bench.simulate.blocks import Tier
from bench.simulate.profile import Profile
from bench.simulate.replica import Process, Replica
from bench.simulate.routers import ROUTERS
from bench.simulate.workload import Arrival
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.schedule.spans import Span

# As in the chart: how long a replica serves on once it is cordoned.
_LINGER_S = 60.0


@dataclass(slots=True)
class Timings:
    # Without the pauses for tools, which no policy changes.
    turns_s: list[float] = field(default_factory=list)
    first_tokens_s: list[float] = field(default_factory=list)
    # Of the calls that the router held back.
    holds_s: list[float] = field(default_factory=list)
    sent_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    preemptions: int = 0
    refusals: int = 0
    done_s: float = 0.0


class TooSlow(Exception):
    """The 95th-percentile turn is already known to be over the limit."""


class Run:
    def __init__(self, policy: str, replicas: int, profile: Profile, rollout_s: float | None = None) -> None:
        self._clock, self._block_tokens = Environment(), profile.block_tokens
        self._start = partial(
            Replica, self._clock, profile, Tier(profile.disk_tokens // profile.block_tokens)
        )
        self._fleet = {str(number): self._start() for number in range(replicas)}
        self._replaced: list[Replica] = []
        if rollout_s is not None:
            self._clock.process(self._roll_out(rollout_s))
        self._router = ROUTERS[policy](self._clock, list(self._fleet), profile)
        self._timings = Timings()
        # By session, for each call in progress: now, less the time that its turn has taken.
        self._turn_starts_s: dict[str, float] = {}

    def play(self, arrivals: Sequence[Arrival], turn_limit_s: float | None = None) -> Timings:
        """With a limit it may raise `TooSlow`, since an overloaded fleet takes long to simulate."""
        clock, timings = self._clock, self._timings
        if turn_limit_s:
            turns = sum(1 + sum(not call.calls_tool for call in each.script[:-1]) for each in arrivals)
            clock.process(self._watch(turn_limit_s, turns))
        clock.run(clock.all_of([clock.process(self._client(arrival)) for arrival in arrivals]))
        totals = [replica.engine.totals for replica in (*self._fleet.values(), *self._replaced)]
        timings.prefilled_tokens = sum(each.prefilled_tokens for each in totals)
        timings.preemptions = sum(each.preemptions for each in totals)
        timings.refusals, timings.done_s = self._router.refusals, clock.now
        return timings

    def _roll_out(self, at_s: float) -> Process:
        """A successor is ready at once, and calls in progress finish."""
        yield self._clock.timeout(at_s)
        for name in self._fleet:
            self._router.cordon(name)
            yield self._clock.timeout(_LINGER_S)
            self._replaced.append(self._fleet[name])
            self._fleet[name] = self._start()
            self._router.replaced(name)

    def _watch(self, limit_s: float, turns: int) -> Process:
        seen = ended_late = 0
        while True:
            yield self._clock.timeout(max(1, limit_s))
            ended_late += sum(turn_s > limit_s for turn_s in self._timings.turns_s[seen:])
            seen, now_s = len(self._timings.turns_s), self._clock.now
            running_late = sum(now_s - start_s > limit_s for start_s in self._turn_starts_s.values())
            if ended_late + running_late > 0.05 * turns:
                raise TooSlow

    def _client(self, arrival: Arrival) -> Process:
        clock, timings, router = self._clock, self._timings, self._router
        session, turn_s = arrival.session, 0.0
        # For each call so far, its conversation and its replica.
        visits: list[tuple[str, str | None]] = []
        for index, call in enumerate(arrival.script):
            yield clock.timeout(call.pause_s if index else arrival.start_s)
            conversation, home = (f"{session}.{index}", None) if call.parent is None else visits[call.parent]
            tokens, asked_s = call.prompt_tokens, clock.now
            self._turn_starts_s[session] = asked_s - turn_s
            request = SchedulingRequest(
                conversation, tokens, home, call.warm_tokens, head=call.head, head_tokens=call.head_tokens
            )
            passage = yield from router.route(session, request)
            visits.append((conversation, passage.replica))
            if (sent_s := clock.now) > asked_s:
                timings.holds_s.append(sent_s - asked_s)

            router.running_calls[passage.replica] += 1
            blocks = arrival.blocks(call, self._block_tokens)
            answer = self._fleet[passage.replica].send(blocks, tokens, call.output_tokens)
            cached_tokens = yield answer.first_token
            passage.prefilled(tokens, cached_tokens, Span(sent_s, clock.now))
            timings.first_tokens_s.append(clock.now - asked_s)
            yield answer.finished
            router.running_calls[passage.replica] -= 1
            sequel = Sequel.ROUND if call.calls_tool else Sequel.TURN
            passage.release(Outcome(sequel, tokens, cached_tokens, call.output_tokens))

            timings.sent_tokens += tokens
            timings.cached_tokens += cached_tokens
            turn_s += clock.now - asked_s
            del self._turn_starts_s[session]
            if not call.calls_tool or index == len(arrival.script) - 1:
                timings.turns_s.append(turn_s)
                turn_s = 0.0

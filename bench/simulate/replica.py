"""An engine on the simulation's clock."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from simpy import Environment, Event

from bench.simulate.blocks import Tier
from bench.simulate.engine import Engine
from bench.simulate.profile import Profile

Process = Generator[Event, Any, None]


class Answer(NamedTuple):
    # Its value is the cached tokens.
    first_token: Event
    finished: Event


class Replica:
    def __init__(self, clock: Environment, profile: Profile, disk: Tier | None = None) -> None:
        self._clock, self.engine = clock, Engine(profile, disk)
        self._arrival = clock.event()
        # When a run of decode steps began that the engine has not been told of, and when its steps end.
        self._coasting_since_s: float | None = None
        self._free_s = 0.0
        clock.process(self._run())

    def send(self, blocks: Sequence[int], prompt_tokens: int, output_tokens: int) -> Answer:
        answer = Answer(self._clock.event(), self._clock.event())

        def add(_: Event | None = None) -> None:
            self._catch_up()
            self.engine.add(answer, blocks, prompt_tokens, output_tokens)
            if not self._arrival.triggered:
                self._arrival.succeed()

        if read_s := self.engine.disk_read_s(blocks, prompt_tokens):
            self._clock.timeout(read_s).callbacks.append(add)
        else:
            add()
        return answer

    def _run(self) -> Process:
        clock, engine = self._clock, self.engine
        while True:
            if not engine.busy:
                self._arrival = clock.event()
                yield self._arrival
            step = engine.step()
            yield clock.timeout(step.duration_s)
            for token in step.tokens:
                assert isinstance(token.request, Answer)
                if token.first:
                    token.request.first_token.succeed(token.cached_tokens)
                if token.last:
                    token.request.finished.succeed()
            if coast_s := engine.coast_s():
                self._coasting_since_s, self._arrival = clock.now, clock.event()
                yield clock.timeout(coast_s) | self._arrival
                self._catch_up()
                yield clock.timeout(max(0.0, self._free_s - clock.now))

    def _catch_up(self) -> None:
        if (since_s := self._coasting_since_s) is not None:
            self._free_s, self._coasting_since_s = (
                since_s + self.engine.coast(self._clock.now - since_s),
                None,
            )

"""Loads whose length the client's own clock gives, to hold the meter's readings against."""

import time
from collections.abc import Iterator, Sequence

from bench.accept.model import Reading
from bench.accept.plan import Scale
from bench.errors import BenchError
from bench.measure.arms import Arm, Requests
from bench.measure.load import Load
from bench.measure.play import Instruments, Player
from bench.measure.probe import Served
from bench.workloads.model import Call, Workload, text_message
from bench.workloads.text import Filler
from serving.meters import Meter

IDLE, BURSTS, SATURATED = "idle", "bursts", "saturated"
# The bursts, and each rest after one, in the scale's units of time.
_SHAPES = {IDLE: ([0.0], 3.0), BURSTS: ([1.5] * 3, 1.5), SATURATED: ([4.0], 0.0)}


class KnownLoad:
    """Prefills that share nothing. They keep a GPU busy without a gap, which decoding may not.

    Making it warms the engine up, and finds how fast it is.
    """

    def __init__(self, replicas: Sequence[str], served: Served, scale: Scale) -> None:
        tokens = min(scale.load_tokens, (served.context_tokens or 2 * scale.load_tokens) // 2)
        call = Call([text_message("user", Filler("load", served.tokens_per_word).text(tokens))], (), 1)
        self._workload = Workload("", "", lambda _: iter([call]), size=None)
        self._requests = Requests(Arm("", replicas, defeats_cache=True), served.model, 0, served.is_vllm)
        self._clients, self._unit_s = scale.load_calls * len(replicas), scale.load_unit_s
        # An engine's first batch can be slow.
        self._call_s = min(self._burst(self._clients) for _ in range(2)) / self._clients
        self.tokens_per_s = tokens / self._call_s

    def readings(self, meter: Meter) -> Iterator[Reading]:
        calls_a_unit = self._unit_s / self._call_s
        # The meter's next sample could still cover earlier work.
        time.sleep(self._unit_s)
        for name, (bursts, rest) in _SHAPES.items():
            meter.start()
            started_s, loaded_s = time.monotonic(), 0.0
            try:
                for units in bursts:
                    loaded_s += self._burst(max(self._clients, round(units * calls_a_unit))) if units else 0
                    time.sleep(rest * self._unit_s)
            finally:
                wall_s = time.monotonic() - started_s
                usage = meter.stop()
            yield Reading(name, wall_s, loaded_s, usage.busy_s, usage.joules)

    def _burst(self, calls: int) -> float:
        """The seconds for which the engine had work."""
        load = Load(concurrency=self._clients)
        run = Player(self._workload, load, self._requests, Instruments(), lambda _: None).play(calls, 0, None)
        if run.failures:
            raise BenchError(f"{len(run.failures)} of {calls} calls failed. The first: {run.failures[0]}")
        return run.wall_s

import threading

import pytest

from bench import target as target_module
from bench.collect import replay
from bench.errors import BenchError
from bench.summary import compare
from bench.target import Target
from bench.text import Filler
from bench.workloads import CPU_SIZES, GPU_SIZES, agent_turn, long_chat
from serving.meters import Usage
from serving.progress import Progress
from tests.fakes.engine import PREFILL_S_PER_TOKEN, FakeEngine

CHAT = long_chat(CPU_SIZES, Filler("seed"))


class FixedMeter:
    device = "GPU"

    def start(self):
        pass

    def stop(self):
        return Usage(0.5, 100)


def measure(engine, workload):
    with Target(engine.url, [engine.url]) as target:
        return replay(workload, engine.model, target, FixedMeter(), Progress())


def test_the_full_size_agent_turn_sends_425_000_tokens_and_prefills_65_000():
    with FakeEngine(caching=False) as off, FakeEngine() as on, Target(on.url, [on.url]) as target:
        workload = agent_turn(GPU_SIZES, Filler("seed", target.describe().tokens_per_word))
        turn = compare(workload, measure(off, workload), measure(on, workload)).per_turn
    assert [call.body for call in off.received] == [call.body for call in on.received]
    assert turn.on.sent_tokens == turn.off.prefilled_tokens == pytest.approx(425_000, rel=0.02)
    assert turn.on.prefilled_tokens == pytest.approx(65_000, rel=0.02)
    assert turn.saved_s == pytest.approx(
        sum(call.cached_tokens for call in on.received) * PREFILL_S_PER_TOKEN
    )
    assert (turn.on.busy_s, turn.on.joules) == (5, 1000)


def test_prefill_time_recorded_after_the_answer_goes_to_the_right_call():
    with FakeEngine() as engine:
        record = engine.metrics.prefilled
        engine.metrics.prefilled = lambda *figures: threading.Timer(0.03, record, figures).start()
        costs = measure(engine, CHAT)
    expected = [(call.prompt_tokens - call.cached_tokens) * PREFILL_S_PER_TOKEN for call in engine.received]
    assert [cost.prefill_s for cost in costs] == pytest.approx(expected)


@pytest.mark.parametrize(("recordings", "message"), [(0, "did not record"), (2, "served other calls")])
def test_prefill_time_that_is_not_the_calls_own_is_refused(monkeypatch, recordings, message):
    monkeypatch.setattr(target_module, "RECORDING_LIMIT_S", 0.1)
    with FakeEngine() as engine:
        record = engine.metrics.prefilled
        engine.metrics.prefilled = lambda *figures: [record(*figures) for _ in range(recordings)]
        with pytest.raises(BenchError, match=message):
            measure(engine, CHAT)


def test_a_refused_call_gives_the_engines_reason():
    with FakeEngine(context_tokens=100) as engine, pytest.raises(BenchError, match="maximum context length"):
        measure(engine, CHAT)

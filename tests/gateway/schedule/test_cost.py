import random

import pytest

from gateway.schedule.cost import CostModel
from gateway.schedule.spans import Span, Spans

# Seconds for a call, a prefilled token, its attention to one earlier token, and a decoded token.
ENGINES = {
    "gpu": (0.02, 3e-5, 1.5e-9, 0.008),
    "cpu": (0.05, 2e-3, 4e-7, 0.04),
    "slow decode": (0.01, 1e-5, 0, 0.03),
}


def prefill_s(engine, new, cached):
    return engine[1] * new + engine[2] * new * (cached + new / 2)


def feed(model, engine, calls, streamed=False, seed=0):
    rng, now_s = random.Random(seed), seed * 1e6
    for _ in range(calls):
        new, cached = int(rng.lognormvariate(6.5, 1.3)), rng.randrange(20_000)
        decoded, others = 0 if streamed else rng.randrange(200), rng.choice([0, 0, 0, 8])
        took_s = (engine[0] + prefill_s(engine, new, cached) + engine[3] * decoded) * rng.uniform(0.97, 1.03)
        span = Span(now_s, now_s := now_s + took_s * (1 + others / 2))
        model.observe(new, cached, decoded, span, others)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_it_tells_prefill_from_decode_and_waiting(engine, streamed):
    feed(model := CostModel(), engine, 300, streamed)
    for new, cached in [(2000, 10_000), (12_000, 0)]:
        assert model.prefill_s(new, cached) == pytest.approx(prefill_s(engine, new, cached), rel=0.2)


def test_it_follows_a_change_of_hardware():
    feed(model := CostModel(), ENGINES["gpu"], 500)
    slower = [2 * seconds for seconds in ENGINES["gpu"]]
    feed(model, slower, 3000, seed=1)
    assert model.prefill_s(5000, 5000) == pytest.approx(prefill_s(slower, 5000, 5000), rel=0.2)


def test_one_long_answer_is_not_taken_for_a_slow_prefill():
    model = CostModel()
    model.observe(40, 0, 400, Span(0, 4), 0)
    assert 0 < model.prefill_s(40, 0) < 0.05


@pytest.mark.parametrize("together", [4, 12, 64])
@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_a_saturated_replica_is_not_charged_each_prefill_once_for_every_call(engine, together):
    model, rng, now_s = CostModel(), random.Random(0), 0.0
    for _ in range(4):
        sizes = [rng.randrange(2000, 6000) for _ in range(together)]
        span = Span(now_s, now_s := now_s + engine[0] + sum(prefill_s(engine, new, 0) for new in sizes))
        for others, new in enumerate(sizes):
            model.observe(new, 0, 0, span, others)
    # Calls that end together cannot show how much of their time is fixed work, so it may be low.
    assert 0.3 < model.prefill_s(4000, 0) / prefill_s(engine, 4000, 0) < 1.25


def test_spans_count_each_second_once_in_any_order():
    rng, spans, seen = random.Random(0), Spans(), set()
    for _ in range(30):
        seconds = range(start := rng.randrange(200), start + rng.randrange(25))
        assert spans.add(Span(seconds.start, seconds.stop)) == len(set(seconds) - seen)
        seen.update(seconds)


@pytest.mark.parametrize("times_s", [(1.2, 1.3, 1.2), (1.3, 1.1, 1.4), (1.1, 1.2, 1.0)])
def test_noise_in_the_first_whole_answers_does_not_swing_the_cost_of_prefill(times_s):
    model, costs_s = CostModel(), []
    for number, (new, cached, took_s) in enumerate(zip((37, 28, 50), (0, 64, 96), times_s, strict=True)):
        model.observe(new, cached, 39, Span(10 * number, 10 * number + took_s), 0)
        costs_s.append(model.prefill_s(40, 0))
    assert max(costs_s) < 2 * min(costs_s)

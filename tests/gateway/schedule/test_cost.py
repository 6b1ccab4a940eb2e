import random

import pytest

from gateway.schedule.cost import CostModel

# Seconds for a call, a prefilled token, its attention to one earlier token, and a decoded token.
ENGINES = {
    "gpu": (0.02, 3e-5, 1.5e-9, 0.008),
    "cpu": (0.05, 2e-3, 4e-7, 0.04),
    "slow decode": (0.01, 1e-5, 0, 0.03),
}


def prefill_s(engine, new, cached):
    return engine[1] * new + engine[2] * new * (cached + new / 2)


def feed(model, engine, calls, streamed=False, seed=0):
    rng = random.Random(seed)
    for _ in range(calls):
        new, cached = int(rng.lognormvariate(6.5, 1.3)), rng.randrange(20_000)
        decoded, others = 0 if streamed else rng.randrange(200), rng.choice([0, 0, 0, 8])
        took_s = (engine[0] + prefill_s(engine, new, cached) + engine[3] * decoded) * rng.uniform(0.97, 1.03)
        model.observe(new, cached, decoded, took_s * (1 + others / 2), others)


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
    model.observe(40, 0, 400, 4.0, 0)
    assert 0 < model.prefill_s(40, 0) < 0.05

import random

import pytest

from gateway.schedule.busy_time import BusyTime
from gateway.schedule.cost import ATTENTION_TOKENS
from gateway.schedule.spans import Span, Spans


def divided(*calls):
    """Each call is its start, expected prefill, first output or None, end, true prefill, and any size."""
    busy, shares, found = BusyTime(), {}, {}
    events = [(call[at], at, n) for n, call in enumerate(calls) for at in (0, 2, 3) if call[at] is not None]
    for now_s, at, n in sorted(events):
        if at == 0:
            shares[n] = busy.start(calls[n][1], *(calls[n][5:] or (0, 1)), now_s)
        elif at == 2:
            busy.prefilled(shares[n], now_s)
        else:
            found[n] = busy.end(shares[n], calls[n][4], now_s)
    return [found[n] for n in range(len(calls))], busy


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param([(0, 2, 2, 5, 2)], [(2, 3)], id="alone"),
        pytest.param([(0, 3, 3, 7, 3), (0, 0, 3, 7, 0)], [(3, 2), (0, 2)], id="a prefill is its caller's"),
        pytest.param([(0, 2, 2, 4, 2), (1, 2, 4, 6, 2)], [(2, 0), (2, 2)], id="prefills take turns"),
        pytest.param([(0, 0, 0, 10, 0), (2, 0, 6, 6, 4)], [(0, 6), (4, 0)], id="an unforeseen miss"),
        pytest.param([(0, 0, 0, 10, 0), (2, 4, None, 6, 0)], [(0, 8), (0, 2)], id="an unforeseen hit"),
        pytest.param([(0, 0, 0, 10, 0), (2, 9, 3, 5, None)], [(0, 8), (1, 1)], id="output ends a prefill"),
        pytest.param([(0, 0, 0, 10, 0), (2, 0, 4, 4, 50)], [(0, 8), (2, 0)], id="a model that overstates"),
        pytest.param([(0, 0, 0, 4, 0), (0, 0, 4, 5, 4)], [(0, 2), (2, 1)], id="an ended call stays charged"),
        pytest.param([(0, 0, 0, 6, 0, ATTENTION_TOKENS, 1), (0, 0, 0, 6, 0)], [(0, 4), (0, 2)], id="context"),
        pytest.param([(0, 0, 0, 4, 0, 0, 3), (0, 0, 0, 4, 0)], [(0, 3), (0, 1)], id="several answers"),
    ],
)
def test_who_is_charged(calls, expected):
    assert divided(*calls)[0] == [pytest.approx(each) for each in expected]


@pytest.mark.parametrize("seed", range(30))
def test_the_shares_add_up_to_the_busy_time(seed):
    rng, calls, spans = random.Random(seed), [], Spans()
    for _ in range(30):
        start_s, lasts_s = rng.uniform(0, 100), rng.expovariate(1 / rng.choice([0.2, 10]))
        output_s = rng.choice([None, start_s + rng.random() * lasts_s])
        size = rng.randrange(100_000), rng.randint(1, 4)
        prefill_s = rng.choice([None, 0, rng.expovariate(1)])
        calls.append((start_s, rng.expovariate(1), output_s, start_s + lasts_s, prefill_s, *size))
    shares, busy = divided(*calls)
    covered_s = sum(spans.add(Span(call[0], call[3])) for call in calls)
    assert sum(map(sum, shares)) == pytest.approx(covered_s) == busy.take_busy_s(1000)
    assert all(
        min(share) >= 0 and sum(share) <= c[3] - c[0] + 1e-9 for share, c in zip(shares, calls, strict=True)
    )

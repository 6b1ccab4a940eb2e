from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.tenant import Tenant
from gateway.protocol.errors import ApiError
from gateway.store.entry import Entry
from gateway.tenants.limits import Cost, Limiter, charged_tokens


def limited(**limits):
    return Limiter(lambda _: Tenant(**limits))


def prefill(tokens):
    """With one token of output among them."""
    return Cost(tokens - 1, max_output_tokens=1)


def refusal(act, *arguments):
    with pytest.raises(ApiError) as raised:
        act(*arguments)
    assert raised.value.status == 429
    return raised.value.code, int(raised.value.headers["retry-after"])


def test_requests_refill_evenly_and_a_refusal_costs_nothing():
    limiter = limited(requests_per_minute=6)
    for _ in range(6):
        limiter.admit("a", 0)
    assert [refusal(limiter.admit, "a", now_s)[1] for now_s in (0, 4, 9.5)] == [10, 6, 1]
    limiter.admit("b", 9.5)
    limiter.admit("a", 10)
    assert refusal(limiter.admit, "a", 10) == ("rate_limit_exceeded", 10)


def test_a_slot_is_freed_once():
    limiter = limited(concurrency=2)
    first, _ = limiter.admit("a", 0), limiter.admit("a", 0)
    first.close(0, 1)
    first.close(0, 1)
    limiter.admit("a", 1)
    assert refusal(limiter.admit, "a", 1) == ("concurrency_limit_exceeded", 1)


def test_a_reservation_holds_back_a_burst_until_it_is_settled():
    limiter = limited(tokens_per_minute=600, requests_per_minute=2)
    first, second = limiter.admit("a", 0), limiter.admit("a", 0)
    first.reserve(prefill(699), 0)
    assert refusal(second.reserve, prefill(10), 0) == ("token_limit_exceeded", 10)
    first.close(charged_tokens(Entry(input_tokens=699, cached_tokens=690, output_tokens=5)), 0)
    limiter.admit("a", 0).reserve(prefill(595), 0)
    assert refusal(limiter.admit, "a", 0) == ("rate_limit_exceeded", 30)


def test_a_prompt_over_the_minutes_budget_is_admitted_and_paid_off():
    limiter = limited(tokens_per_minute=600)
    limiter.admit("a", 0).close(599, 0)
    large = limiter.admit("a", 0)
    large.reserve(prefill(6000), 0)
    large.close(6000, 100)
    assert refusal(limiter.admit, "a", 100) == ("token_limit_exceeded", 500)


def admitted(limiter, cost, calls=40):
    """Of a burst."""
    slots = []
    with suppress(ApiError):
        for _ in range(calls):
            (slot := limiter.admit("a", 0)).reserve(cost, 0)
            slots.append(slot)
    return slots


@pytest.mark.parametrize(
    ("limit", "cost", "calls"),
    [
        (1000, Cost(10, max_output_tokens=2090), 1),
        (1000, Cost(10), 1),
        (1000, Cost(10, max_output_tokens=90), 10),
        (1000, Cost(10, sequences=128, max_output_tokens=90), 1),
        (200_000, Cost(10, max_output_tokens=32_000), 40),
    ],
)
def test_a_burst_is_held_to_the_output_that_it_may_generate(limit, cost, calls):
    assert len(admitted(limited(tokens_per_minute=limit), cost)) == calls


def test_what_is_set_aside_follows_the_tenants_answers():
    limiter = limited(tokens_per_minute=10_000)
    slots = admitted(limiter, Cost(0))
    assert len(slots) == 3
    assert refusal(limiter.admit, "a", 0) == ("token_limit_exceeded", 14)
    for _ in range(20):
        for slot in slots:
            slot.close(0, 0, output_tokens=50)
        slots = admitted(limiter, Cost(0))
    assert len(slots) == 40
    for slot in slots:
        slot.close(0, 0, output_tokens=5000)
    assert len(admitted(limiter, Cost(0))) == 2


def test_a_client_is_not_told_to_wait_long_for_tokens_that_may_come_back():
    limiter = limited(tokens_per_minute=600)
    admitted(limiter, Cost(0))
    assert refusal(limiter.admit, "a", 0) == ("token_limit_exceeded", 15)


def test_each_raw_prompt_counts_as_a_request():
    assert len(admitted(limited(requests_per_minute=100), Cost(10, prompts=60, sequences=60))) == 2


@given(
    st.integers(0, 50),
    st.integers(0, 5000),
    st.lists(st.tuples(st.floats(0, 20), st.integers(0, 9000), st.integers(0, 9000)), max_size=60),
)
def test_retry_after_is_neither_early_nor_late_and_the_budget_holds(requests, tokens, calls):
    limiter = limited(requests_per_minute=requests, tokens_per_minute=tokens)
    now_s, spent = 0.0, 0
    for number, (pause_s, reserved, used) in enumerate(calls, 1):
        now_s += pause_s
        try:
            ticket = limiter.admit("a", now_s)
        except ApiError as error:
            wait_s = int(error.headers["retry-after"])
            refusal(limiter.admit, "a", now_s + max(0, wait_s - 1.1))
            ticket = limiter.admit("a", now_s := now_s + wait_s)
        assert not requests or number <= requests * (1 + now_s / 60) + 1e-3
        assert not tokens or spent <= tokens * (1 + now_s / 60)
        ticket.reserve(prefill(reserved), now_s)
        ticket.close(used, now_s)
        spent += used

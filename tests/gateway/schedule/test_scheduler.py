import gc
import tracemalloc
from collections import Counter

import pytest

from gateway.schedule.capacity import Capacity
from gateway.schedule.gaps import Gaps
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.schedule.scheduler import Scheduler
from gateway.schedule.spans import Span


class Fleet:
    """Without a sample, the scheduler takes a prefill of 10,000 tokens for a second."""

    def __init__(self, urls="a", kv_tokens=100_000, **options):
        self.scheduler, self.urls, self.now_s, self.latest = Scheduler(**options), list(urls), 0.0, {}
        for url in urls:
            self.scheduler.set_replica(url, kv_tokens)

    def call(self, name, tokens, **fields):
        request = SchedulingRequest(name, tokens, *self.latest.get(name, (None, 0)), **fields)
        return self.scheduler.submit(request, self.urls, self.now_s)

    def answer(self, ticket, sequel=Sequel.ROUND, *counts):
        self.latest[ticket.request.conversation] = ticket.lease.replica, ticket.request.prompt_tokens
        ticket.lease.release(self.now_s, Outcome(sequel, *counts))
        return self.after(0)

    def agent(self, name, tokens, **fields):
        """One that is in the second call of its tool loop."""
        self.answer(self.call(name, tokens, **fields))
        ticket = self.call(name, tokens, **fields)
        ticket.lease.prefilled()
        return ticket

    def after(self, seconds):
        self.now_s += seconds
        return self.scheduler.advance(self.now_s)

    def load(self, url="a"):
        return self.scheduler.load(url, self.now_s)


def test_a_shared_head_does_not_pull_agents_onto_one_replica_and_is_held_once():
    fleet = Fleet("abcd")
    for number in range(12):
        fleet.answer(fleet.call(str(number), 20_100, head="tools", head_tokens=20_000))
    assert Counter(url for url, _ in fleet.latest.values()) == dict.fromkeys("abcd", 3)
    assert fleet.load().claimed_tokens == 20_300


def test_loops_that_end_without_a_sign_do_not_drive_calls_to_where_claims_are_short():
    fleet = Fleet("ab", 10_000_000)
    # A claim is worth little where a miss is cheap.
    fleet.scheduler.costs["b"].observe(10_000, 0, 0, Span(0, 0.001), 0)
    for number in range(20):
        fleet.answer(fleet.call(str(number), 10_000), Sequel.ROUND, None, None, None, True)
        fleet.after(3)
    assert Counter(url for url, _ in fleet.latest.values()) == {"a": 10, "b": 10}


def test_rounds_behind_a_long_claim_take_no_memory_and_both_claims_still_lapse():
    fleet = Fleet("a", 10_000_000)
    fleet.answer(fleet.call("slow", 50_000))
    tracemalloc.start()
    for _ in range(5000):
        fleet.after(1e-6)
        fleet.answer(fleet.call("quick", 50_000))
    # Neither the interpreter's free lists nor other tests' threads are the scheduler's.
    gc.collect()
    own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/gateway/schedule/*")])
    tracemalloc.stop()
    grown_bytes = sum(trace.size for trace in own.traces)
    assert grown_bytes < 300_000 and fleet.load().claimed_tokens == 100_000
    fleet.after(1000)
    assert fleet.load().claimed_tokens == 0


def test_a_rare_head_is_reused_where_it_lies_once_no_replica_is_empty():
    fleet = Fleet("abcd")
    for name in "1234":
        fleet.answer(fleet.call(name, 500), Sequel.TURN)
    for name in "xy":
        fleet.answer(fleet.call(name, 20_100, head="manual", head_tokens=20_000), Sequel.TURN)
    assert fleet.latest["x"] == fleet.latest["y"]


@pytest.mark.parametrize(("queued_tokens", "stays"), [(0, True), (90_000, True), (150_000, False)])
def test_a_warm_conversation_stays_until_the_wait_clearly_exceeds_a_prefill(queued_tokens, stays):
    fleet = Fleet("ab", None)
    fleet.answer(fleet.call("x", 10_000))
    home, _ = fleet.latest["x"]
    fleet.scheduler.submit(SchedulingRequest("y", queued_tokens), [home], 0)
    assert (fleet.call("x", 10_500).lease.replica == home) == stays


def test_a_long_conversation_waits_rather_than_prefill_elsewhere():
    fleet = Fleet("ab", None)
    fleet.answer(fleet.call("x", 100_000))
    home, _ = fleet.latest["x"]
    fleet.scheduler.submit(SchedulingRequest("y", 150_000), [home], 0)
    assert fleet.call("x", 100_500).lease.replica == home


def test_a_prefill_that_must_be_over_moves_nobody():
    fleet = Fleet("ab", None)
    fleet.answer(fleet.call("x", 10_000))
    home, _ = fleet.latest["x"]
    fleet.scheduler.submit(SchedulingRequest("not streamed", 150_000), [home], 0)
    fleet.after(15)
    assert fleet.call("x", 10_500).lease.replica == home


def test_a_draining_replica_keeps_its_own_and_takes_no_other():
    fleet = Fleet("ab")
    fleet.answer(fleet.call("x", 1000))
    home, _ = fleet.latest["x"]
    fleet.scheduler.set_replica(home, 100_000, accepts_new=False)
    assert home not in {fleet.call(str(number), 1000).lease.replica for number in range(10)}
    assert fleet.call("x", 1100).lease.replica == home


def test_a_replica_of_low_weight_gets_a_small_share():
    fleet = Fleet("ab", None)
    fleet.scheduler.set_replica("b", None, weight=0.1)
    assert 1 <= sum(fleet.call(str(number), 1000).lease.replica == "b" for number in range(40)) <= 10


def test_a_newcomer_waits_through_a_tool_pause_and_enters_when_the_turn_ends():
    fleet = Fleet()
    agent, newcomer = fleet.agent("x", 70_000), fleet.call("y", 50_000)
    assert fleet.answer(agent) == fleet.after(1) == []
    assert fleet.answer(fleet.call("x", 70_100), Sequel.TURN) == [newcomer]
    assert fleet.load().claimed_tokens == 50_000


def test_a_claim_keeps_a_replica_idle_no_longer_than_its_miss_costs():
    fleet = Fleet()
    for _ in range(10):
        fleet.after(5)
        for name in "wx":
            fleet.answer(fleet.call(name, 30_000))
    newcomer = fleet.call("y", 50_000)
    assert fleet.after(0) == []
    assert fleet.scheduler.next_due_s == pytest.approx(fleet.now_s + 3)
    assert fleet.after(3.01) == [newcomer]


def test_a_finished_turn_is_no_room_while_the_engine_would_evict_a_claim_before_it():
    fleet = Fleet()
    fleet.answer(fleet.call("slow tool", 40_000))
    fleet.answer(fleet.call("done", 50_000), Sequel.TURN)
    newcomer = fleet.call("y", 30_000)
    assert newcomer.lease is None
    fleet.call("slow tool", 40_100)
    assert fleet.after(0) == [newcomer]


def test_the_youngest_yields_when_agents_outgrow_the_cache():
    fleet = Fleet()
    for name in ("old", "middle", "young"):
        fleet.answer(fleet.call(name, 32_000))
    assert [bool(fleet.call(name, 35_000).lease) for name in ("young", "old", "middle")] == [
        False,
        True,
        True,
    ]


def test_interactive_goes_before_batch_and_batch_in_progress_yields_to_it():
    fleet = Fleet()
    agent = fleet.agent("x", 70_000, batch=True)
    _, interactive = fleet.call("y", 60_000, batch=True), fleet.call("z", 60_000)
    fleet.answer(agent)
    assert fleet.call("x", 70_100, batch=True).lease is None
    assert fleet.after(0) == [interactive]


def test_a_tenant_that_fills_the_cache_yields_to_one_that_has_none():
    fleet = Fleet()
    agents = [fleet.agent(str(number), 24_000, tenant="big") for number in range(4)]
    _, other = fleet.call("more", 20_000, tenant="big"), fleet.call("y", 20_000, tenant="small")
    fleet.answer(agents[0])
    assert fleet.call("0", 24_000, tenant="big").lease is None
    assert fleet.after(0) == [other]


def test_at_its_bound_an_interactive_call_is_served_and_keeps_going_and_batch_is_refused():
    fleet = Fleet(max_wait_s=10)
    agent = fleet.agent("x", 70_000)
    batch, interactive = fleet.call("y", 60_000, batch=True), fleet.call("z", 60_000)
    assert fleet.after(9.9) == []
    assert fleet.after(0.1) == [batch, interactive]
    assert batch.retry_after_s and not batch.lease
    fleet.answer(interactive)
    assert fleet.call("z", 60_100).lease
    fleet.answer(agent)
    assert fleet.call("x", 70_100).lease is None


def test_a_full_line_refuses_the_tenant_that_filled_it():
    fleet = Fleet(max_waiting_calls=3)
    fleet.agent("x", 70_000)
    assert [bool(fleet.call(name, 60_000).retry_after_s) for name in "pqrs"] == [False, False, False, True]
    assert fleet.call("t", 60_000, tenant="other").retry_after_s is None


def test_one_models_line_does_not_hold_up_anothers():
    fleet = Fleet()
    fleet.agent("x", 70_000)
    assert fleet.call("y", 60_000).lease is None
    assert fleet.scheduler.submit(SchedulingRequest("z", 60_000), ["b"], 0).lease


def test_a_waiting_call_can_be_sent_to_a_replica_that_came_later():
    fleet = Fleet()
    fleet.agent("x", 70_000)
    ticket = fleet.call("y", 60_000)
    fleet.scheduler.set_replica("b", 100_000)
    fleet.scheduler.redirect(ticket, ["a", "b"])
    assert fleet.after(0) == [ticket] and ticket.lease.replica == "b"


def test_a_forgotten_replica_holds_nothing_whatever_its_old_leases_say():
    fleet = Fleet()
    agent = fleet.agent("x", 70_000)
    fleet.scheduler.forget_replica("a")
    fleet.scheduler.set_replica("a", 100_000)
    fleet.answer(agent)
    assert not any(fleet.load())


def test_samples_of_one_prompt_take_its_room_once():
    fleet = Fleet()
    fleet.call("first", 60_000)
    assert all(fleet.call(str(number), 60_000, holders=["a"]).lease for number in range(20))


@pytest.mark.parametrize(("hits_at_first", "shrinks"), [(True, True), (False, False)])
def test_unexpected_misses_shrink_the_model_unless_the_client_never_hits(hits_at_first, shrinks):
    fleet = Fleet()
    for turn in range(3):
        for name in "wxyz":
            cached_tokens = 24_000 if turn == 1 and hits_at_first else 0
            fleet.answer(fleet.call(name, 24_000), Sequel.TURN, 24_000, cached_tokens, 0)
    assert (fleet.load().resident_tokens < 96_000) == shrinks


def test_capacity_follows_unexpected_hits_and_the_engines_own_counts():
    capacity = Capacity()
    capacity.report(100_000)
    capacity.saw_cached(0, 40_000, hit_before=False)
    assert capacity.tokens == pytest.approx(110_000)
    for _ in range(50):
        capacity.saw_prompt(12_000, 10_000)
    assert capacity.tokens == pytest.approx(132_000, rel=0.01)


@pytest.mark.parametrize(
    ("gap_s", "miss_s", "covered"), [(0.5, 1, True), (30, 1, False), (30, 10, True), (3000, 10, False)]
)
def test_a_claim_covers_the_usual_gap_only_if_the_miss_is_worth_it(gap_s, miss_s, covered):
    gaps = Gaps()
    for _ in range(100):
        gaps.returned(gap_s, had_lapsed=False)
    assert (gaps.claim_s(miss_s, memory_share=0.1) >= gap_s) == covered

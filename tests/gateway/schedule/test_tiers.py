"""Scheduling replicas that have a RAM tier, and a disk tier behind it."""

import random

import pytest

from gateway.schedule.request import Outcome, Sequel
from gateway.schedule.tiers import Reload, Tiers
from tests.gateway.schedule.test_scheduler import Fleet

RAM = Tiers(20_000, 100_000, ram_load_s=1e-6)
DISK = RAM._replace(has_disk=True, disk_load_s=1e-5)


def fleet_with(tiers, urls="a"):
    fleet = Fleet(urls)
    for url in urls:
        fleet.scheduler.set_replica(url, tiers.ram_tokens, tiers=tiers)
    return fleet


def is_sent(ticket):
    return ticket.lease is not None and ticket.lease.send_now is None


def test_no_call_waits_for_a_claim_until_the_ram_tier_is_full():
    fleet = fleet_with(RAM)
    for number in range(9):
        ticket = fleet.agent(str(number), 10_000)
        assert is_sent(ticket)
        fleet.answer(ticket)
    assert fleet.call("too many", 20_000).lease is None


@pytest.mark.parametrize(("disk_load_s", "waits"), [(1e-4, False), (1e-3, True)])
def test_behind_a_shared_disk_calls_wait_for_claims_only_if_it_is_slow(disk_load_s, waits):
    fleet = fleet_with(DISK._replace(disk_load_s=disk_load_s))
    for number in range(9):
        fleet.answer(fleet.agent(str(number), 10_000))
    assert (fleet.call("one more", 20_000).lease is None) == waits


@pytest.mark.parametrize(("tiers", "stays"), [(RAM, True), (DISK, False)])
def test_a_conversation_leaves_a_full_gpu_only_if_another_replica_can_load_it(tiers, stays):
    fleet = fleet_with(tiers, "ab")
    fleet.answer(fleet.agent("x", 10_000))
    home, _ = fleet.latest["x"]
    fleet.urls, both = [home], fleet.urls
    others = [fleet.call(str(number), 10_000) for number in range(5)]
    assert not all(map(is_sent, others))
    fleet.urls = both
    assert (fleet.call("x", 10_500).lease.replica == home) == stays


def test_the_gpu_bounds_the_calls_that_run_and_interactive_ones_go_first():
    fleet = fleet_with(RAM)
    batch = [fleet.call(f"b{number}", 10_000, batch=True) for number in range(6)]
    heavy, light = (fleet.call(name, 10_000, tenant=tenant) for name, tenant in (("h", ""), ("l", "other")))
    assert [is_sent(ticket) for ticket in batch] == [True] * 4 + [False] * 2
    assert (fleet.load().running_calls, fleet.load().waiting_calls) == (4, 4)
    order = []
    for ticket in (*batch[4:], heavy, light):
        ticket.lease.on_sent = lambda name=ticket.request.conversation: order.append(name)
    for ticket in batch[:4]:
        fleet.answer(ticket, Sequel.TURN)
    assert order == ["l", "h", "b4", "b5"]


@pytest.mark.parametrize("seed", range(5))
def test_whatever_ends_first_a_call_is_queued_only_behind_a_full_gpu(seed):
    rng, fleet, open_calls = random.Random(seed), fleet_with(RAM._replace(ram_tokens=10**9)), []
    for number in range(400):
        if open_calls and rng.random() < 0.45:
            open_calls.pop(rng.randrange(len(open_calls))).lease.release(0, Outcome())
        else:
            fields = {"tenant": rng.choice("xy"), "batch": rng.random() < 0.3}
            open_calls.append(fleet.call(str(number), rng.randrange(1, 9000), **fields))
        sent_tokens = sum(each.request.prompt_tokens for each in open_calls if is_sent(each))
        assert sent_tokens <= 1.5 * RAM.gpu_tokens + 9000
        assert all(map(is_sent, open_calls)) or sent_tokens > RAM.gpu_tokens


def reloaded(fleet, name, tokens, cached_tokens):
    ticket = fleet.call(name, tokens)
    fleet.answer(ticket, Sequel.TURN)
    return ticket.lease.reach.reload(tokens, cached_tokens)


def test_cached_tokens_are_put_down_to_the_nearest_tier_that_has_them():
    fleet = fleet_with(DISK)
    assert reloaded(fleet, "x", 10_000, 0) == reloaded(fleet, "x", 10_000, 10_000) == Reload()
    reloaded(fleet, "y", 14_000, 0)
    assert reloaded(fleet, "x", 11_000, 10_000) == (4000, 0, pytest.approx(0.004))
    for number in range(10):
        reloaded(fleet, str(number), 10_000, 0)
    assert reloaded(fleet, "x", 12_000, 11_000) == (0, 11_000, pytest.approx(0.11))
    fleet.scheduler.note_restart("a")
    fleet.scheduler.set_replica("a", DISK.ram_tokens, tiers=DISK)
    assert reloaded(fleet, "x", 13_000, 12_000)[:2] == (0, 12_000)
    assert reloaded(fleet, "y", 15_000, 0) == Reload()


@pytest.mark.parametrize(("tiers", "stays"), [(RAM, True), (DISK, False)])
def test_a_cordoned_replica_keeps_its_conversations_only_if_no_other_can_load_them(tiers, stays):
    fleet = fleet_with(tiers, "ab")
    fleet.answer(fleet.agent("x", 10_000))
    home, _ = fleet.latest["x"]
    fleet.scheduler.set_replica(home, tiers.ram_tokens, accepts_new=False, tiers=tiers)
    assert (fleet.call("x", 10_500).lease.replica == home) == stays


def test_a_cordoned_replica_that_is_the_last_goes_on_serving():
    fleet = fleet_with(DISK)
    fleet.answer(fleet.agent("x", 10_000))
    fleet.scheduler.set_replica("a", DISK.ram_tokens, accepts_new=False, tiers=DISK)
    assert is_sent(fleet.call("x", 10_500))


@pytest.mark.parametrize(("found_tokens", "shares"), [(5000, True), (0, False)])
def test_disks_that_turn_out_not_to_be_shared_stop_being_relied_on(found_tokens, shares):
    fleet = fleet_with(DISK, "b")
    for name in "xyz":
        fleet.latest[name] = "a", 5000
        fleet.answer(fleet.call(name, 5500), Sequel.TURN, 5500, found_tokens, 1)
    assert fleet.scheduler.states["b"].shares_disk == shares


@pytest.mark.parametrize(("tiers", "stays"), [(RAM, True), (DISK, False)])
def test_a_move_is_priced_as_a_load_where_it_is_one(tiers, stays):
    fleet = fleet_with(tiers._replace(gpu_tokens=10**6, ram_tokens=10**7), "ab")
    fleet.answer(fleet.call("x", 100_000))
    home, _ = fleet.latest["x"]
    fleet.urls, both = [home], fleet.urls
    fleet.call("y", 150_000)
    fleet.urls = both
    assert (fleet.call("x", 100_500).lease.replica == home) == stays

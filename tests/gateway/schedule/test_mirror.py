"""Schedulers that hear each other decide as one does."""

import random

import pytest
from msgspec import msgpack

from gateway.schedule.mirror import Mirror
from gateway.schedule.news import Schedule
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.schedule.scheduler import Scheduler

URLS = ["a", "b", "c"]


def wired(news):
    return msgpack.decode(msgpack.encode(news), type=type(news))


class Fleet:
    """News arrives when `deliver` is called."""

    def __init__(self, gateways, kv_tokens=40_000):
        self.now_s, self.kv_tokens, self._news = 1000.0, kv_tokens, []
        self.schedulers, self.mirrors = [], {}
        for _ in range(gateways):
            self.join()

    def join(self):
        scheduler, name = Scheduler(20.0, max_waiting_calls=8), str(len(self.schedulers))
        for url in URLS:
            scheduler.set_replica(url, self.kv_tokens)
        mirror = Mirror(scheduler, name, lambda news: self._news.append((name, news)), lambda: self.now_s)
        mirror.has_listeners = True
        for other, theirs in self.mirrors.items():
            mirror.hear_state(other, msgpack.decode(msgpack.encode(theirs.state()), type=Schedule))
        self.schedulers.append(scheduler)
        self.mirrors[name] = mirror
        return scheduler

    def deliver(self):
        while self._news:
            sender, news = self._news.pop(0)
            for name, mirror in self.mirrors.items():
                if name != sender:
                    mirror.hear(sender, wired(news))

    def would_decide(self):
        (agreed,) = {scheduler.would_decide(self.now_s) for scheduler in self.schedulers}
        return agreed

    def pass_time(self, seconds, decider):
        until_s = self.now_s + seconds
        while (due_s := decider.next_due_s) is not None and due_s <= until_s:
            self.now_s = max(self.now_s, due_s)
            if len(self.schedulers) == 1 or self.would_decide():
                decider.advance(self.now_s)
                self.deliver()
                assert decider.next_due_s is None or not self.would_decide()
        self.now_s = until_s

    def loads(self, scheduler):
        loads = [scheduler.load(url, self.now_s) for url in URLS]
        return [(load.queued_tokens, load.claimed_tokens, load.resident_conversations) for load in loads]


def play(fleet, seed, steps=400):
    """Each call's fate, in the order in which they were decided."""
    rng, balancer = random.Random(seed), random.Random(0)
    homes, waiting, running, fates = {}, [], [], []
    for step in range(steps):
        gateway, chance = balancer.choice(fleet.schedulers), rng.random()
        if chance < 0.52:
            busy = {ticket.request.conversation for ticket in (*running, *(entry[2] for entry in waiting))}
            name = rng.choice([name for name in map(str, range(25 + len(busy))) if name not in busy])
            head = int(name) % 3
            home, before = homes.get(name, (None, 0))
            tokens = (before if before < 20_000 else 0) + rng.randrange(3000)
            tenant, batch = f"t{len(name)}", rng.random() < 0.2
            request = SchedulingRequest(
                name, tokens, home, before, (), tenant, batch, bytes(head), 700 * head
            )
            waiting.append((step, gateway, gateway.submit(request, URLS, fleet.now_s)))
        elif chance < 0.95 and running:
            ticket, sequel = running.pop(rng.randrange(len(running))), rng.choices(list(Sequel), [6, 2, 1])[0]
            tokens = ticket.request.prompt_tokens
            ticket.lease.release(
                fleet.now_s, Outcome(sequel, tokens, rng.randint(0, tokens), rng.randrange(500))
            )
        elif waiting:
            _, owner, ticket = waiting.pop(rng.randrange(len(waiting)))
            owner.withdraw(ticket)
        fleet.deliver()
        fleet.pass_time(rng.expovariate(2), balancer.choice(fleet.schedulers))
        for entry in [entry for entry in waiting if entry[2].lease or entry[2].retry_after_s]:
            waiting.remove(entry)
            since, _, ticket = entry
            fates.append((since, step, ticket.lease and ticket.lease.replica))
            if ticket.lease:
                running.append(ticket)
                homes[ticket.request.conversation] = ticket.lease.replica, ticket.request.prompt_tokens
        assert sum(scheduler.waiting_calls for scheduler in fleet.schedulers) == len(waiting)
        assert len({tuple(fleet.loads(scheduler)) for scheduler in fleet.schedulers}) == 1
    return fates


@pytest.mark.parametrize("seed", range(8))
def test_three_start_each_call_when_and_where_one_would(seed):
    fates = play(Fleet(1), seed)
    assert sum(decided > since for since, decided, _ in fates) > 5
    assert play(Fleet(3), seed) == fates


@pytest.mark.parametrize("seed", range(4))
def test_one_that_joins_sees_the_same_claims_and_one_that_dies_leaves_no_call(seed):
    fleet = Fleet(2)
    play(fleet, seed, steps=150)
    joined = fleet.join()
    claimed = [[load[1] for load in fleet.loads(scheduler)] for scheduler in fleet.schedulers]
    assert claimed[0] == claimed[1] == pytest.approx(claimed[2], rel=0.05) and any(claimed[2])
    for name in "01":
        fleet.mirrors["2"].forget_gateway(name)
    assert all(map(joined.is_idle, URLS))
    fleet.now_s += 600
    assert [load[:2] for load in fleet.loads(joined)] == [(0, 0)] * 3


@pytest.mark.parametrize(
    ("conversation", "prompt_tokens", "unseen_tokens", "after_s", "is_routine"),
    [
        ("senior", 4500, 1000, 0, True),
        ("junior", 4500, 1000, 0, True),
        ("junior", 4500, 2000, 0, False),
        ("junior", 7000, 0, 0, False),
        ("senior", 7000, 1000, 0, True),
        ("senior", 4500, 6000, 600, False),
        ("new", 100, 0, 0, False),
    ],
)
def test_which_calls_need_no_turn(conversation, prompt_tokens, unseen_tokens, after_s, is_routine):
    (scheduler,) = Fleet(1, kv_tokens=10_000).schedulers
    for name in ("senior", "junior"):
        scheduler.submit(SchedulingRequest(name, 4000), ["a"], 0).lease.release(0, Outcome(Sequel.ROUND))
    request = SchedulingRequest(conversation, prompt_tokens, None if conversation == "new" else "a", 4000)
    assert scheduler.rules.is_routine(request, unseen_tokens, after_s) == is_routine
    assert not is_routine or scheduler.submit(request, URLS, after_s).lease.replica == "a"


def test_a_call_that_is_started_just_as_its_client_leaves_holds_nothing():
    fleet = Fleet(2, kv_tokens=500)
    owner, decider = fleet.schedulers
    first, second = (owner.submit(SchedulingRequest(name, 1000), ["a"], fleet.now_s) for name in "xy")
    first.lease.release(fleet.now_s, Outcome())
    fleet.deliver()
    owner.withdraw(second)
    assert decider.advance(fleet.now_s)
    fleet.deliver()
    assert owner.is_idle("a") and decider.is_idle("a")

"""Random calls, answers, disconnects and changes to the fleet."""

import random

import pytest

from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.schedule.scheduler import Load, Scheduler

URLS = ["a", "b", "c"]
MAX_WAIT_S = 20.0


class Traffic:
    def __init__(self, seed, kv_tokens, upsets):
        self.rng, self.kv_tokens, self.upsets = random.Random(seed), kv_tokens, upsets
        self.scheduler, self.now_s = Scheduler(MAX_WAIT_S, max_waiting_calls=8), 0.0
        self.waiting, self.running, self.homes, self.waits = [], [], {}, 0
        for url in URLS:
            self.scheduler.set_replica(url, kv_tokens)

    def play(self, steps):
        for _ in range(steps):
            self.rng.choices([self.call, self.answer, self.leave, self.upset], [10, 8, 1, self.upsets])[0]()
            self.pass_time(self.rng.expovariate(2))
            assert len(self.scheduler._queue) == len(self.waiting)

    def call(self):
        rng, name = self.rng, self.rng.choice(["", *map(str, range(25))])
        home, before = self.homes.get(name, (None, 0))
        tokens = before + rng.randrange(3000) if before < 20_000 else rng.randrange(3000)
        head = rng.randrange(3)
        holders = rng.sample(URLS, rng.random() < 0.05)
        request = SchedulingRequest(
            name, tokens, home, before, holders, f"t{len(name)}", rng.random() < 0.2, head, 700 * head
        )
        offered = rng.sample(URLS, rng.choice([1, 3, 3, 3]))
        ticket = self.scheduler.submit(request, offered, self.now_s)
        self.waiting.append((ticket, offered))
        if ticket.lease or ticket.retry_after_s:
            self.decided(ticket)
        else:
            self.waits += 1

    def decided(self, ticket):
        (entry,) = [entry for entry in self.waiting if entry[0] is ticket]
        self.waiting.remove(entry)
        assert (ticket.lease is None) != (ticket.retry_after_s is None)
        assert self.now_s <= ticket.submitted_s + MAX_WAIT_S
        if ticket.lease:
            assert ticket.lease.replica in entry[1]
            self.running.append(ticket)
            self.homes[ticket.request.conversation] = ticket.lease.replica, ticket.request.prompt_tokens

    def answer(self):
        if self.running:
            rng, ticket = self.rng, self.running.pop(self.rng.randrange(len(self.running)))
            tokens, sequel = ticket.request.prompt_tokens, rng.choices(list(Sequel), [6, 2, 1])[0]
            counts = rng.choice([(), (tokens, rng.randint(0, tokens), rng.randrange(500))])
            for _ in range(rng.randint(1, 2)):
                ticket.lease.release(self.now_s, Outcome(sequel, *counts))

    def leave(self):
        if self.waiting:
            self.scheduler.withdraw(self.waiting.pop(self.rng.randrange(len(self.waiting)))[0])

    def upset(self):
        rng, url = self.rng, self.rng.choice(URLS)
        if rng.random() < 0.3:
            self.scheduler.forget_replica(url)
        else:
            self.scheduler.set_replica(url, self.kv_tokens, rng.random() < 0.7, rng.choice([0, 0.3, 1]))

    def pass_time(self, seconds):
        until_s = self.now_s + seconds
        while (due_s := self.scheduler.next_due_s) is not None and due_s <= until_s:
            self.now_s = max(self.now_s, due_s)
            for ticket in self.scheduler.advance(self.now_s):
                self.decided(ticket)
            assert (self.scheduler.next_due_s or 1e9) > self.now_s
        self.now_s = until_s


@pytest.mark.parametrize("seed", range(15))
def test_every_call_is_decided_once_and_in_time_and_all_counts_return_to_zero(seed):
    traffic = Traffic(seed, kv_tokens=40_000, upsets=seed % 2)
    traffic.play(600)
    assert traffic.waits
    traffic.pass_time(MAX_WAIT_S)
    assert not traffic.waiting
    while traffic.running:
        traffic.answer()
    assert [traffic.scheduler.load(url, traffic.now_s + 600)[:4] for url in URLS] == [(0, 0, 0, 0)] * 3
    assert [traffic.scheduler.load(url, traffic.now_s + 3600) for url in URLS] == [Load()] * 3


@pytest.mark.parametrize("kv_tokens", [None, 10_000_000])
@pytest.mark.parametrize("seed", range(4))
def test_nothing_waits_below_pressure(seed, kv_tokens):
    traffic = Traffic(seed, kv_tokens, upsets=1)
    traffic.play(600)
    assert traffic.waits == 0

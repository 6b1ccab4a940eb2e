"""The channel, and turns taken over it."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
import psycopg
import pytest

from gateway.config.settings import Settings
from gateway.config.tenant import Tenant
from gateway.peers import turns
from gateway.peers.link import linked
from gateway.peers.peers import Peers
from gateway.store.folder import Store
from gateway.store.postgres import connect
from gateway.tenants.limits import Limiter
from gateway.tenants.quotas import Quotas


class Note(msgspec.Struct):
    body: bytes


@asynccontextmanager
async def linking(url, *all_peers):
    store = Store(b"secret", connect(url), None)
    async with AsyncExitStack() as stack:
        stack.callback(store.database.dispose)
        for peers in all_peers:
            await stack.enter_async_context(linked(peers, Settings(), store))
        yield


def listening():
    peers, heard = Peers(), []
    peers.on(Note, lambda _, note: heard.append(note.body))
    return peers, heard


def test_each_turn_sees_all_that_earlier_turns_did(postgres, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE_S", 30)
    gateways, rng = [listening() for _ in range(3)], random.Random(0)

    async def count_on(peers, heard):
        def step():
            heard.append(b"%d" % len(heard))
            peers.tell(Note(heard[-1]))

        for _ in range(30):
            await asyncio.sleep(rng.random() / 200)
            await peers.in_turn(step)

    async def play():
        async with linking(postgres.new_database(), *(peers for peers, _ in gateways)):
            await asyncio.gather(*(count_on(*gateway) for gateway in gateways * 2))
            await gateways[0][0].catch_up()

    asyncio.run(play())
    assert gateways[0][1] == [b"%d" % number for number in range(180)]


def test_news_of_any_size_arrives_whole_and_a_stray_notification_is_skipped(postgres, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE_S", 30)
    (sender, _), (receiver, heard), url = listening(), listening(), postgres.new_database()
    # PostgreSQL folds the equal payloads of one transaction into one.
    bodies = [b"", bytes(60_000), random.Random(0).randbytes(3_000_000)]

    async def play():
        async with linking(url, sender, receiver):
            with psycopg.connect(url, autocommit=True) as connection:
                for stray in ("hello", "0:1:aGk=", "1:2:aGk="):
                    connection.execute("select pg_notify(%s, %s)", [sender._outlet._name.decode(), stray])
            for body in bodies:
                sender.tell(Note(body))
                await receiver.catch_up()

    asyncio.run(play())
    assert heard == bodies


def test_a_slot_is_not_lost_to_a_caller_that_leaves_nor_to_a_stalled_database(postgres, monkeypatch):
    pair = Peers(), Peers()
    here, there = (Quotas(Limiter(lambda _: Tenant(concurrency=1)), peers) for peers in pair)

    async def play():
        async with linking(postgres.new_database(), *pair):
            leaving = asyncio.create_task(here.admit("a"))
            await asyncio.sleep(0)
            # In the same turn, just after it has got the slot.
            pair[0].take_turn(leaving.cancel)
            with pytest.raises(asyncio.CancelledError):
                await leaving
            ticket = await there.admit("a")
            await pair[0].catch_up()
            monkeypatch.setattr(turns, "PATIENCE_S", 0.1)
            with postgres.frozen():
                ticket.close(0, 0)
                assert await here.admit("a")

    asyncio.run(play())

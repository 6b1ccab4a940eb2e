"""The most calls a second that a leader decides. It is a gateway process, and takes no calls itself.

python -m tests.support.leader_ceiling [--followers N] [--conversations N] [--seconds N]

The followers are not gateways. They send what one sends for each call, with no engine between, so the
leader is what is saturated: `leader_cores` is near 1 unless the machine is short of cores.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg
import uvloop

from bench.overhead.servers import Rig
from gateway.cluster import messages as m
from gateway.cluster.client import ClusterClient
from gateway.cluster.connection import Connection
from gateway.conversation.prefix_keys import PrefixKeys, link
from gateway.misses.trace import CacheId, Trace
from gateway.prompt.fingerprint import MARK_BYTES, PromptFingerprint
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.state.conversations import Kept
from gateway.state.stored_calls import Row
from tests.fakes.template import MODEL
from tests.support.gateway_cost import TURNS, cpu_s, start_gateways
from tests.support.postgres import Postgres

_SECRET, _SEED, _HEAD = "the secret of this measurement", bytes(16), b"h" * 16
_ADDRESS = "select application_name from pg_stat_activity where application_name like 'warmline % %'"


async def follower(host, port):
    client, connection = ClusterClient(), Connection(_SECRET.encode(), at_leader=False)
    connection.hear, joined = client.hear, asyncio.Event()
    client.on(m.Join, lambda *_: joined.set())
    client.attach(connection.send, is_following=True)
    client.tell(0, m.Join("synthetic", {}, {}))
    await asyncio.get_running_loop().create_connection(lambda: connection, host, int(port))
    await joined.wait()
    return client


async def call(client, replicas, chain):
    """One round of an agent. `chain` has a key for each message so far, and gets the reply's."""
    question, reply, tokens = os.urandom(16), os.urandom(16), 1100 + 60 * len(chain)
    answered, earlier = chain[-1] if chain else None, chain[-2:-1]
    chain.append(link(answered or _SEED, question))
    exchange = answered and link(_SEED, answered)
    keys = PrefixKeys(_SEED, chain[-1], _HEAD, _HEAD, answered, earlier, chain[1:], exchange, question)
    identified, placed = client.next_number(), client.next_number()
    located = (await client.ask(m.Identify(keys, None, []), m.Identified, identified)).located
    node = located.call_node
    assert bool(located.previous) == bool(answered), "a conversation was not recognised"
    warm = node.replica, node.prompt_tokens
    request = SchedulingRequest(node.conversation, tokens, *warm, (), "tenant", False, _HEAD, 1000, node.id)
    replica = (await client.ask(m.Place(request, replicas), m.Placed, placed)).replica
    client.tell(placed, m.Prefilled())
    client.end(placed, m.End(Outcome(Sequel.ROUND, tokens, warm[1], 20)))
    client.tell(0, m.Timed(replica, (tokens - warm[1], warm[1], 19), (0.5, 0.0), 3))
    node.replica, node.prompt_tokens, marks = replica, tokens, bytes(MARK_BYTES * len(chain))
    form = PromptFingerprint(MODEL, systems=(_HEAD,), tools=(_HEAD,) * 3, meanings=marks, spellings=marks)
    trace = Trace(form, CacheId(replica), tokens, homes={MODEL: replica}, ended_s=time.time(), called=True)
    chain.append(link(keys.request, reply))
    row = Row("tenant", node, trace, keys.request, chain[-1], os.urandom(16), located.grandparent)
    client.tell(0, m.Keep(Kept(row, [*filter(None, (keys.request, exchange)), *keys.reply_keys(reply)])))
    client.end(identified, m.End())


async def saturate(leader, address, replicas, options):
    clients, calls = [await follower(*address) for _ in range(options.followers)], 0

    async def converse(number):
        nonlocal calls
        while True:
            chain = []
            for turn in range(TURNS):
                await call(clients[(number + turn) % len(clients)], replicas, chain)
                calls += 1

    async with asyncio.timeout(options.seconds + 60), asyncio.TaskGroup() as group:
        conversations = [group.create_task(converse(number)) for number in range(options.conversations)]
        await asyncio.sleep(2)
        calls, started_s, before_s = 0, time.monotonic(), cpu_s([leader])
        own_s = time.process_time()
        await asyncio.sleep(options.seconds)
        seconds, after_s = time.monotonic() - started_s, cpu_s([leader])
        for conversation in conversations:
            conversation.cancel()
    return {
        "calls_a_second": round(calls / seconds),
        "leader_cores": round((after_s[0] - before_s[0]) / seconds, 2),
        "followers_cores": round((time.process_time() - own_s) / seconds, 2),
        "cpu_us_a_call": round(1e6 * (after_s[0] - before_s[0]) / calls),
        "on_the_loop_us": round(1e6 * (after_s[1] - before_s[1]) / calls),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--followers", type=int, default=8)
    parser.add_argument("--conversations", type=int, default=256, help="at a time")
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    with ExitStack() as stack:
        url = stack.enter_context(Postgres()).new_database()
        rig = Rig(MODEL, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        replicas = [stack.enter_context(rig.engine(131_072)).url for _ in range(options.replicas)]
        [leader] = start_gateways(stack, 1, replicas, url, secret=_SECRET)
        with psycopg.connect(url) as connection:
            _, *address = connection.execute(_ADDRESS).fetchone()[0].split()
        print(json.dumps(uvloop.run(saturate(leader, address, replicas, options))))


if __name__ == "__main__":
    main()

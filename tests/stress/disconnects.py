"""Clients that leave at random moments: while sending, waiting for room, before a token or in mid-stream.

python -m tests.stress.disconnects [--calls N]

It exits with 1 if a call fails, or if the gateway or an engine still holds one at the end.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, tool_round, user
from tests.support.talk import calling

_CLIENTS, _TRIES = 24, 10


async def _send(port, body, sent_bytes=None):
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n\r\n"
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(head.encode() + body[:sent_bytes])
    return writer


async def _leave_while_waiting(gateway, port):
    """On a busy machine, the others may all be gone before any has had to wait."""

    def count_calls():
        loads = gateway.loads()
        return sum(replica["running_calls"] for replica in loads["replicas"]), loads["waiting_calls"]

    writers, endless = [], {"model": MODEL, "stream": True, "ignore_eos": True, "max_tokens": 5000}
    while not count_calls()[1]:
        body = json.dumps(endless | {"messages": [user(prose(5000, f"filler {len(writers)}"))]}).encode()
        writers.append(await _send(port, body))
        await asyncio.to_thread(wait_until, lambda: sum(count_calls()) == len(writers))
    # The ledger counts whole milliseconds.
    await asyncio.sleep(0.002)
    writers.pop().close()
    await asyncio.to_thread(wait_until, lambda: not count_calls()[1])
    for writer in writers:
        writer.close()
    await asyncio.to_thread(wait_until, gateway.is_idle, timeout_s=120)


async def _leave(port, rng):
    rounds = [message for n in range(rng.randrange(4)) for message in tool_round(prose(600, n), tag=f"r{n}")]
    messages = [user(prose(1500, rng.randrange(40))), *rounds]
    body = json.dumps({"model": MODEL, "messages": messages, "stream": rng.random() < 0.7}).encode()
    writer = await _send(port, body, None if rng.random() < 0.95 else 100)
    await asyncio.sleep(rng.expovariate(1 / 0.08))
    writer.transport.abort() if rng.random() < 0.5 else writer.close()


def disconnect(calls, seed=0):
    """Gives how the calls ended, once the gateway and the engines hold nothing of them."""
    rng, left = random.Random(seed), iter(range(calls))

    async def run(port):
        async def client():
            for _ in left:
                await _leave(port, rng)

        # The call that waits may be placed before the gateway sees its client leave.
        for _ in range(_TRIES):
            await _leave_while_waiting(gateway, port)
            if "left while waiting" in map(_how, gateway.rows()):
                break
        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    with ExitStack() as stack:
        options = {"kv_tokens": 3000, "token_s": 0.005, "reply": calling(path="a b c d e f")}
        engines = [stack.enter_context(FakeEngine(**options)) for _ in range(2)]
        gateway = RunningGateway([e.url for e in engines], stack.enter_context(tempfile.TemporaryDirectory()))
        asyncio.run(run(stack.enter_context(gateway).wait_for_replicas().http.base_url.port))
        wait_until(gateway.is_idle, timeout_s=120)
        wait_until(lambda: not any(r["claimed_tokens"] for r in gateway.loads()["replicas"]), timeout_s=120)
        wait_until(lambda: "\nwarmline_calls_in_flight 0.0" in gateway.http.get("/metrics").text)
        wait_until(
            lambda: not any(engine.metrics.running.collect()[0].samples[0].value for engine in engines)
        )
        return Counter(_how(row) for row in gateway.rows())


def _how(row):
    if row.outcome != "stopped":
        return row.outcome
    if row.replica is None:
        return "left while waiting" if row.queue_ms else "left before it was placed"
    return "left in mid-answer" if row.output_tokens else "left before a token"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000)
    endings = disconnect(parser.parse_args().calls)
    print(json.dumps(endings))
    sys.exit(any(ending != "ok" and not ending.startswith("left") for ending in endings))

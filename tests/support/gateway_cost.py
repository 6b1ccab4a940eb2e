"""The CPU that a call costs one, four and eight gateways. Each is a process, with default settings.

python -m tests.support.gateway_cost [--rate CALLS_A_SECOND] [--seconds N] [--rounds N]

All use PostgreSQL, and each conversation goes round its gateways. The arms take turns, so that they share the
machine's noise. Every thread of every gateway is counted. PostgreSQL, the engine and the clients are not.

A gateway also works by the second: it polls, beats and writes batches, however few rows they hold. And a
process that seldom runs finds the CPU's caches cold. So there are four ratios to one gateway:

same_rate    all arms get --rate calls a second
less_idle    the same, without what those processes use when they get no calls
as_busy      the one gateway gets as many calls a second as each of the several
saturated    all arms get as many as they can take, from the same number of clients
"""

import argparse
import asyncio
import itertools
import json
import math
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import httpx
import msgspec
import uvloop

from bench.overhead.servers import Rig
from bench.overhead.stub import Hint
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.stress.failover import wait_until_it_leads
from tests.support.messages import prose, system, user
from tests.support.postgres import Postgres
from tests.support.processes import gateway_process
from tests.support.talk import RULES, TOOLS

TURNS = 20
_QUESTIONS = [prose(400, turn) for turn in range(TURNS)]
# For the last batches to be written.
_SETTLE_S = 1.5


def start_gateways(stack, count, replica_urls, database_url, **settings):
    """The first is the leader."""
    gateways = []
    for _ in range(count):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gateways.append(gateway_process(folder, replica_urls, database_url=database_url, **settings).start())
        stack.callback(gateways[-1].stop, signal.SIGKILL)
        wait_until_it_leads(gateways[0])
    pages = f"{gateways[0].url}/metrics"
    wait_until(lambda: f"warmline_gateways {count}.0" in httpx.get(pages, trust_env=False).text)
    return gateways


class Clients:
    def __init__(self, gateways, count):
        self.gateways, self._turns = gateways, [self._converse(number) for number in range(count)]

    async def run(self, rate, seconds):
        """How long each call took. They are evenly spaced, unless the gateways fall behind."""
        calls_s, started_s = [], time.monotonic()

        async def client(number, turns):
            for slot in itertools.count(number, len(self._turns)):
                if max(slot / rate, time.monotonic() - started_s) >= seconds:
                    return
                await asyncio.sleep(started_s + slot / rate - time.monotonic())
                url, body, messages, ids = next(turns)
                sent_s = time.monotonic()
                async with http.post(url, data=body, raise_for_status=True) as response:
                    messages.append(msgspec.json.decode(await response.read())["choices"][0]["message"])
                calls_s.append(time.monotonic() - sent_s)
                ids.add(response.headers["x-warmline-conversation"])
                assert len(ids) == 1, "a conversation was not recognised"

        async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as http:
            await asyncio.gather(*itertools.starmap(client, enumerate(self._turns)))
        return calls_s

    def _converse(self, client):
        for name in itertools.count():
            messages, ids = [system(RULES)], set()
            # The first are of different lengths, so that at any time there are young and old ones.
            for turn in range(TURNS if name else 1 + client % TURNS):
                messages.append(user(f"{client}.{name} asks: {_QUESTIONS[turn]}"))
                hint = Hint(1100 + 120 * turn, turn and 980 + 120 * turn)
                body = {"model": MODEL, "messages": messages, "tools": TOOLS, "user": str(hint)}
                gateway = self.gateways[(client + turn) % len(self.gateways)]
                yield f"{gateway.url}/v1/chat/completions", msgspec.json.encode(body), messages, ids


def cpu_s(gateways):
    """In all, and on their event loops. The kernel gives each process's clock in nanoseconds."""
    pids = [gateway.process.pid for gateway in gateways]
    whole_s = sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
    return whole_s, sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def measure(clients, rate, seconds):
    before_s, started_s = cpu_s(clients.gateways), time.monotonic()
    calls_s = uvloop.run(clients.run(rate, seconds))
    loaded_s = time.monotonic() - started_s
    time.sleep(_SETTLE_S)
    after_s = cpu_s(clients.gateways)
    return {
        "calls": len(calls_s),
        "seconds": loaded_s,
        "cpu_s": after_s[0] - before_s[0],
        "loop_s": after_s[1] - before_s[1],
        "median_call_s": statistics.median(calls_s),
    }


def idle_shares(arms, seconds):
    """Of a core, for each arm's gateways together."""
    before_s = {count: cpu_s(clients.gateways)[0] for count, clients in arms.items()}
    time.sleep(seconds)
    return {
        count: (cpu_s(clients.gateways)[0] - before_s[count]) / seconds for count, clients in arms.items()
    }


def figures(runs, idle_share):
    calls, seconds, whole_s, loop_s = (
        sum(run[name] for run in runs) for name in ("calls", "seconds", "cpu_s", "loop_s")
    )
    whole_s -= idle_share * _SETTLE_S * len(runs)
    return {
        "calls_a_second": calls / seconds,
        "cpu_ms_a_call": 1000 * whole_s / calls,
        "less_idle_ms": 1000 * (whole_s - idle_share * seconds) / calls,
        "on_the_loop_ms": 1000 * loop_s / calls,
        "idle_ms_a_second": 1000 * idle_share,
        "median_call_ms": 1000 * statistics.median(run["median_call_s"] for run in runs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gateways", type=int, nargs="+", default=[4, 8], help="to compare with one")
    parser.add_argument("--rate", type=float, default=200, help="calls a second, for all gateways together")
    parser.add_argument("--concurrency", type=int, default=100, help="conversations at a time")
    parser.add_argument("--seconds", type=float, default=5, help="of each arm in each round")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with ExitStack() as stack:
        postgres, folder = stack.enter_context(Postgres()), stack.enter_context(tempfile.TemporaryDirectory())
        engine, arms = stack.enter_context(Rig(MODEL, Path(folder)).engine(131_072)), {}
        for count in (1, *options.gateways):
            gateways = start_gateways(stack, count, [engine.url], postgres.new_database())
            arms[count] = Clients(gateways, options.concurrency)
            # Each process loads its tokenizer and prepares its statements.
            uvloop.run(arms[count].run(math.inf, 1 + count / 2))
        cases = [(count, rate) for rate in (options.rate, math.inf) for count in arms]
        cases += [(1, options.rate / count) for count in options.gateways]
        runs = defaultdict(list)
        for count, rate in cases * options.rounds:
            runs[count, rate].append(measure(arms[count], rate, options.seconds))
        idle = idle_shares(arms, options.seconds)
    results = {case: figures(runs[case], idle[case[0]]) for case in cases}
    for (count, rate), result in results.items():
        rounded = {name: round(value, 2) for name, value in result.items()}
        print(json.dumps({"gateways": count, "saturated": rate == math.inf} | rounded))

    def ratio(count, rate, rate_of_one, name="cpu_ms_a_call"):
        return round(results[count, rate][name] / results[1, rate_of_one][name], 2)

    rate = options.rate
    for count in options.gateways:
        ratios = {
            "same_rate": ratio(count, rate, rate),
            "less_idle": ratio(count, rate, rate, "less_idle_ms"),
            "as_busy": ratio(count, rate, rate / count),
            "saturated": ratio(count, math.inf, math.inf),
        }
        print(json.dumps({"gateways": count, "over_one": ratios}))


if __name__ == "__main__":
    main()

"""How soon there is a new leader, and whether any call fails meanwhile. Each gateway is a process.

python -m tests.stress.failover [--repeats N]

It exits with 1 if a call fails, or if no new leader comes.
"""

import argparse
import itertools
import json
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psycopg

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.messages import assistant, user
from tests.support.postgres import Postgres
from tests.support.processes import gateway_process

_CLIENTS, _MAX_CALLS = 4, 2000
_HOLDER = "select pid from pg_locks where locktype = 'advisory' and objsubid = 2 and granted"


class Load:
    def __init__(self):
        self.statuses, self.slowest_s, self.over = Counter(), 0.0, threading.Event()

    def talk(self, gateways, name):
        for number in range(_MAX_CALLS):
            if number % 5 == 0:
                messages = []
            messages.append(user(f"Question {number} of client {name}"))
            response = gateways.chat(messages)
            self.statuses[response.status_code] += 1
            self.slowest_s = max(self.slowest_s, response.elapsed.total_seconds())
            messages.append(assistant(response.raise_for_status().json()["choices"][0]["message"]["content"]))
            if self.over.wait(0.02):
                return

    def wait_for(self, more_calls):
        calls = self.statuses.total() + more_calls
        wait_until(lambda: self.statuses.total() >= calls)


@contextmanager
def load_through(gateways):
    load = Load()
    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(load.talk, gateways, name) for name in range(_CLIENTS)]
        try:
            yield load
        finally:
            load.over.set()
    for client in clients:
        client.result()


class _Others:
    def __init__(self, http, urls):
        self._http, self._urls, self._next = http, urls, itertools.cycle(urls)

    def chat(self, messages):
        body = {"model": MODEL, "messages": messages}
        return self._http.post(next(self._next) + "/v1/chat/completions", json=body)

    def are(self, count):
        return all(
            f"warmline_gateways {count}.0" in self._http.get(f"{url}/metrics").text for url in self._urls
        )


def wait_until_it_leads(gateway):
    wait_until(lambda: "warmline_leader 1.0" in httpx.get(f"{gateway.url}/metrics", trust_env=False).text)


def measure(postgres, event):
    def holder():
        with psycopg.connect(database_url) as connection:
            return connection.execute(_HOLDER).fetchone()

    with ExitStack() as stack:
        folder, database_url = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            postgres.new_database(),
        )
        urls, children = [stack.enter_context(FakeEngine()).url], []
        for name in "abc":
            (folder / name).mkdir()
            children.append(gateway_process(folder / name, urls, database_url=database_url).start())
            stack.callback(children[-1].stop, signal.SIGKILL)
            wait_until_it_leads(children[0])
        http = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        others, before = _Others(http, [child.url for child in children[1:]]), holder()
        wait_until(lambda: others.are(3))
        with load_through(others) as load:
            load.wait_for(50)
            if event == "outage":
                postgres.stop()
                load.wait_for(300)
                postgres.start()
            else:
                children[0].process.send_signal(signal.Signals[event])
            since_s = time.monotonic()
            wait_until(lambda: holder() not in (None, before) and others.are(3 if event == "outage" else 2))
            leader_s = time.monotonic() - since_s
            load.wait_for(50)
    return {
        "leader_s": round(leader_s, 2),
        "slowest_call_s": round(load.slowest_s, 2),
        "calls": load.statuses,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1)
    with Postgres() as postgres:
        for event in ["SIGTERM", "SIGKILL", "SIGSTOP", "outage"] * parser.parse_args().repeats:
            print(json.dumps({"event": event} | measure(postgres, event)), flush=True)


if __name__ == "__main__":
    main()

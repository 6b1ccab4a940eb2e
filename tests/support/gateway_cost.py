"""What a call costs one, four and eight gateways, and a leader that takes none itself. Each is a process.

python -m tests.support.gateway_cost [--conversations N] [--concurrency N]

The four that are "apart" have a database each, and so no leader in common.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil

from tests.fakes.background import free_port, wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.postgres import Postgres
from tests.support.talk import TOOLS, Talk

TURNS = 20


class Processes:
    """The first is the leader."""

    def __init__(self, stack, engine_url, database_urls):
        self.processes, self.clients = [], []
        for number, url in enumerate(database_urls):
            variables = {"WARMLINE_DATABASE_URL": url}
            port, folder = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
            flags = ["--replica", engine_url, "--port", str(port), "--data-dir", folder]
            command = [sys.executable, "-m", "warmline", "gateway", *flags]
            process = psutil.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL)
            self.processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
            http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
            self.clients.append(stack.enter_context(http))
            if number in (0, len(database_urls) - 1):
                wait_until(lambda: all(map(_is_ready, self.clients)), timeout_s=120)
        self._turns = itertools.count()

    def chat(self, messages, headers, **fields):
        body = {"model": MODEL, "messages": messages, **fields}
        http = self.clients[next(self._turns) % len(self.clients)]
        return http.post("/v1/chat/completions", json=body, headers=headers)

    def cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/ready").is_success


def measure(database_urls, options, leader_only):
    def talk(number):
        return Talk(gateways, name=str(number), tools=TOOLS).after(TURNS)

    with ExitStack() as stack:
        gateways = Processes(stack, stack.enter_context(FakeEngine()).url, database_urls)
        if leader_only:
            del gateways.clients[0], gateways.processes[1:]
        for number in range(len(database_urls)):
            talk(-1 - number)
        before_s = gateways.cpu_s()
        with ThreadPoolExecutor(options.concurrency) as pool:
            talks = list(pool.map(talk, range(options.conversations)))
        calls_s = [response.elapsed.total_seconds() for each in talks for response in each.responses]
        return {
            "cpu_ms_a_call": round(1000 * (gateways.cpu_s() - before_s) / len(calls_s), 2),
            "median_call_ms": round(1000 * statistics.median(calls_s), 2),
            "stayed": all(each.stayed() for each in talks),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--conversations", type=int, default=64)
    parser.add_argument("--concurrency", type=int, default=1)
    options = parser.parse_args()
    with Postgres() as postgres:
        arms = {"one": 1, "four": 4, "four apart": 4, "eight": 8, "the leader alone": 4}
        for arm, count in arms.items():
            shared = postgres.new_database()
            urls = [postgres.new_database() if arm == "four apart" else shared for _ in range(count)]
            figures = measure(urls, options, leader_only=arm == "the leader alone")
            print(json.dumps({"arm": arm} | figures), flush=True)


if __name__ == "__main__":
    main()

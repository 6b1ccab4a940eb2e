"""What a call costs one gateway on SQLite, one on PostgreSQL, and three on PostgreSQL. Each is a process.

python -m tests.support.gateway_cost [--conversations N]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from tests.fakes.background import free_port, wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.postgres import Postgres
from tests.support.talk import TOOLS, Talk

TURNS = 20


class Processes:
    def __init__(self, stack, count, engine_url, variables):
        self.processes, clients = [], []
        for _ in range(count):
            port, folder = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
            flags = ["--replica", engine_url, "--port", str(port), "--data-dir", folder]
            command = [Path(sys.executable).with_name("warmline"), "gateway", *flags]
            process = psutil.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL)
            self.processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
            http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
            clients.append(stack.enter_context(http))
        wait_until(lambda: all(map(_is_ready, clients)), timeout_s=120)
        self._clients = itertools.cycle(clients)

    def chat(self, messages, headers, **fields):
        body = {"model": MODEL, "messages": messages, **fields}
        return next(self._clients).post("/v1/chat/completions", json=body, headers=headers)

    def cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/ready").is_success


def measure(count, conversations, variables):
    with ExitStack() as stack:
        gateways = Processes(stack, count, stack.enter_context(FakeEngine()).url, variables)
        Talk(gateways, tools=TOOLS).after(TURNS)
        before_s = gateways.cpu_s()
        talks = [Talk(gateways, name=str(n), tools=TOOLS).after(TURNS) for n in range(conversations)]
        calls_s = [response.elapsed.total_seconds() for talk in talks for response in talk.responses]
        return {
            "cpu_ms_a_call": round(1000 * (gateways.cpu_s() - before_s) / len(calls_s), 2),
            "median_call_ms": round(1000 * statistics.median(calls_s), 2),
            "stayed": all(talk.stayed() for talk in talks),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--conversations", type=int, default=25)
    conversations = parser.parse_args().conversations
    limited = {"WARMLINE_TENANT_DEFAULTS__CONCURRENCY": "1"}
    with Postgres() as postgres:
        for arm, count, variables in (("one", 1, {}), ("three", 3, {}), ("three, with a limit", 3, limited)):
            shared = variables | {"WARMLINE_DATABASE_URL": postgres.new_database()}
            print(json.dumps({"arm": arm} | measure(count, conversations, shared)), flush=True)
    print(json.dumps({"arm": "one, on SQLite"} | measure(1, conversations, {})))


if __name__ == "__main__":
    main()

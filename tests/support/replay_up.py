"""Start `warmline up`, replay recorded conversations through it, and report what its engines prefilled.

python -m tests.support.replay_up FILE.jsonl.gz [--replace drained|killed] -- MODEL [FLAGS OF `up`]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from bench.errors import BenchError
from bench.replay.fleet import running_engines
from bench.replay.trial import Trial
from gateway.upstream.replicas.ranks import split_rank
from serving.process import Process
from tests.bench.benching import recorded
from tests.contract.client import Metrics
from tests.fakes.background import free_port, wait_until
from tests.support.messages import requests_in
from tests.support.recording import conversations_in

_COUNTERS = {
    "prefilled_tokens": ("prompt_tokens_by_source_total", "local_compute"),
    "ram_tokens": ("prompt_tokens_cached_by_source_total", "host"),
    "disk_tokens": ("prompt_tokens_cached_by_source_total", "disk"),
}


def _counted(server):
    page = Metrics(httpx.get(f"{server}/metrics", trust_env=False, timeout=60).text)
    return Counter({name: int(page.total(metric, source=of)) for name, (metric, of) in _COUNTERS.items()})


def _replicas(http, server=None):
    with suppress(httpx.TransportError):
        rows = http.get("/admin/replicas").json()["replicas"]
        return [row for row in rows if server in (None, split_rank(row["url"])[0])]
    return []


def _replace(http, up, server, how):
    """End an engine, for `up` to start another. Gives the counts that are lost with it."""

    def change(action):
        http.post(f"/admin/replicas/{action}", json={"url": server}).raise_for_status()

    port = server.rpartition(":")[2]
    engine = [each for each in psutil.Process(up.pid).children(recursive=True) if port in each.cmdline()][-1]
    if how == "drained":
        change("cordon")
        wait_until(lambda: not any(row["running_calls"] for row in _replicas(http, server)), 120)
    counts = _counted(server)
    engine.terminate() if how == "drained" else engine.kill()
    wait_until(lambda: all(row["fault"] for row in _replicas(http, server)), 120)
    change("uncordon")
    wait_until(lambda: time.sleep(0.5) or all(row["state"] == "up" for row in _replicas(http, server)), 600)
    return counts


def _play(http, up, conversations, options):
    servers = sorted({split_rank(row["url"])[0] for row in _replicas(http)})
    counts, calls = Counter(), sum(len(requests_in(each["messages"])) for each in conversations)
    # An engine's /tokenize ends with it, so the floor's tokens come from any that is up.
    each = [running_engines(http, [server]) for server in servers]

    def tokenize(call):
        with suppress(BenchError):
            return each[0].tokenize(call)
        return each[-1].tokenize(call)

    trial, replaced_at = Trial(replace(each[0], counters=None, tokenize=tokenize), [str(http.base_url)]), []

    def total():
        return http.get("/admin/usage").json()["total"]

    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(
            trial.play, recorded(conversations), range(len(conversations)), options.concurrency
        )
        for number, server in enumerate(servers if options.replace else (), 1):
            while total()["calls"] < 0.6 * calls * number / len(servers):
                time.sleep(1)
            replaced_at.append(total()["calls"])
            counts += _replace(http, up, server, options.replace)
    figures = playing.result()
    time.sleep(2)
    counts, ledger = sum(map(_counted, servers), counts), total()
    floor = figures.floor_tokens
    return {
        "calls": figures.calls,
        "failed": figures.failures.total(),
        "replaced_after_calls": replaced_at,
        "calls_by_replica": figures.calls_by_replica,
        "floor_tokens": floor,
        "excess_prefill": round(counts["prefilled_tokens"] / floor, 3),
        "engines": {name: counts[name] for name in _COUNTERS},
        "ledger": {"prefilled_tokens": ledger["input_tokens"] - ledger["cached_tokens"]}
        | {name: ledger[name] for name in ("cached_tokens", "ram_tokens", "disk_tokens")},
        "causes": {g["cause"]: g["calls"] for g in http.get("/admin/usage?by=cause").json()["groups"]},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--conversations", type=int)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--replace", choices=["drained", "killed"], help="each engine in turn, under load")
    parser.add_argument("words", nargs="+")
    options, port = parser.parse_args(), free_port()
    conversations = conversations_in(options.file, options.conversations)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "up.log")
        argv = [
            sys.executable,
            "-m",
            "warmline",
            "up",
            *options.words,
            f"--port={port}",
            "--data-dir",
            folder,
        ]
        with (
            Process(argv, os.environ, log, grace_s=60) as up,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
        ):
            wait_until(lambda: up.exit_code is not None or "is ready" in log.read_text(), 900)
            print(log.read_text(), file=sys.stderr)
            print(json.dumps(_play(http, up, conversations, options)))


if __name__ == "__main__":
    main()

"""Fill a ledger with made-up calls through the real rollups, and time its reports.

python -m tests.support.ledger_scale FOLDER [--calls N] [--database-url URL]

A ledger that already holds calls is only timed.
"""

import argparse
import gc
import os
import random
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import accumulate
from pathlib import Path

from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import func, select

from gateway.http.admin import add_admin_routes
from gateway.ledger.write.rollups import add_calls
from gateway.store.entry import Entry
from gateway.store.folder import open_store
from gateway.store.ledger_tables import DAY_S, calls, conversations, names, turns
from gateway.store.sql import exclusive, is_sqlite
from tests.support.ledger import new_ledger
from tests.support.ledger import run as run_ledger

DAYS = 90
TENANTS = [f"app-{number:02}" for number in range(40)]
MODELS = ["Qwen/Qwen3-32B", "Qwen/Qwen3-4B-Instruct-2507", "openai/gpt-oss-120b"]
REPLICAS = [f"http://engine-{number}:8000" for number in range(8)]
# The worst cases for the rollups: a clock in the system prompt, and a prompt for each user.
HEAD_FOR_EACH_CALL, HEAD_FOR_EACH_CONVERSATION, OBSERVED = TENANTS[2], TENANTS[1:12:4], TENANTS[2:6]
CHANCE_MISSES = ["evicted"] * 4 + ["history_edited", "client_window", "cut", "moved", "tools_changed"]
FIRST_PAGE = ["usage", "series", "series?step=hour&since=2d", "misses", "replica-usage"]
FIRST_PAGE += ["conversations", "conversations?order=heaviest"]
_TENANT_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(TENANTS) + 1)))
_TOKENS_PER_S = 9000


def conversation(rng, at_s):
    """Ten calls on average, in three turns."""
    [tenant] = rng.choices(TENANTS, cum_weights=_TENANT_WEIGHTS)
    model, replica, key = rng.choices(MODELS, (6, 3, 1))[0], rng.choice(REPLICAS), rng.randbytes(8).hex()
    prompt = TENANTS.index(tenant) * 3 + rng.randrange(3)
    head = key if tenant in HEAD_FOR_EACH_CONVERSATION else f"{prompt * 0x9E3779B97F4A7C15 % 2**64:016x}"
    head_tokens, name = 400 + prompt * 7919 % 20_000, f"session-{key[:10]}" if rng.random() < 0.5 else None
    policy, chance, seen = "observe" if tenant in OBSERVED else "default", rng.random, 0
    for turn in range(1, 2 + int(rng.expovariate(1 / 2.5))):
        for number in range(1, 2 + int(rng.expovariate(1 / 2.85))):
            at_s += 2 + 10 * chance()
            cause, place, lost = None if seen else "cold", None, 0
            if seen and tenant == HEAD_FOR_EACH_CALL:
                cause, place, lost, head = "system_changed", "messages[0]", seen, rng.randbytes(8).hex()
            elif seen and chance() < 0.05:
                cause, lost = rng.choice(CHANCE_MISSES), int(seen * chance())
                if cause in ("history_edited", "cut"):
                    place = f"messages[{rng.randrange(turn * 6)}]"
            new, luck = 50 + int(2500 * chance() ** 2) + (0 if seen else head_tokens), chance()
            yield Entry(
                request_id=f"{key}{turn:04x}{number:04x}",
                at_s=at_s,
                tenant=tenant,
                model=model,
                kind="summary" if cause == "cut" and luck < 0.3 else "client",
                outcome="ok" if luck < 0.98 else "stopped" if luck < 0.995 else "retried",
                policy=policy,
                conversation=key,
                name=name,
                turn=turn,
                round=number,
                replica=replica,
                response_id=f"chatcmpl-{key}{number}",
                sent_chars=(seen + new) * 4,
                head=head,
                head_tokens=head_tokens,
                input_tokens=seen + new,
                cached_tokens=seen - lost,
                output_tokens=20 + int(400 * chance()),
                estimated=0.98 < luck < 0.985,
                distinct_tokens=new,
                first_token_ms=30 + (new + lost) * 1000 // _TOKENS_PER_S,
                elapsed_ms=2000,
                prefill_s=(new + lost) / _TOKENS_PER_S,
                saved_s=(seen - lost) / _TOKENS_PER_S,
                lost_s=lost / _TOKENS_PER_S,
                cause=cause,
                lost_tokens=lost,
                place=place,
                character=place and 120,
                guard="repeats" if number == 20 else None,
                would_save_tokens=lost - 20 if policy == "observe" else None,
            )
            seen += new
        at_s += 60 * chance()


def fill(database, count):
    rng, start_s = random.Random(0), time.time() - DAYS * DAY_S
    gc.disable()
    for day in range(DAYS):
        wanted, entries = count * (day + 1) // DAYS - count * day // DAYS, []
        gc.collect()
        while len(entries) < wanted:
            entries += conversation(rng, start_s + (day + len(entries) / wanted) * DAY_S)
        with database.connect() as connection:
            if is_sqlite(database):
                # For the fill alone; reports run with the usual settings.
                for setting in ("journal_mode = off", "synchronous = off", "cache_size = -1500000"):
                    connection.exec_driver_sql(f"pragma {setting}").close()
        with exclusive(database, "ledger") as connection:
            add_calls(connection, entries[:wanted])
        print(f"\rfilled {(day + 1) / DAYS:.0%}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    if not is_sqlite(database):
        with database.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("analyze")  # As autovacuum would have by now.


def report(label, action, repeats=5):
    times_s, before = [], sum(os.times()[:4])
    for _ in range(repeats):
        started_s = time.perf_counter()
        action()
        times_s.append(time.perf_counter() - started_s)
    cpu_s = (sum(os.times()[:4]) - before) / repeats
    figures = f"median {statistics.median(times_s):.2f} s, slowest {max(times_s):.2f} s, CPU {cpu_s:.2f} s"
    print(f"{label:56} {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--database-url")
    options = parser.parse_args()
    database = open_store(options.folder, None, options.database_url).database
    with database.connect() as connection:
        empty = not connection.execute(calls.select().limit(1)).first()
    if empty:
        fill(database, options.calls)
    database.dispose()
    with database.connect() as connection:
        counts = (
            connection.scalar(select(func.count()).select_from(t)) for t in (calls, conversations, turns)
        )
        print("{:,} calls, {:,} conversations, {:,} turns".format(*counts), f"on {database.dialect.name}")
        name = connection.scalar(select(names.c.name).limit(1))
    commands = [f"usage --by {by}" for by in ("tenant", "model", "day", "cause")]
    commands += [f"usage --tenant {TENANTS[2]}", f"usage --model {MODELS[2]} --since 7d", f"explain {name}"]
    environment = os.environ | ({"WARMLINE_DATABASE_URL": url} if (url := options.database_url) else {})
    for command in commands:
        words = [sys.executable, "-m", "warmline", *command.split(), "--data-dir", options.folder]
        run = partial(subprocess.run, words, env=environment, check=True, stdout=subprocess.DEVNULL)
        report(f"warmline {command}", run)
    with run_ledger(new_ledger(options.folder, options.database_url, ledger_days=0)) as ledger:
        app = FastAPI()
        add_admin_routes(app, ledger)
        with TestClient(app) as client:
            report("the first page's routes, in turn", lambda: [fetch(client, path) for path in FIRST_PAGE])
            for path in FIRST_PAGE:
                report(f"  /admin/{path}", partial(fetch, client, path))


def fetch(client, path):
    client.get(f"/admin/{path}").raise_for_status()


if __name__ == "__main__":
    main()

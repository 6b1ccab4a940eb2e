"""A ledger that runs without a gateway, and entries for it."""

import asyncio
import random
import subprocess
import time
from contextlib import contextmanager

from sqlalchemy import func, select

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.ledger.write.ledger import Ledger
from gateway.misses.causes import CAUSES
from gateway.store.entry import Entry
from gateway.store.folder import open_store
from gateway.store.ledger_tables import DAY_S, calls, days
from gateway.store.tables import metadata


def new_ledger(folder, database_url=None, **settings):
    store = open_store(folder, "the tests' own secret", database_url)
    return Ledger(store, LiveSettings(Settings(replicas=["http://127.0.0.1:1"], **settings)))


@contextmanager
def run(ledger):
    with asyncio.Runner() as runner:
        context = ledger.running()
        runner.run(context.__aenter__())
        try:
            yield ledger
        finally:
            runner.run(context.__aexit__(None, None, None))
            ledger.database.dispose()


def store_all(ledger, entries):
    for entry in entries:
        ledger.record(entry)
    assert ledger.flush()


def call(**fields):
    return Entry(**{"tenant": "a", "model": "m", "outcome": "ok", "input_tokens": 10} | fields)


def stored_totals(ledger):
    """Calls and input tokens, which the rows and their rollup must agree on."""
    of_rows = select(func.count(), func.sum(calls.c.input_tokens))
    of_rollup = select(func.sum(days.c.calls), func.sum(days.c.input_tokens)).where(days.c.facet == "all")
    with ledger.database.connect() as connection:
        first, second = (
            tuple(int(n or 0) for n in connection.execute(q).one()) for q in (of_rows, of_rollup)
        )
    assert first == second
    return first


def rows_by_table(ledger, tables):
    with ledger.database.connect() as connection:
        return {t.name: connection.scalar(select(func.count()).select_from(t)) for t in tables}


def tables_with(database, tenant):
    owned = (table for table in metadata.tables.values() if "tenant" in table.c)
    with database.connect() as connection:
        return {t.name for t in owned if connection.execute(t.select().filter_by(tenant=tenant)).first()}


def files_hold(folder, text):
    """By another process: one that closes a file of SQLite's loses its locks on it."""
    return subprocess.run(["grep", "-rqaF", text, folder]).returncode == 0


def random_entries(count, seed=0):
    """Every kind of row, over the last five days and in no order."""
    rng, now_s = random.Random(seed), time.time()
    for _ in range(count):
        number, tokens = rng.randrange(40), rng.randrange(100, 50_000)
        cause = rng.choice([None] * 10 + list(CAUSES))
        lost = rng.randrange(1, tokens) if cause not in (None, "cold") else 0
        yield Entry(
            at_s=now_s - rng.uniform(0, 5 * DAY_S),
            tenant=rng.choice(["a", "b", None]),
            model=f"m{number % 2}",
            kind=rng.choice(["client"] * 8 + ["summary", "warm"]),
            outcome=rng.choice(["ok"] * 6 + ["stopped", "retried", "503"]),
            conversation=f"c{number}" if number else None,
            name=f"n{number % 7}",
            turn=rng.randint(1, 3),
            round=rng.randint(1, 30),
            replica=rng.choice(["r1", "r2"]),
            head=f"h{number % 3}",
            head_tokens=30 * (1 + number % 3),
            input_tokens=tokens,
            cached_tokens=rng.randrange(tokens),
            output_tokens=rng.randrange(500),
            distinct_tokens=rng.randrange(tokens),
            estimated=rng.random() < 0.1,
            prefill_s=rng.random(),
            saved_s=rng.random(),
            lost_s=lost / 1e4,
            cause=cause,
            lost_tokens=lost,
            place=rng.choice([None, "messages[0]", "tools[2]"]) if lost else None,
            guard=rng.choice([None] * 9 + ["rounds"]),
            would_save_tokens=(would_save := rng.choice([None, None, 0, -700, 50])),
            would_remove_tokens=tokens // 3 if would_save else 0,
            policy=("default", "agent", "chat")[tokens % 3],
            capped_tokens=tokens // 2 if tokens % 5 == 0 else 0,
            cut_tokens=2 * tokens if tokens % 7 == 0 else 0,
            key=(None, "k1", "k2", "k3")[tokens % 4],
            gpu_s=(gpu_s := tokens / 1e4 if tokens % 11 > 3 else None),
            gpu_prefill_s=gpu_s and gpu_s / 4,
            gpu_decode_s=gpu_s and 3 * gpu_s / 4,
            cost=gpu_s and gpu_s / 1000 if tokens % 13 > 2 else None,
        )

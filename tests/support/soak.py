"""Call a gateway in every dialect while replicas are killed, its store stops and clients leave. Then audit
the ledger against what the clients saw. It exits with 1 if a row is lost, doubled or wrong.

python -m tests.support.soak [SECONDS]
"""

import json
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import httpx
import psycopg
from psycopg.rows import namedtuple_row

from gateway.store.ledger_tables import calls
from tests.fakes.background import wait_until
from tests.support.messages import assistant, prose, user
from tests.support.postgres import Postgres
from tests.support.processes import engine_process, gateway_process
from tests.support.sockets import COMPLETIONS, DIALECTS, connect, request_for, response_on, whole

REPLICAS, CLIENTS, TURNS = 3, 8, 6
TOKEN_S, PAUSE_S = 0.04, 0.4
KILL_EVERY_S, STORE_EVERY_S, STORE_AWAY_S = 20, 45, 15
_WHEN_TO_LEAVE = [None] * 7 + ["in the body", "before the answer", "in the answer"]
_ENDS = (b"data: [DONE]", b"event: response.completed", b"event: response.incomplete", b"event: message_stop")


@dataclass
class Seen:
    """One call, as its client knows it."""

    ending: str
    request_id: str | None = None
    output_tokens: int | None = None


def call(url, path, fields, leaves):
    sent = whole(path, fields)
    with connect(url, sent[:-5] if leaves == "in the body" else sent) as sock:
        if leaves in ("in the body", "before the answer"):
            time.sleep(0.02)
            return Seen(f"left {leaves}")
        with response_on(sock) as response:
            request_id = response.headers["x-request-id"]
            if response.status != 200:
                return Seen(f"{response.status} {json.load(response)['error']['code']}", request_id)
            if leaves and fields["stream"]:
                return Seen(f"left {leaves}", request_id)
            body = response.read()
    if fields["stream"] and not any(end in body for end in _ENDS):
        assert b'"error"' in body, "a stream was cut off without an error"
        return Seen("error event", request_id)
    return Seen("answered", request_id, int(re.findall(rb'"(?:completion|output)_tokens": ?(\d+)', body)[-1]))


def keep_calling(url, number, stopping):
    chance, seen = random.Random(number), []
    for path in cycle(chance.sample([*DIALECTS, COMPLETIONS], 4)):
        messages = []
        for _ in range(TURNS):
            if stopping.wait(chance.uniform(0, 2 * PAUSE_S)):
                return seen
            messages.append(user(prose(400, chance.random())))
            fields = request_for(path, messages, stream=chance.random() < 0.7)
            if fields["stream"] and path.endswith("completions"):
                fields["stream_options"] = {"include_usage": True}
            seen.append(call(url, path, fields, chance.choice(_WHEN_TO_LEAVE)))
            messages.append(assistant(prose(100, chance.random())))
    raise AssertionError


def keep_killing(engines, stopping):
    chance, kills = random.Random(0), 0
    while not stopping.wait(KILL_EVERY_S):
        # Now and then, all at once.
        victims = engines if chance.random() < 0.15 else [chance.choice(engines)]
        for engine in victims:
            engine.stop(signal.SIGKILL)
        for engine in victims:
            engine.start()
        kills += len(victims)
    return kills


def keep_stopping(postgres, stopping):
    outages = 0
    while not stopping.wait(STORE_EVERY_S - STORE_AWAY_S):
        outages += 1
        if outages % 3:
            postgres.stop()
            stopping.wait(STORE_AWAY_S)
            postgres.start()
        else:
            with postgres.frozen():
                stopping.wait(STORE_AWAY_S)
    return outages


def audit(seen, rows):
    """What is wrong, in words."""
    by_id = defaultdict(list)
    for row in rows:
        if row.kind == "client" and row.outcome != "retried":
            by_id[row.request_id].append(row)
    if len(by_id) != len(seen):
        yield f"{len(seen)} calls were made, and the ledger has {len(by_id)}"
    for request_id, own in by_id.items():
        if len(own) > 1 or own[0].outcome == "internal_error":
            yield f"{request_id} has the rows {[row.outcome for row in own]}"
    for each in (each for each in seen if each.request_id):
        found = [(row.outcome, row.output_tokens) for row in by_id.get(each.request_id, ())]
        if not found or (each.ending == "answered" and found != [("ok", each.output_tokens)]):
            yield f"{each} has the rows {found}"


def _is_idle(gateway):
    fleet = httpx.get(f"{gateway.url}/admin/fleet", trust_env=False).json()
    return not fleet["waiting_calls"] and not any(replica["running_calls"] for replica in fleet["replicas"])


def soak(duration_s, folder, stack):
    postgres, stopping = stack.enter_context(Postgres()), threading.Event()
    engines = [stack.enter_context(engine_process(folder, TOKEN_S)) for _ in range(REPLICAS)]
    database_url = postgres.new_database()
    gateway = stack.enter_context(
        gateway_process(folder, [e.url for e in engines], database_url=database_url)
    )
    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        clients = [pool.submit(keep_calling, gateway.url, number, stopping) for number in range(CLIENTS)]
        kills, outages = (
            pool.submit(keep_killing, engines, stopping),
            pool.submit(keep_stopping, postgres, stopping),
        )
        try:
            rss_mb = [time.sleep(duration_s / 5) or gateway.rss_mb() for _ in range(5)]
        finally:
            stopping.set()
    seen = [each for client in clients for each in client.result()]
    # The last rows must outlast a gateway that stops while its store is away.
    postgres.stop()
    seen += [call(gateway.url, path, request_for(path, stream=False), None) for path in DIALECTS]
    wait_until(lambda: _is_idle(gateway))
    figures = {"gateway_rss_mb": rss_mb, "gateway_files": gateway.process.num_fds()}
    gateway.stop()
    postgres.start()
    gateway.start()
    wait_until(lambda: not any((folder / "data/spill").glob("*.batch")))
    with psycopg.connect(database_url, row_factory=namedtuple_row) as connection:
        rows = connection.execute(f"select * from {calls.name}").fetchall()
    errors = [line for line in gateway.log.read_text().splitlines() if "Traceback" in line]
    return figures | {
        "calls": len(seen),
        "replicas_killed": kills.result(),
        "store_outages": outages.result() + 1,
        "endings": Counter(each.ending for each in seen),
        "rows": Counter(row.outcome for row in rows),
        "faults": [*audit(seen, rows), *errors],
    }


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        result = soak(float(sys.argv[1]) if sys.argv[1:] else 600, folder, stack)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["faults"]))


if __name__ == "__main__":
    main()

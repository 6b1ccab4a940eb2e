"""Call a gateway in every dialect while replicas are killed or misbehave, its store stops and clients leave.
Then audit the ledger against what the clients saw. It exits with 1 if a row is lost, doubled or wrong, or if
a replica's fault did more harm than it may.

python -m tests.stress.soak [SECONDS]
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
from itertools import count, cycle
from pathlib import Path

import httpx
import psycopg
from psycopg.rows import namedtuple_row

from gateway.store.ledger_tables import calls
from tests.fakes.background import wait_until
from tests.fakes.faulty import DROPPED, POISON
from tests.support.messages import assistant, prose, user
from tests.support.postgres import Postgres
from tests.support.processes import engine_process, gateway_process
from tests.support.sockets import CHAT, COMPLETIONS, DIALECTS, connect, request_for, response_on, whole
from tests.support.talk import TOOLS

REPLICAS, CLIENTS, TURNS = 4, 8, 6
TOKEN_S, PAUSE_S = 0.04, 0.4
KILL_EVERY_S, STORE_EVERY_S, STORE_AWAY_S = 10, 45, 15
_ANSWERED = {"answered"}
_WHEN_TO_LEAVE = [None] * 7 + ["in the body", "before the answer", "in the answer"]
_ENDS = (b"data: [DONE]", b"event: response.completed", b"event: response.incomplete", b"event: message_stop")


@dataclass
class Seen:
    """One call, as its client knows it."""

    ending: str
    request_id: str | None = None
    output_tokens: int | None = None


def _read(response):
    """Keep-alives would hide a call that never ends."""
    body, deadline_s = b"", time.monotonic() + 180
    while piece := response.read1():
        assert time.monotonic() < deadline_s, "a call never ended"
        body += piece
    return body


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
            body = _read(response)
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


class Faults:
    """Each method brings about one fault and mends it, and yields what the gateway got wrong."""

    def __init__(self, url, engines):
        self._url, self._engines, self._numbers = url, engines, count()
        self._turns = cycle([self.poison, self.no_tool_parser, self.slow_decoding, self.dropped_call])
        self.seen, self.tried, self.found = [], Counter(), []

    def try_next(self):
        fault = next(self._turns)
        wait_until(lambda: {row["state"] for row in self._replicas()} == {"up"}, timeout_s=120)
        self.tried[fault.__name__] += 1
        self.found += [f"{fault.__name__}: {finding}" for finding in fault()]

    def poison(self):
        messages = [user(f"{POISON} {next(self._numbers)}")]
        ways = [(path, request_for(path, messages, stream=s)) for path in DIALECTS for s in (False, True)]
        endings = self._send(ways) | self._send(ways)
        crashed = [engine for engine in self._engines if engine.process.poll() is not None]
        if len(crashed) > 2 or endings != {"400 request_quarantined"}:
            yield f"it cost {len(crashed)} replicas, and ended as {endings}"
        for engine in crashed:
            engine.start()

    def no_tool_parser(self):
        return self._falls_short({"parses_tools": False}, {"parses_tools": True}, "refuses", tools=TOOLS)

    def slow_decoding(self):
        slow, sound = {"token_s": 30 * TOKEN_S}, {"token_s": TOKEN_S}
        return self._falls_short(slow, sound, "slowly", max_tokens=8, ignore_eos=True)

    def dropped_call(self):
        self._set(self._engines, drops=True)
        threading.Timer(3, self._set, [self._engines], {"drops": False}).start()
        if (
            endings := self._ask(1, DROPPED, stream=True, stream_options={"include_usage": True})
        ) != _ANSWERED:
            yield f"it ended as {endings}"

    def _falls_short(self, fault, cure, words, **fields):
        def is_named():
            return any(row["url"] == url and words in (row["fault"] or "") for row in self._replicas())

        url, endings = max(self._replicas(), key=lambda row: row["weight"])["url"], set()
        engines = [engine for engine in self._engines if engine.url == url]
        for changes, should_be_named in ((fault, True), (cure, False)):
            self._set(engines, **changes)
            deadline_s = time.monotonic() + 60
            while is_named() != should_be_named and time.monotonic() < deadline_s:
                endings |= self._ask(4 * REPLICAS, "", **fields)
                time.sleep(1)
            if is_named() != should_be_named:
                yield f"{url} was {'never' if should_be_named else 'still'} named"
        if endings != _ANSWERED:
            yield f"calls ended as {endings}"

    def _ask(self, calls, text, **fields):
        questions = [[user(f"{text} {next(self._numbers)}")] for _ in range(calls)]
        return self._send(
            [(CHAT, request_for(CHAT, messages, **{"stream": False} | fields)) for messages in questions]
        )

    def _send(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            seen = list(pool.map(lambda each: call(self._url, *each, None), requests))
        self.seen += seen
        return {each.ending for each in seen}

    def _set(self, engines, **faults):
        for engine in engines:
            httpx.post(f"{engine.url}/faults", json=faults, trust_env=False).raise_for_status()

    def _replicas(self):
        return httpx.get(f"{self._url}/admin/replicas", trust_env=False).json()["replicas"]


def keep_killing(engines, faults, stopping):
    chance, kills = random.Random(0), 0
    while not stopping.wait(KILL_EVERY_S / 2):
        faults.try_next()
        if stopping.wait(KILL_EVERY_S / 2):
            break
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
    by_id, first_inputs = defaultdict(list), {}
    for row in sorted(rows, key=lambda row: row.input_tokens):
        if row.kind == "client" and row.output_tokens:
            first_inputs.setdefault(row.request_id, row.input_tokens)
        if row.kind == "client" and row.outcome != "retried":
            by_id[row.request_id].append(row)
    if len(by_id) != len(seen):
        yield f"{len(seen)} calls were made, and the ledger has {len(by_id)}"
    for request_id, own in by_id.items():
        if len(own) > 1 or own[0].outcome == "internal_error":
            yield f"{request_id} has the rows {[row.outcome for row in own]}"
    for each in (each for each in seen if each.request_id):
        # The start of a resumed answer is input to the replica that went on with it.
        found = [
            (
                row.outcome,
                row.output_tokens + row.input_tokens - first_inputs.get(row.request_id, row.input_tokens),
            )
            for row in by_id.get(each.request_id, ())
        ]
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
    faults = Faults(gateway.url, engines)
    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        clients = [pool.submit(keep_calling, gateway.url, number, stopping) for number in range(CLIENTS)]
        kills, outages = (
            pool.submit(keep_killing, engines, faults, stopping),
            pool.submit(keep_stopping, postgres, stopping),
        )
        try:
            rss_mb = [time.sleep(duration_s / 5) or gateway.rss_mb() for _ in range(5)]
        finally:
            stopping.set()
    seen = [each for client in clients for each in client.result()]
    if innocent := sum(each.ending == "400 request_quarantined" for each in seen):
        faults.found.append(f"{innocent} calls that did no harm were quarantined")
    seen += faults.seen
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
        "replica_faults": faults.tried,
        "store_outages": outages.result() + 1,
        "endings": Counter(each.ending for each in seen),
        "rows": Counter(row.outcome for row in rows),
        "faults": [*audit(seen, rows), *faults.found, *errors],
    }


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        result = soak(float(sys.argv[1]) if sys.argv[1:] else 600, folder, stack)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["faults"]))


if __name__ == "__main__":
    main()

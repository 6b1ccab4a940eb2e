"""Have a released gateway fill a SQLite folder and a PostgreSQL database, and keep both for the tests.

python -m tests.generators.release CHECKOUT FORMAT_VERSION
"""

import fcntl
import json
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import httpx
import psycopg

from gateway.store import postgres, sqlite
from gateway.store.sql import exclusive
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.messages import prose, system, user
from tests.support.postgres import Postgres, find_programs
from tests.support.processes import Child
from tests.support.talk import RULES, TOOLS, shuffled_tools

RECORDINGS = Path(__file__).parents[1] / "gateway" / "store" / "releases"
# A stored conversation names its replica, so these cannot be free ports. No other test uses them.
_PORTS = (11901, 11902, 11903)
_SCHEDULE = {"max_turns": 15, "every_turns": 10, "keep_turns": 3, "summary_model": "writer"}
SETTINGS = {"transcripts": True, "policies": {"default": _SCHEDULE | {"warm_cuts": False}}}
REPORTS = (
    "usage",
    "usage?by=cause",
    "series",
    "misses",
    "conversations",
    "explain?conversation=kept",
    "transcript?conversation=kept",
)


@contextmanager
def engines():
    """Two replicas, and the model that writes summaries."""
    numbers = count(1)
    writer = FakeEngine(model="writer", reply=lambda _: f"Summary {next(numbers)} ends.")
    with Path(__file__).open() as lock, ExitStack() as stack:
        # Tests on several workers take turns with the ports.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for engine, port in zip(made := [FakeEngine(), FakeEngine(), writer], _PORTS, strict=True):
            engine.port, engine.url = port, f"http://127.0.0.1:{port}"
            stack.enter_context(engine)
        yield made


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def take_turn(http, key, history):
    """A client with a clock and shuffled tools, so that its prompts depend on what was learned and stored."""
    clock = f"Current time: {datetime.fromtimestamp(time.time(), UTC).isoformat(timespec='milliseconds')}"
    history.append(user(f"Question {len(history)}: {prose(400, len(history))}"))
    body = {
        "model": MODEL,
        "messages": [system(f"{clock}\n{RULES}"), *history],
        "tools": shuffled_tools(TOOLS, random.Random(len(history))),
        "prompt_cache_key": "kept",
    }
    response = http.post("/v1/chat/completions", json=body, headers=bearer(key)).raise_for_status()
    history.append({"role": "assistant", "content": response.json()["choices"][0]["message"]["content"]})
    return response


class Release:
    """The commands of a checkout, on the store in `folder`."""

    def __init__(self, checkout, folder, replicas, database_url):
        self._checkout, self._folder = checkout, folder
        settings = SETTINGS | {"replicas": [each.url for each in replicas], "data_dir": str(folder / "data")}
        settings |= {"database_url": database_url} if database_url else {}
        (folder / "settings.yaml").write_text(json.dumps(settings))
        self._environment = {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
        self._config = ["--config", str(folder / "settings.yaml")]

    def run(self, *words):
        argv = [sys.executable, "-m", "warmline", *words, *self._config]
        return subprocess.check_output(argv, env=self._environment, text=True).strip()

    @contextmanager
    def gateway(self):
        def argv(port):
            return ["warmline", "gateway", "--port", port, *self._config]

        with (
            Child(argv, "/ready", self._folder / "gateway.log", self._environment) as child,
            httpx.Client(base_url=child.url, trust_env=False, timeout=60) as http,
        ):
            wait_until(lambda: http.get("/ready").json()["replicas_up"] == len(_PORTS))
            yield http


def _fill(release, replicas, database):
    keys = {role: release.run("keys", "create", "shop") for role in ("client", "revoked")}
    keys["admin"] = release.run("keys", "create", "ops", "--admin")
    release.run("keys", "revoke", keys["revoked"])
    client, admin, history, responses = bearer(keys["client"]), bearer(keys["admin"]), [], []
    with ExitStack() as stack:
        # It outlasts the gateway, which then leaves its last row in the spill folder.
        blocker = stack.enter_context(ExitStack())
        http = stack.enter_context(release.gateway())

        def change(action, replica):
            http.post(
                f"/admin/replicas/{action}", json={"url": replica.url}, headers=admin
            ).raise_for_status()

        # The conversation is where a gateway that knew nothing of it would not send it.
        change("cordon", replicas[0])
        for _ in range(17):
            take_turn(http, keys["client"], history)
            time.sleep(0.3)
        sent = replicas[1].received[-1].body
        change("uncordon", replicas[0])
        change("cordon", replicas[1])
        for text in ("My name is Ada.", "What is it?"):
            body = {"model": MODEL, "instructions": "Be brief.", "input": text}
            body["previous_response_id"] = responses[-1]["id"] if responses else None
            responses.append(http.post("/v1/responses", json=body, headers=client).raise_for_status().json())
        time.sleep(2)
        reports = {
            path: http.get(f"/admin/{path}", headers=admin).raise_for_status().text for path in REPORTS
        }
        blocker.enter_context(exclusive(blocker.enter_context(database()), "ledger"))
        body = {"model": "writer", "messages": [user("This row is spilled.")]}
        http.post("/v1/chat/completions", json=body, headers=admin).raise_for_status()
    seen = {"keys": keys, "history": history, "sent": sent, "responses": responses, "reports": reports}
    return seen | {"at_s": time.time()}


def _record(checkout, archive, database_url):
    with tempfile.TemporaryDirectory() as name, engines() as replicas:
        folder = Path(name)
        release = Release(checkout, folder, replicas, database_url)
        seen = _fill(release, replicas, lambda: _unmigrated(folder, database_url))
        (folder / "seen.json").write_text(json.dumps(seen))
        if database_url:
            dump = [find_programs() / "pg_dump", "--inserts", "--no-owner", database_url]
            lines = subprocess.check_output(dump, text=True).splitlines(keepends=True)
            (folder / "dump.sql").write_text("".join(line for line in lines if not line.startswith("\\")))
        with tarfile.open(archive, "w:xz") as packed:
            for path in (folder / kept for kept in ("data", "seen.json", "dump.sql")):
                if path.exists():
                    packed.add(path, path.name)


@contextmanager
def _unmigrated(folder, database_url):
    database = postgres.connect(database_url) if database_url else sqlite.connect(folder / "data/warmline.db")
    yield database
    database.dispose()


def unpack(version, folder, database_url):
    """Lay out a recorded store, and give what its gateway saw and said."""
    with tarfile.open(RECORDINGS / f"{version}-{'postgres' if database_url else 'sqlite'}.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    if database_url:
        with psycopg.connect(database_url) as connection:
            connection.execute((folder / "dump.sql").read_text())
    return json.loads((folder / "seen.json").read_text())


if __name__ == "__main__":
    tree, format_version = Path(sys.argv[1]).absolute(), sys.argv[2]
    _record(tree, RECORDINGS / f"{format_version}-sqlite.tar.xz", None)
    with Postgres() as server:
        _record(tree, RECORDINGS / f"{format_version}-postgres.tar.xz", server.new_database())

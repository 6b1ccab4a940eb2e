"""A small file system fills up. Each case runs in a process that has it to itself."""

import json
import logging
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gateway.ledger.write import spill
from gateway.store.folder import open_store
from gateway.store.keys import create_key
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.support.dialects import Responses, bulky_input
from tests.support.gateway import RunningGateway
from tests.support.ledger import call, new_ledger, run, stored_totals
from warmline.cli import app

UNSHARE = ["unshare", "--map-root-user", "--mount"]


def fill(disk):
    with suppress(OSError), (disk / "junk").open("ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
    assert shutil.disk_usage(disk).free == 0


def warmline(disk, *words):
    result = CliRunner().invoke(app, [*words, "--data-dir", str(disk / "data")], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def text_stops_short_of_a_full_disk_and_a_full_one_can_be_freed(disk):
    database = open_store(disk / "data", None).database
    keys = [{"x-api-key": create_key(database, tenant)} for tenant in "abc"]
    with FakeEngine() as engine, RunningGateway([engine.url], disk / "data") as gateway:
        greedy, other, _ = (Responses(gateway.wait_for_replicas(), key) for key in keys)
        kept = other.create(input=bulky_input(2**21))
        while (answer := greedy.post(input=bulky_input(2**21))).is_success:
            stored = len(engine.received)
        assert (answer.status_code, len(engine.received)) == (507, stored) and "`store: false`" in answer.text
        assert gateway.row_of(other.post(store=False)).outcome == "ok"

        fill(disk)
        warmline(disk, "keys", "revoke", keys[0]["x-api-key"])
        assert greedy.post(store=False).status_code == 401
        fill(disk)
        assert other.delete(kept["id"]).is_success
        fill(disk)
        assert f"Deleted {stored - 1} from responses" in warmline(disk, "forget", "--tenant", "a")
        (disk / "junk").unlink()
        wait_until(lambda: other.post(input=bulky_input(2**21)).is_success)
    database.dispose()
    fill(disk)
    warmline(disk, "keys", "revoke", json.loads(warmline(disk, "keys", "list", "--json"))[2]["id"])


def a_shutdown_keeps_the_rows_that_it_can_and_tells_of_the_rest(disk):
    errors = []
    spill.log.parent.addHandler(handler := logging.Handler(logging.ERROR))
    handler.emit = lambda record: errors.append(record.getMessage())
    for rows in (300, 5000):
        with run(ledger := new_ledger(disk / "data")):
            assert ledger.flush()
            # Without this, the log would have room in what it has already taken.
            with ledger.database.connect() as connection:
                connection.exec_driver_sql("pragma wal_checkpoint(truncate)")
            fill(disk)
            for _ in range(rows):
                ledger.record(call())
        (disk / "junk").unlink()
        assert rows > 300 or not errors
    with run(new_ledger(disk / "data")) as reopened:
        assert reopened.flush()
    assert stored_totals(reopened)[0] == 5300 - ledger.dropped_rows < 5300
    assert errors == [
        f"{ledger.dropped_rows} ledger rows are lost: neither the disk nor the database takes them"
    ]


@pytest.mark.parametrize(
    "case",
    [
        text_stops_short_of_a_full_disk_and_a_full_one_can_be_freed,
        a_shutdown_keeps_the_rows_that_it_can_and_tells_of_the_rest,
    ],
)
def test_on_a_small_disk(tmp_path, case):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    argv = [*UNSHARE, sys.executable, "-m", "tests.gateway.store.test_full_disk", case.__name__, tmp_path]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", sys.argv[2]], check=True)
    globals()[sys.argv[1]](Path(sys.argv[2]))

"""How large a full ledger is, and how long its reports take."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import httpx
from sqlalchemy import Engine, func, select

from bench.errors import BenchError
from bench.launcher import Server, environment
from bench.layout import WIDTH, wrap
from bench.measure.target import http_client
from bench.overhead.made_up_calls import DAYS, HEAD_FOR_EACH_CALL, MODELS, TENANTS, calls_by_day
from bench.overhead.servers import Rig
from gateway.ledger.reports.questions import REPORTS
from gateway.ledger.write.rollups import add_calls
from gateway.store import ledger_tables
from gateway.store.folder import existing_database, open_store
from gateway.store.sql import exclusive, is_sqlite
from gateway.store.sqlite import FILE
from serving.progress import Progress

_COMMANDS = (
    *(f"usage --by {grouping}" for grouping in ("tenant", "model", "day", "cause")),
    f"usage --tenant {HEAD_FOR_EACH_CALL}",
    f"usage --model {MODELS[0]} --since 7d",
)
_ROW = "{:<56}{:>12}{:>12}"
_OWN_TABLES = "from pg_tables where schemaname = current_schema()"


def time_reports(
    rig: Rig, engine: Server, database_url: str | None, calls: int, repeats: int, progress: Progress
) -> str:
    folder = rig.folder / "ledger"
    open_store(folder, None, database_url).database.dispose()
    with existing_database(folder, database_url) as database:
        _fill(database, calls, progress)
        size_bytes = _size_bytes(database, folder)
        with database.connect() as connection:
            conversations = connection.scalar(select(func.count()).select_from(ledger_tables.conversations))
            conversation = connection.scalar(select(func.max(ledger_tables.calls.c.conversation)))
    # The oldest calls would otherwise be expiring meanwhile.
    settings = {"data_dir": folder, "database_url": database_url, "ledger_days": "0"}
    with (
        progress.step("Timing the reports"),
        rig.gateway(engine.url, None, **settings) as gateway,
        http_client() as http,
    ):
        actions = {
            f"warmline {command}": partial(_run, command, environment(**settings))
            for command in (*_COMMANDS, f"explain {conversation}")
        }
        for path in (f"/admin/{name}" for name in REPORTS if name != "explain"):
            actions[f"GET {path}"] = partial(_get, http, gateway.url + path)
        rows = [_row(name, action, repeats) for name, action in actions.items()]
    summary = (
        f"{calls:,} made-up calls in {conversations:,} conversations, of {len(TENANTS)} tenants over {DAYS} "
        f"days, take {size_bytes / 1e6:,.0f} MB in {'PostgreSQL' if database_url else 'SQLite'}: "
        f"{size_bytes / calls:,.0f} bytes a call. A command's time includes starting Python."
    )
    return "\n".join([_ROW.format("Report", "Median s", "Slowest s"), "-" * WIDTH, *rows, "", wrap(summary)])


def _fill(database: Engine, calls: int, progress: Progress) -> None:
    """Through the code that writes a gateway's rows and rollups."""
    with progress.step("Filling the ledger") as show:
        for day, entries in enumerate(calls_by_day(calls, time.time()), 1):
            with exclusive(database, "ledger") as connection:
                add_calls(connection, entries)
            show(f"day {day} of {DAYS}")
        if not is_sqlite(database):
            # As autovacuum would have by now.
            with database.begin() as connection:
                for table in (
                    connection.exec_driver_sql(f"select quote_ident(tablename) {_OWN_TABLES}").scalars().all()
                ):
                    connection.exec_driver_sql(f"analyze {table}")


def _size_bytes(database: Engine, folder: Path) -> int:
    if is_sqlite(database):
        # Closing the last connection moves the write-ahead log into the file.
        database.dispose()
        return (folder / FILE).stat().st_size
    with database.connect() as connection:
        query = f"select sum(pg_total_relation_size(quote_ident(tablename))) {_OWN_TABLES}"
        return int(connection.exec_driver_sql(query).scalar_one())


def _run(command: str, variables: dict[str, str]) -> None:
    argv = [sys.executable, "-m", "warmline", *command.split()]
    done = subprocess.run(argv, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"`warmline {command}` failed: {done.stderr.strip()}")


def _get(http: httpx.Client, url: str) -> None:
    try:
        http.get(url).raise_for_status()
    except httpx.HTTPError as error:
        raise BenchError(f"a report failed: {error}") from None


def _row(name: str, action: Callable[[], None], repeats: int) -> str:
    times_s = []
    for _ in range(repeats):
        started_s = time.monotonic()
        action()
        times_s.append(time.monotonic() - started_s)
    return _ROW.format(name, f"{median(times_s):.2f}", f"{max(times_s):.2f}")

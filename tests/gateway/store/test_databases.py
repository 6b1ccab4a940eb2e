import asyncio
import subprocess
import sys
from contextlib import nullcontext

import pytest
import sqlalchemy

from gateway.store import postgres as driver
from gateway.store.folder import StoreError, existing_database, open_store
from tests.support.cuts import store_cut, stored_cuts
from tests.support.postgres import PASSWORD


def test_gateways_that_start_together_migrate_once(tmp_path, database_url):
    code = (
        "import sys, pathlib, gateway.store.migrate, gateway.store.postgres, gateway.store.folder as f;"
        "print(flush=True); input(); f.open_store(pathlib.Path(sys.argv[1]), None, sys.argv[2])"
    )
    folders = [tmp_path / str(number) if database_url else tmp_path for number in range(3)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    starts = [subprocess.Popen([sys.executable, "-c", code, f, database_url or ""], **pipes) for f in folders]
    for start in starts:
        start.stdout.readline()
    for start in starts:
        start.stdin.write(b"\n")
    assert [start.wait() for start in starts] == [0, 0, 0]


def test_cuts_are_kept_in_either_database(tmp_path, database_url):
    database = open_store(tmp_path, None, database_url).database
    for _ in range(2):
        asyncio.run(store_cut(database, b"first", b"terms", 1, "a", 0))
    assert stored_cuts(database, [b"first"], b"terms") == {0: 1}
    assert (tmp_path / "warmline.db").exists() == (database_url is None)


def test_only_the_owner_can_read_the_sqlite_files(tmp_path):
    database = open_store(tmp_path, None).database
    asyncio.run(store_cut(database, b"first", b"terms", 1, "a", 0))
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("warmline.db*")}
    assert modes == dict.fromkeys(["warmline.db", "warmline.db-wal", "warmline.db-shm"], 0o600)


def test_reading_creates_nothing(tmp_path, database_url):
    complaint = "no gateway has used" if database_url else "holds no warmline.db"
    with pytest.raises(StoreError, match=complaint), existing_database(tmp_path / "typo", database_url):
        pass
    assert list(tmp_path.iterdir()) == []


def test_both_schemes_name_postgresql(tmp_path, postgres):
    url = postgres.new_database().replace("postgresql://", "postgres://") + "\n"
    assert open_store(tmp_path, None, url).database.dialect.driver == "psycopg"


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("postgresql://warmline:{password}x@127.0.0.1:{port}/postgres", "authentication failed"),
        ("postgresql://warmline@127.0.0.1:{port}/absent?password={password}", "does not exist"),
        ("postgresql://warmline:a@{password}@127.0.0.1:{port}/postgres", "%40"),
        ("postgresql://warmline:{password}", "must be postgresql://"),
        ("mysql://warmline:{password}@127.0.0.1:{port}/postgres", "must be postgresql://"),
        ("host=127.0.0.1 password={password}", "must be postgresql://"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(tmp_path, postgres, url, complaint):
    with pytest.raises(StoreError, match=complaint) as raised:
        open_store(tmp_path, None, url.format(password=PASSWORD, port=postgres.port))
    assert PASSWORD not in str(raised.value)


def test_a_frozen_or_restarted_server_hangs_nothing(tmp_path, postgres, monkeypatch):
    url = postgres.new_database()
    monkeypatch.setattr(driver, "CONNECT_TIMEOUT_S", 2)
    database = driver.connect(url, statement_timeout_s=0.5)
    with database.connect() as connection, pytest.raises(sqlalchemy.exc.OperationalError, match="timeout"):
        connection.exec_driver_sql("select pg_sleep(60)")
    with database.connect() as connection, postgres.frozen():
        with pytest.raises(sqlalchemy.exc.OperationalError, match="said nothing"):
            connection.exec_driver_sql("select 1")
        with pytest.raises(StoreError, match="timeout"):
            open_store(tmp_path, None, url)
    database.connect().close()
    postgres.stop()
    postgres.start()
    with database.connect() as connection:
        assert connection.exec_driver_sql("select 1").scalar() == 1


def test_a_folder_whose_gateway_uses_postgresql_gets_no_second_store(tmp_path, database_url):
    open_store(tmp_path, None, database_url).database.dispose()
    expected = (
        pytest.raises(StoreError, match="keeps its store in PostgreSQL") if database_url else nullcontext()
    )
    with expected:
        open_store(tmp_path, None).database.dispose()
    with expected, existing_database(tmp_path):
        pass
    assert (tmp_path / "warmline.db").exists() == (not database_url)

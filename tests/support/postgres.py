"""A PostgreSQL server of the tests' own, and fixtures that run a test on both databases."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.fakes.background import free_port, wait_until

PASSWORD = "hunter2-of-the-tests"


def find_programs():
    """Debian keeps the server off the path."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3]))
    initdb = installed[-1] if installed else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    """Listens on loopback. It can be stopped and started again on the same port."""

    def __init__(self, *options):
        self._programs, self._options = find_programs(), options
        self.port = free_port()
        self._names = (f"test_{number}" for number in itertools.count())
        self._databases = []
        self._process = None
        # PostgreSQL refuses to run as root.
        self._user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="warmline-postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user["user"])
        options = ["--no-sync", "--no-locale", "-EUTF8", "-Uwarmline", "-Apassword", "--pwfile=password"]
        initdb = [self._programs / "initdb", *options, "data"]
        subprocess.run(initdb, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **self._user)
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://warmline:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = next(self._names)
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"create database {name}")
        self._databases.append(name)
        return self.url(name)

    def drop_databases(self):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            while self._databases:
                connection.execute(f"drop database {self._databases.pop()} with (force)")

    def start(self):
        if not self._process:
            where = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
            with (self._folder / "log").open("a") as log:
                self._process = subprocess.Popen(
                    [self._programs / "postgres", *where, "-F", *self._options],
                    cwd=self._folder,
                    stderr=log,
                    **self._user,
                )
            wait_until(self._answers, timeout_s=60)
        return self

    def stop(self):
        """Stop at once, cutting open connections as a crash would."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    @contextmanager
    def frozen(self):
        """The server keeps its sockets open, and answers on none."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        children = server.children()
        try:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in (*children, server):
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False


@pytest.fixture(scope="session")
def postgres_server():
    if not find_programs():
        pytest.skip("PostgreSQL is not installed, so only SQLite is tested: apt-get install postgresql")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The server, running, whatever an earlier test did to it."""
    # Each is hundreds of files, which are slow to delete once they have reached the disk.
    postgres_server.start().drop_databases()
    return postgres_server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """None for SQLite, then the URL of an empty PostgreSQL database."""
    return request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None

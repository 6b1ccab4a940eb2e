"""A real gateway on a loopback socket, in a thread of the test's process."""

import threading
from functools import partial

import httpx

from gateway.app import Gateway
from gateway.config.reloader import Reloader
from gateway.config.settings import Settings
from gateway.server import build_server
from gateway.store.ledger_tables import calls
from tests.fakes.background import free_port, wait_until
from tests.fakes.template import MODEL


class RunningGateway:
    def __init__(self, replica_urls, data_dir, config=None, **settings):
        flags = {"health_interval_s": 0.1, "drain_s": 1} | settings
        flags |= {"replicas": replica_urls, "data_dir": data_dir, "port": free_port()}
        self.reloader = Reloader(flags, config) if config else None
        settings = self.reloader.at_start if config else Settings(**flags)
        self.url = f"http://127.0.0.1:{settings.port}"
        self._replicas = len(replica_urls)
        self.app = Gateway(settings, self.reloader)
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self._server = build_server(self.app, settings)
        self._thread = threading.Thread(target=self._server.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self.http.close()
        self._server.should_exit = True
        self._thread.join()

    def replicas_up(self):
        return [replica["up"] for replica in self.http.get("/ready").json()["replicas"]]

    def wait_for_replicas(self):
        wait_until(lambda: self.http.get("/ready").json()["replicas_up"] == self._replicas, timeout_s=120)
        return self

    def restart(self, engine):
        """Restart a fake engine. As a real one does, it stays down for long enough to be missed."""
        engine.healthy = False
        wait_until(lambda: not all(self.replicas_up()))
        engine.restart()
        engine.healthy = True
        self.wait_for_replicas()

    def set_date(self, today, *engines):
        """Give fake engines whose template writes the date a new one, and wait until that is seen."""
        replicas = [self.app._fleet.replicas[engine.url] for engine in engines]
        before = [replica.dates.current for replica in replicas]
        for engine in engines:
            engine.today = today
        wait_until(lambda: all(now.dates.current != was for now, was in zip(replicas, before, strict=True)))

    def chat(self, messages, headers=None, **fields):
        body = {"model": MODEL, "messages": messages, **fields}
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def rows(self, count=0, **having):
        """The ledger's rows with these values, oldest first, once there are that many."""

        def found():
            assert self.app.ledger.flush()
            with self.app.ledger.database.connect() as connection:
                return connection.execute(calls.select().filter_by(**having).order_by(calls.c.at_s)).all()

        wait_until(lambda: len(found()) >= count)
        return found()

    def row_of(self, response):
        """The row of the try that gave this response."""
        rows = partial(self.rows, request_id=response.headers["x-request-id"], kind="client")
        return wait_until(lambda: [row for row in rows() if row.outcome != "retried"])[0]

    def has_no_background_work(self):
        return not self.app.background.running

    def loads(self):
        return self.http.get("/admin/fleet").json()

    def is_idle(self):
        loads = self.loads()
        names = ("running_calls", "queued_tokens")
        return not loads["waiting_calls"] and not any(r[name] for r in loads["replicas"] for name in names)

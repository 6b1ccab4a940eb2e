"""A real gateway on a loopback socket, in a thread of the test's process."""

import threading

import httpx

from gateway.app import Gateway
from gateway.config import Settings
from gateway.server import build_server
from tests.fakes.background import free_port, wait_until
from tests.fakes.template import MODEL


class RunningGateway:
    def __init__(self, replica_urls, data_dir, **settings):
        settings = Settings(
            **{"health_interval_s": 0.1, "drain_s": 1} | settings,
            replicas=replica_urls,
            data_dir=data_dir,
            port=free_port(),
        )
        self.url = f"http://127.0.0.1:{settings.port}"
        self._replicas = len(replica_urls)
        self.app = Gateway(settings)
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

    def chat(self, messages, headers=None, **fields):
        body = {"model": MODEL, "messages": messages, **fields}
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def is_idle(self):
        return all(
            (load.running_calls, load.queued_tokens) == (0, 0) for load in self.app.placer.loads.values()
        )

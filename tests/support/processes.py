"""A gateway and fake engines as processes of their own, to be measured and killed.

python -m tests.support.processes PORT TOKEN_S     runs one engine
"""

import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress

import httpx
import psutil

from tests.fakes.background import free_port, wait_until
from tests.fakes.faulty import FaultyEngine


class Child:
    """It can be killed and started again on the same port. `argv` is a function of the port."""

    def __init__(self, argv, ready_path, log, environment=None):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._argv, self._ready_path = [sys.executable, "-m", *map(str, argv(port))], ready_path
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMLINE_")}
        self._environment = inherited | (environment or {})

    def start(self):
        with self.log.open("a") as log:
            self.process = psutil.Popen(
                self._argv, env=self._environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            wait_until(self._is_ready, timeout_s=120)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        return self

    def stop(self, how=signal.SIGTERM):
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(how)
        self.process.wait()

    def rss_mb(self):
        return round(self.process.memory_info().rss / 2**20)

    def cpu_s(self):
        return sum(self.process.cpu_times()[:2])

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(self.url + self._ready_path, trust_env=False, verify=False).is_success
        return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def engine_process(folder, token_s=0.0):
    return Child(lambda port: [__name__, port, token_s], "/health", folder / "engines.log")


def gateway_process(folder, replica_urls, **settings):
    settings |= {"replicas": ",".join(replica_urls), "data_dir": folder / "data"}
    environment = {f"WARMLINE_{name.upper()}": str(value) for name, value in settings.items()}
    return Child(
        lambda port: ["warmline", "gateway", "--port", port], "/ready", folder / "gateway.log", environment
    )


if __name__ == "__main__":
    engine = FaultyEngine(token_s=float(sys.argv[2]))
    engine.crash = lambda: os._exit(1)
    engine.port, engine.received = int(sys.argv[1]), deque(maxlen=0)
    with engine:
        signal.pause()

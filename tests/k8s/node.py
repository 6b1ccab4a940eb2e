"""The scheduler's and the kubelet's part: it gives pods GPUs and addresses, probes them, and ends them."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tests.fakes.background import wait_until
from tests.k8s.cluster import POD_NETWORK
from tests.k8s.containers import Container

_TICK_S = 0.2
FAKE_ENGINE = ("-m", "tests.k8s.engine")


@dataclass
class Pod:
    name: str
    spec: dict
    address: str
    container: Container
    started: bool = False
    ready: bool | None = None
    deleted_s: float | None = None
    # While it is clear, the preStop hook does not end.
    may_stop: threading.Event = field(default_factory=threading.Event)
    signalled: bool = False

    @property
    def url(self):
        return f"http://{self.address}:8000"

    @property
    def role(self):
        return self.spec["name"]


def _gpus(spec):
    return int(spec["resources"].get("limits", {}).get("nvidia.com/gpu", 0))


class Node:
    def __init__(
        self, cluster, namespace, folder, gpus, engine=FAKE_ENGINE, engine_variables=None, checkouts=None
    ):
        """`checkouts` are the code in the images with those tags. Any other has this checkout's."""
        self._checkouts = checkouts or {}
        self.gpus, self.pods, self.ended = gpus, {}, []
        self._cluster, self._folder, self._path = cluster, folder, f"/api/v1/namespaces/{namespace}/pods"
        self._entries = {"gateway": (("-m", "warmline"), None), "engine": (engine, engine_variables)}
        self._addresses = (f"{POD_NETWORK}.{number}" for number in itertools.count(10))
        self._stopping, self._thread = threading.Event(), ThreadPoolExecutor(1)
        self._http = httpx.Client(timeout=5, trust_env=False, headers={"connection": "close"})

    def __enter__(self):
        self._running = self._thread.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.shutdown()
        self._http.close()
        for pod in self.pods.values():
            pod.container.kill()
        self._running.result()

    def serving(self, role):
        return [
            pod for pod in list(self.pods.values()) if pod.role == role and pod.ready and not pod.deleted_s
        ]

    def until(self, condition, timeout_s=180):
        """As `wait_until`, but a container that has crashed ends the wait."""
        return wait_until(lambda: self._running.result() if self._running.done() else condition(), timeout_s)

    def _run(self):
        while not self._stopping.wait(_TICK_S):
            # The API server may be down.
            with suppress(httpx.TransportError, httpx.HTTPStatusError):
                for listed in self._cluster.get(self._path)["items"]:
                    self._tend(listed)

    def _tend(self, listed):
        name, [spec] = listed["metadata"]["name"], listed["spec"]["containers"]
        if pod := self.pods.get(name):
            if "deletionTimestamp" in listed["metadata"]:
                self._end(pod, listed["spec"]["terminationGracePeriodSeconds"])
            else:
                assert pod.container.process.poll() is None, pod.container.log.read_text()
                self._probe(pod)
        elif _gpus(spec) + sum(_gpus(each.spec) for each in self.pods.values()) <= self.gpus:
            binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
            self._cluster.post(f"{self._path}/{name}/binding", binding)
            address, (entry, variables) = next(self._addresses), self._entries[spec["name"]]
            if checkout := self._checkouts.get(spec["image"].rpartition(":")[2]):
                variables = (variables or {}) | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"}
            container = Container(self._cluster, listed, self._folder / name, entry, address, variables)
            self.pods[name] = Pod(name, spec, address, container)
            self.pods[name].may_stop.set()

    def _probe(self, pod):
        pod.started = pod.started or self._passes(pod, "startupProbe")
        ready = pod.started and (pod.ready or self._passes(pod, "readinessProbe"))
        if ready != pod.ready:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": now}
            status = {"phase": "Running", "podIP": pod.address, "conditions": [condition]}
            self._cluster.http.patch(
                f"{self._path}/{pod.name}/status",
                json={"status": status | {"podIPs": [{"ip": pod.address}]}},
                headers={"content-type": "application/merge-patch+json"},
            ).raise_for_status()
            pod.ready = ready

    def _passes(self, pod, probe):
        with suppress(httpx.TransportError):
            return self._http.get(pod.url + pod.spec[probe]["httpGet"]["path"]).is_success
        return False

    def _end(self, pod, grace_s):
        pod.deleted_s = pod.deleted_s or time.monotonic()
        since_s = time.monotonic() - pod.deleted_s
        hook_s = pod.spec["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in pod.spec else 0
        if pod.container.process.poll() is not None:
            self._cluster.http.delete(f"{self._path}/{pod.name}?gracePeriodSeconds=0").raise_for_status()
            self.ended.append(self.pods.pop(pod.name))
        elif since_s > grace_s:
            pod.container.kill()
        elif since_s >= hook_s and pod.may_stop.is_set() and not pod.signalled:
            pod.container.process.terminate()
            pod.signalled = True

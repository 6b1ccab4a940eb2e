"""A real control plane, in a network namespace that nothing else can reach. It has no node that runs pods."""

import ctypes
import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.fakes.background import wait_until
from tests.k8s.programs import CHART, EXAMPLES, ROOT, run

# EndpointSlices take no loopback address, so pods get theirs from this range, which is put on `lo`.
POD_NETWORK = "192.0.2"
PORT = 6443
_CLONE_NEWNET = 0x40000000
_CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount"
# Their schemas are their operators'. test_chart.py checks the objects against those that it can get.
_CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
}


@contextmanager
def own_network():
    """For this thread, and for the threads and processes that it starts meanwhile."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"a network namespace needs root: {os.strerror(ctypes.get_errno())}")
        try:
            run("ip", "link", "set", "lo", "up")
            run("ip", "address", "add", f"{POD_NETWORK}.1/24", "dev", "lo")
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


class Cluster:
    def __init__(self, folder):
        self.folder, self.authority = folder, folder / "tls.crt"
        self._token, self._config = secrets.token_hex(16), folder / "kubeconfig"
        self._processes, self._stack = {}, ExitStack()
        homes = {f"HELM_{kind}_HOME": str(folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **homes}
        self._environment["KUBECONFIG"] = str(self._config)

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(lambda: [self._stop(name) for name in list(self._processes)])
            self._write_credentials()
            self.http = stack.enter_context(self.client(self._token))
            self._start("etcd", "--data-dir=etcd", "--listen-client-urls=http://127.0.0.1:2379",
                        "--advertise-client-urls=http://127.0.0.1:2379")  # fmt: skip
            self._start_api_server()
            self._start("kube-controller-manager", f"--kubeconfig={self._config}", "--leader-elect=false",
                        "--secure-port=0", f"--controllers={_CONTROLLERS}")  # fmt: skip
            self.post("/api/v1/nodes", {"metadata": {"name": "node"}})
            for kind, version in _CUSTOM_KINDS.items():
                self.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", _defining(kind, version))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def client(self, token):
        return httpx.Client(
            base_url=f"https://127.0.0.1:{PORT}",
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.authority),
            timeout=60,
            trust_env=False,
        )

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, body):
        return self.http.post(path, json=body).raise_for_status().json()

    def kubectl(self, namespace, *words, text=None):
        return run("kubectl", "--namespace", namespace, *words, text=text, env=self._environment)

    def helm(self, namespace, *words, text=None):
        return run("helm", "--namespace", namespace, *words, text=text, env=self._environment)

    def deploy(self, namespace, example, values=None, root=ROOT):
        """Install or upgrade the release `llm`, with the chart and the example of the checkout at `root`."""
        chart, file = (root / path.relative_to(ROOT) for path in (CHART, EXAMPLES[example]))
        files = ["--values", file, "--values", "-"]
        self.helm(namespace, "upgrade", "--install", "llm", chart, *files, text=json.dumps(values or {}))

    def restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.http.get(f"/api/v1/namespaces/{name}/serviceaccounts/default").is_success)
        return name

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.post(path, {"spec": {}})["status"]["token"]

    @contextmanager
    def api_server_down(self):
        self._stop("kube-apiserver")
        try:
            yield
        finally:
            self._start_api_server()

    def _write_credentials(self):
        (self.folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
        run("openssl", *request.split(), "-keyout", "tls.key", "-out", "tls.crt", cwd=self.folder)
        server = {"server": f"https://127.0.0.1:{PORT}", "certificate-authority": str(self.authority)}
        config = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "admin"}}],
        }
        self._config.touch(0o600)
        self._config.write_text(json.dumps(config | {"current-context": "tests"}))

    def _start_api_server(self):
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={PORT}",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
            # It needs a newer etcd than conda-forge has.
            "--watch-cache=false",
        )
        wait_until(self._is_ready, timeout_s=180)

    def _is_ready(self):
        assert self._processes["kube-apiserver"].poll() is None, f"see the logs in {self.folder}"
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
        return False

    def _start(self, program, *flags):
        with (self.folder / program).with_suffix(".log").open("a") as log:
            self._processes[program] = subprocess.Popen(
                [program, *flags], cwd=self.folder, env=self._environment, stdout=log, stderr=log
            )

    def _stop(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()


def _defining(kind, api_version):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }

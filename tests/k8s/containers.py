"""A pod's container as a plain process, with the variables and files that its spec gives it."""

import os
import re
import signal
import subprocess
import sys
from base64 import b64decode

from huggingface_hub.constants import HF_HUB_CACHE

from tests.k8s.cluster import PORT
from tests.k8s.programs import ROOT
from tests.support.volumes import project

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# In a mount namespace of its own, so that the account's files are where a pod has them.
_WITH_ACCOUNT = f'mount -t tmpfs tmpfs /var/run && mkdir -p {_ACCOUNT} && cp "$0"/* {_ACCOUNT} && exec "$@"'


class Container:
    """`entry` stands for the image's entry point. `address` is added as its `--host`."""

    def __init__(self, cluster, pod, folder, entry, address=None, variables=None):
        self._cluster, self._namespace = cluster, pod["metadata"]["namespace"]
        [spec] = pod["spec"]["containers"]
        self.folder, self.log = folder, folder / "log"
        (folder / "account").mkdir(parents=True)
        self._write_account(pod["spec"])
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
        self._mounts = {each["mountPath"]: volumes[each["name"]] for each in spec.get("volumeMounts", ())}
        self.update_volumes()
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(PORT),
            **self._variables(spec["env"], spec.get("resources")),
            **(variables or {}),
        }
        self.environment = environment
        words = [sys.executable, *entry, *spec["args"], *([f"--host={address}"] if address else [])]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", _WITH_ACCOUNT, folder / "account", *words],
                env=environment,
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def update_volumes(self):
        for path, volume in self._mounts.items():
            self._write_volume(self.folder / path.lstrip("/"), volume)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _data(self, plural, name):
        data = self._cluster.get(f"/api/v1/namespaces/{self._namespace}/{plural}/{name}")["data"]
        return {key: b64decode(text).decode() for key, text in data.items()} if plural == "secrets" else data

    def _write_account(self, spec):
        files = {"namespace": self._namespace}
        if spec.get("automountServiceAccountToken", True):
            files["token"] = self._cluster.token_of(self._namespace, spec["serviceAccountName"])
            files["ca.crt"] = self._cluster.authority.read_text()
        for name, text in files.items():
            (self.folder / "account" / name).write_text(text)

    def _write_volume(self, folder, volume):
        folder.mkdir(parents=True, exist_ok=True)
        files = self._data("configmaps", volume["configMap"]["name"]) if "configMap" in volume else {}
        if secret := volume.get("secret"):
            data = self._data("secrets", secret["secretName"])
            files = {item["path"]: data[item["key"]] for item in secret["items"]}
        if files:
            project(folder, files)

    def _variables(self, entries, resources):
        variables = {}
        for entry in entries:
            source = entry.get("valueFrom", {})
            if reference := source.get("resourceFieldRef"):
                assert reference["resource"] == "requests.memory"
                value = str(int(resources["requests"]["memory"].removesuffix("Gi")) * 2**30)
            elif reference := source.get("secretKeyRef"):
                value = self._data("secrets", reference["name"])[reference["key"]]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], entry["value"])
            is_mounted = any(f"{value}/".startswith(f"{path}/") for path in self._mounts)
            variables[entry["name"]] = f"{self.folder}{value}" if is_mounted else value
        return variables

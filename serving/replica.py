"""One engine at one address, from each start to the next."""

import shlex
from contextlib import suppress
from pathlib import Path

import httpx

from serving import logs
from serving.errors import ServingError
from serving.flags import ExtraFlags, without_secrets
from serving.launch import Launch
from serving.leases import Lease
from serving.ports import local_url
from serving.process import Process
from serving.progress import Progress
from serving.tiers import SIZE_FLAG, connector_flags

# argparse's exit code. A bad flag is as bad without a tier.
_USAGE_ERROR = 2


class StartFailed(ServingError):
    pass


class Replica:
    """It starts at once. Without a `log`, the engine's output is this process's."""

    def __init__(
        self,
        name: str,
        launch: Launch,
        host: str,
        port: int,
        log: Path | None,
        grace_s: float,
        progress: Progress,
    ) -> None:
        self.name, self.launch, self.url = name, launch, local_url(host, port)
        self._host, self._port, self._log, self._grace_s, self._progress = host, port, log, grace_s, progress
        self._has_served = False
        self._changed: Path | None = None
        self._health = _health_client(self.url, ExtraFlags(launch.flags))
        self._spawn(launch)

    def has_started(self) -> bool:
        """Call it until it is true. An engine that ends first is started again without its default tier."""
        exit_code = self.process.exit_code
        if exit_code is None:
            is_healthy = self._is_healthy()
            if self.stop_if_weights_changed(is_loaded=False) or not is_healthy:
                return False
            if not self._has_served:
                # Restarts try the tier only if it has worked.
                self.launch, self._has_served = self._running, True
            return True
        if not self._running.tier.is_default or exit_code == _USAGE_ERROR:
            raise StartFailed(self.exit_report(keep_as="failed" if self._has_served else None))
        self._progress.say(f"At its start, {self.exit_report(keep_as='tier')}")
        self._progress.say(
            f"Starting {self.name} without a RAM tier, in case its default one was the cause. "
            f"{SIZE_FLAG} 0 skips the first try."
        )
        self._end()
        self._spawn(self._running.without_tier())
        return False

    def stop_if_weights_changed(self, is_loaded: bool = True) -> bool:
        """An engine with other weights than its key's would read wrong values, and write them for others."""
        if not self._changed and self._running.shared:
            self._changed = self._running.shared.changed(is_loaded)
            if self._changed:
                self._progress.say(f"Stopping {self.name}: {self._changed} has changed since it was read")
                self.process.kill()
        return bool(self._changed)

    def restart(self) -> None:
        self._end()
        self.launch = self.launch.identified_again(self._progress)
        self._spawn(self.launch)

    def exit_report(self, keep_as: str | None = None) -> str:
        """Why the engine ended. With `keep_as`, its log moves out of the next start's way."""
        assert self.process.exit_code is not None
        if self._changed:
            return f"{self.name} was stopped, since --kv-dir is keyed by the files in {self._changed}"
        log = self._log
        if log and keep_as:
            with suppress(OSError):
                log = log.replace(log.with_suffix(f".{keep_as}.log"))
        return logs.exit_report(self.name, self.process.exit_code, log)

    def close(self) -> None:
        self._end()
        self._health.close()

    def _end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._lease.close()

    def _spawn(self, launch: Launch) -> None:
        # A vLLM that is killed can leave its tier in /dev/shm. Under the lease's name, it is removed.
        self._running, self._lease = launch, Lease()
        self._changed = None
        argv = launch.argv(self._host, self._port)
        if launch.tier.is_managed:
            argv += connector_flags(self._lease.name, launch.kv_folder)
        if not self._log:
            self._progress.say(f"Running {shlex.join(without_secrets(argv))}")
        self.process = Process(
            argv, launch.environment, self._log, self._grace_s, self._lease.files, shares_stdout=not self._log
        )

    def _is_healthy(self) -> bool:
        try:
            return self._health.get("/health").is_success
        except httpx.TransportError:
            return False


def _health_client(url: str, flags: ExtraFlags) -> httpx.Client:
    if flags.value("--ssl-certfile"):
        url = url.replace("http", "https", 1)
    # The engine's certificate names its public address, and a proxy cannot reach this machine's loopback.
    transport = httpx.HTTPTransport(uds=flags.value("--uds"), verify=False)
    return httpx.Client(
        base_url=url, transport=transport, headers={"connection": "close"}, trust_env=False, timeout=1
    )

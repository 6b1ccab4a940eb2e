"""Where a finished call is told: the log, the metrics and the traces."""

import asyncio
import logging
import os
from contextvars import Context, copy_context
from typing import TYPE_CHECKING

from gateway.config.settings import Settings, SettingsError
from gateway.store.entry import Entry
from gateway.telemetry.context import current_request
from gateway.telemetry.logs import log_call
from gateway.telemetry.metrics import Metrics
from gateway.upstream.fleet import Fleet

if TYPE_CHECKING:
    from gateway.telemetry.traces import Traces

log = logging.getLogger(__name__)

# Calls that are told together take a third of the time, since the code is then in the CPU's caches.
_BATCH_S = 0.05


class Telemetry:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self.metrics = Metrics(fleet, settings.tenants, settings.policies)
        self._traces = _traces(settings)
        self._waiting: list[tuple[Entry, Context]] = []

    def record(self, entry: Entry) -> None:
        """The trace's parent and the client's id come from the running task's request."""
        if not self._waiting:
            asyncio.get_running_loop().call_later(_BATCH_S, self.flush)
        self._waiting.append((entry, copy_context()))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for entry, context in waiting:
            context.run(self._tell, entry)

    def _tell(self, entry: Entry) -> None:
        try:
            log_call(entry, self._traces.add(entry, current_request.get()) if self._traces else None)
            self.metrics.count(entry)
        except Exception:
            log.exception("a call is missing from the telemetry")

    async def close(self) -> None:
        self.flush()
        if self._traces:
            await asyncio.to_thread(self._traces.close)


def _traces(settings: Settings) -> "Traces | None":
    if not settings.otlp_endpoint:
        if not _variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
            return None
        # A cluster may set these for every pod, so they must not stop the start.
        if _variable("PROTOCOL") == "grpc":
            log.warning("traces are off: they go over HTTP, not gRPC; set `otlp_endpoint` to that port")
            return None
    from gateway.telemetry.traces import Traces

    try:
        return Traces(str(settings.otlp_endpoint).rstrip("/") if settings.otlp_endpoint else None)
    except ValueError as error:
        raise SettingsError(f"an OTEL_* variable is invalid: {error}") from None


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

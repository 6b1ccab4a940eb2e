import asyncio
import logging
import subprocess
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from gateway.telemetry import traces
from tests.fakes.background import BackgroundServer, wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.logs import logged_calls
from tests.support.messages import user

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(BackgroundServer):
    def __init__(self, hangs=False):
        super().__init__()
        self.hangs, self.batches = hangs, []

    def routes(self):
        return [web.post("/v1/traces", self._export)]

    async def _export(self, request):
        self.batches += ExportTraceServiceRequest.FromString(await request.read()).resource_spans
        if self.hangs:
            await asyncio.Event().wait()
        return web.Response()


def attributes(owner):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in owner.attributes}


@pytest.mark.parametrize("way", ["variable", "setting"])
def test_spans_join_the_callers_trace_and_are_flushed_at_shutdown(
    way, running, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "gateway")
    collector, engine = running(Collector()), running(FakeEngine(reply="private answer"))
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    settings = {"otlp_endpoint": collector.url} if way == "setting" else {}
    if way == "variable":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    with RunningGateway([engine.url], tmp_path, **settings) as gateway:
        gateway.wait_for_replicas()
        usage = gateway.chat([user("private")], {"traceparent": f"00-{TRACE}-{PARENT}-01"}).json()["usage"]
        gateway.chat([user("not sampled")], {"traceparent": f"00-{TRACE}-{PARENT}-00"})
        gateway.http.post("/v1/completions", content="{", headers={"traceparent": "garbled"})
        assert collector.batches == []

    [batch] = collector.batches
    answered, failed = batch.scope_spans[0].spans
    assert attributes(batch.resource)["service.name"] == "warmline"
    assert (answered.trace_id.hex(), answered.parent_span_id.hex()) == (TRACE, PARENT)
    assert answered.name == f"chat {MODEL}" and answered.end_time_unix_nano > answered.start_time_unix_nano
    assert attributes(answered)["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
    assert attributes(answered)["warmline.gpu_s"] > 0
    assert (failed.name, failed.parent_span_id) == ("text_completion", b"")
    assert (attributes(failed)["error.type"], failed.status.code) == ("invalid_json", 2)
    assert [call.get("trace_id") for call in logged_calls(caplog, 3)] == [TRACE, None, failed.trace_id.hex()]
    assert b"private" not in batch.SerializeToString()


def test_a_collector_that_hangs_holds_up_neither_calls_nor_the_exit(running, tmp_path, monkeypatch, caplog):
    collector, engine = running(Collector(hangs=True)), running(FakeEngine())
    monkeypatch.setattr(traces, "FLUSH_LIMIT_S", 0.1)
    # Anything that waited for the export would outlast the test.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    for name in ("MAX_QUEUE_SIZE", "MAX_EXPORT_BATCH_SIZE"):
        monkeypatch.setenv(f"OTEL_BSP_{name}", "2")
    with RunningGateway([engine.url], tmp_path, otlp_endpoint=collector.url) as gateway:
        gateway.wait_for_replicas().chat([user("hi")])
        wait_until(lambda: collector.batches)
        assert [gateway.chat([user("hi")]).status_code for _ in range(10)] == [200] * 10
    assert "the last spans were not sent" in caplog.text


def test_without_an_endpoint_opentelemetry_is_not_imported(tmp_path):
    code = (
        "import sys; from gateway.server import Gateway, Settings; Gateway(Settings(data_dir=sys.argv[1]));"
        "print(*sys.modules)"
    )
    imported = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, check=True).stdout
    assert b"gateway.telemetry.sinks" in imported and b"opentelemetry" not in imported

"""One OpenTelemetry span for each finished call. Imported only when an endpoint is set."""

import logging
import threading

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.protocol.request import PATHS
from gateway.store.entry import Entry
from gateway.telemetry.context import RequestContext

log = logging.getLogger(__name__)

# A dead collector must not use up the time that a process gets to exit.
FLUSH_LIMIT_S = 3.0

# By attribute, the entry's field. Semantic conventions for generative AI first, then Warmline's own.
_ATTRIBUTES = {
    "gen_ai.request.model": "model",
    "gen_ai.response.id": "response_id",
    "gen_ai.usage.input_tokens": "input_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cached_tokens",
    "gen_ai.usage.cache_creation.input_tokens": "cache_write_tokens",
    **{
        f"warmline.{name}": name
        for names in (
            ("request_id", "tenant", "kind", "outcome", "policy", "conversation", "turn", "round", "replica"),
            ("estimated", "queue_ms", "prefill_s", "saved_s", "lost_s", "edits", "guard"),
            ("cause", "lost_tokens", "place", "capped_tokens", "cut_tokens"),
            ("gpu_s", "gpu_prefill_s", "gpu_decode_s"),
        )
        for name in names
    },
}


class Traces:
    def __init__(self, endpoint: str | None) -> None:
        """Without an `endpoint`, the exporter reads its standard variables."""
        named = OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
        resource = Resource.create({SERVICE_NAME: named or "warmline"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint and endpoint.removesuffix("/v1/traces") + "/v1/traces")
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("warmline")

    def add(self, entry: Entry, request: RequestContext | None) -> str | None:
        """The id of the trace, if the span is sampled."""
        raw_prompt = request and request.path == PATHS["completions"]
        operation = "text_completion" if raw_prompt else "chat"
        if entry.task:
            operation = "embeddings" if entry.task == "embed" else entry.task
        attributes = {name: getattr(entry, field) for name, field in _ATTRIBUTES.items()} | {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "warmline",
            "gen_ai.conversation.id": entry.name or entry.conversation,
            "gen_ai.response.time_to_first_chunk": (
                None if entry.first_token_ms is None else entry.first_token_ms / 1000
            ),
        }
        start_ns = round(entry.at_s * 1e9)
        span = self._tracer.start_span(
            f"{operation} {entry.model}" if entry.model and entry.replica else operation,
            TraceContextTextMapPropagator().extract(request.trace_headers if request else {}),
            SpanKind.CLIENT,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=start_ns,
        )
        if entry.outcome not in ("ok", "stopped"):
            span.set_attribute("error.type", entry.outcome)
            span.set_status(StatusCode.ERROR)
        span.end(start_ns + entry.elapsed_ms * 10**6)
        context = span.get_span_context()
        return format_trace_id(context.trace_id) if context.trace_flags.sampled else None

    def close(self) -> None:
        # The provider takes no time limit.
        flushing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        flushing.start()
        flushing.join(FLUSH_LIMIT_S)
        if flushing.is_alive():
            log.warning("the last spans were not sent: the collector does not answer")

"""OpenTelemetry spans that join the caller's trace. Imported only when an endpoint is named."""

import os
import time

from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode

from embank_server.rpc.hosting.methods import SERVICE
from embank_server.transport.interface import Span

_EXPORT_TIMEOUT_S = 2


class Tracing:
    """A span for each call, or stream, that its caller has sampled."""

    def __init__(self, endpoint: str) -> None:
        chosen = "OTEL_TRACES_SAMPLER" in os.environ
        self._provider = TracerProvider(
            sampler=None if chosen else sampling.DEFAULT_OFF,
            resource=Resource.create(
                {"service.name": os.environ.get("OTEL_SERVICE_NAME", "embank")}
            ),
        )
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("embank")

    def close(self) -> None:
        """Sends what is left. Blocks."""
        self._provider.shutdown()

    def record(self, call: Span) -> None:
        """Of a call that has ended."""
        service, _, method = call.path[1:].partition("/")
        if service != SERVICE:
            return
        to_epoch_ns = time.time_ns() - time.monotonic_ns()
        attributes: dict[str, str | int] = {
            "rpc.system": "grpc",
            "rpc.service": service,
            "rpc.method": method,
            "rpc.grpc.status_code": call.code,
        }
        parent = propagate.extract(dict(call.headers))
        began = call.began_ns + to_epoch_ns
        span = self._tracer.start_span(
            call.path[1:], parent, SpanKind.SERVER, attributes, start_time=began
        )
        if call.code:
            span.set_status(StatusCode.ERROR, call.message)
        span.end(call.ended_ns + to_epoch_ns)

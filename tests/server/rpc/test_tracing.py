from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from embank import Client, NotFound
from harness.servers import serve

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_spans_join_the_traces_that_callers_have_sampled(store, transport):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    sampled = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    try:
        with serve(
            store, "--transport", transport, "--trace-endpoint", f"http://127.0.0.1:{port}"
        ) as server:
            with Client(server.address) as client:
                client.rows("fp32", [1], headers=sampled)
                with pytest.raises(NotFound):
                    client.rows("fp32", [-1], headers=sampled)
                client.rows("fp32", [1], headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
                client.rows("fp32", [1])
            with Client(server.address, stream=True) as client:
                assert client.rows("fp32", [1]).shape == (1, 4)
    finally:
        listener.stop(None).wait()
    good, bad = collector.spans
    for span, code in (good, 0), (bad, 5):
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert span.name == "embank.v1.Embeddings/Lookup"
        attributes = {each.key: each.value for each in span.attributes}
        assert attributes["rpc.grpc.status_code"].int_value == code
    assert "id -1" in bad.status.message

import queue
import threading
import urllib.error
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from embank import Client, EmbankError
from embank_server import upsert
from embank_server.store.files import locked
from embank_server.store.layout import Layout
from embank_server.store.reader import Store
from harness.raw import bundle, connect, failure, failure_of, lookup_request
from harness.servers import serve, wait_until

pytestmark = pytest.mark.usefixtures("on_each_transport")


def row(**fields):
    return lookup_request([{"name": "t"}], [1], [1], **fields)


def test_sigterm_turns_health_off_answers_what_was_accepted_and_exits_0(store):
    with serve(store, "--drain-delay-s", 1) as server, connect(server.address) as stub:
        health = health_pb2_grpc.HealthStub(stub.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        unary = stub.Lookup.future(row(min_version=2))
        messages = queue.SimpleQueue()
        stream = stub.LookupStream(iter(messages.get, None))
        messages.put(bundle(row(min_version=2)))
        wait_until(lambda: server.metric("embank_queue_requests") == 2)

        server.process.terminate()
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        with pytest.raises(urllib.error.HTTPError, match="503") as unhealthy:
            server.get("/healthz")
        unhealthy.value.close()
        wait_until(lambda: stub.Lookup.future(row()).exception())
        assert failure(stub.Lookup, row()).reason == "NOT_SERVING"

        upsert(store, {"t": ([1], [[0.0, 0.0]])})
        assert unary.result().version == 2
        assert next(stream).responses[0].response.version == 2
        with pytest.raises(grpc.RpcError) as ended:
            next(stream)
        assert failure_of(ended.value).code == "UNAVAILABLE"
        messages.put(None)
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.log()


def test_calls_that_race_a_stop_are_answered_or_told_to_go_elsewhere(store):
    outcomes = []

    def call_until_refused(stub):
        while (code := stub.Lookup.future(row(), timeout=30).code()) == grpc.StatusCode.OK:
            outcomes.append(code.name)
        outcomes.append(code.name)

    with serve(store) as server, connect(server.address) as stub:
        callers = [threading.Thread(target=call_until_refused, args=[stub]) for _ in range(8)]
        for caller in callers:
            caller.start()
        wait_until(lambda: len(outcomes) > 100)
        server.process.terminate()
        for caller in callers:
            caller.join()
        assert server.process.wait(30) == 0
    assert Counter(outcomes) == {"OK": len(outcomes) - 8, "UNAVAILABLE": 8}


def test_sigterm_does_not_wait_for_the_lock_that_its_writes_wait_for(store):
    with (
        locked(Layout(store).commit_lock),
        ThreadPoolExecutor(2) as threads,
        serve(store, "--allow-writes", "--drain-timeout-s", 0.1) as server,
        Client(server.address, timeout_s=100, max_retries=0) as client,
    ):
        writes = [
            threads.submit(client.upsert, {"t": ([1], [[0.0, 0.0]])}),
            threads.submit(client.erase, "t", [2]),
        ]
        wait_until(lambda: server.metric("embank_queue_requests") == 2)
        server.process.terminate()
        assert server.process.wait(50) == 0
        assert all(isinstance(write.exception(), EmbankError) for write in writes)
    assert Store(store).head() == 1 and "Traceback" not in server.log()


def test_a_stream_is_ended_at_the_connection_age(store):
    with serve(store, "--max-connection-age-s", 1) as server, connect(server.address) as stub:
        messages = queue.SimpleQueue()
        with pytest.raises(grpc.RpcError) as ended:
            next(stub.LookupStream(iter(messages.get, None), timeout=30))
        messages.put(None)
        assert failure_of(ended.value).reason == "NOT_SERVING"
        assert stub.Lookup(row(), wait_for_ready=True).version == 1

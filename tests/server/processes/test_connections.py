"""How long connections last, and how many there may be."""

import re
import resource
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from embank import Client
from embank.v1 import lookup_pb2 as pb
from embank_server import Table, publish, upsert
from embank_server.rpc.hosting import rules
from harness.frames import PING, Connection, frame, prefixed, pump_until
from harness.raw import lookup_request
from harness.servers import serve, serve_tampered, wait_until

pytestmark = pytest.mark.usefixtures("on_each_transport")

PADDED = {"name": "t", "output": pb.OUTPUT_PADDED, "max_length": 50_000}
EARLY = prefixed(lookup_request([PADDED], [1], [1], min_version=2))


def test_a_client_that_falls_silent_is_dropped_and_one_that_answers_pings_is_not(store):
    assert rules.PING_AFTER_S + rules.PING_TIMEOUT_S < 30  # As the docs promise.
    with serve_tampered(store, "quick_pings") as server, Connection(server.address) as alive:
        kept = alive.start("Lookup", EARLY)
        with Connection(server.address) as silent:
            silent.start("Lookup", EARLY)
            pump_until([alive, silent], lambda: server.metric("embank_queue_requests") == 2)
            alive.wait(lambda: server.metric("embank_requests_total", code="CANCELLED"), 50)
        upsert(store, {"t": ([1], [[0.0, 0.0]])})
        alive.wait(lambda: kept.has_ended)
        assert kept.outcome == "OK"


def test_an_old_connection_is_told_to_go_away_and_its_last_reply_arrives_whole(store, transport):
    with (
        serve(store, "--max-connection-age-s", 1) as server,
        Connection(server.address) as connection,
    ):
        call = connection.start("Lookup", EARLY)
        connection.wait(lambda: len(connection.goaways) == 2)
        assert connection.goaways == ["NO_ERROR"] * 2 and not call.has_ended
        upsert(store, {"t": ([1], [[0.0, 0.0]])})
        if transport == "native":  # A frame for a socket that is closed would lose what is unread.
            wait_until(lambda: not server.metric("embank_queue_requests"))
            connection.output += frame(PING, payload=bytes(8))
        connection.wait(lambda: False)
        assert connection.is_closed and call.outcome == "OK"
        assert len(pb.LookupResponse.FromString(*call.replies).sequences[0].values.data) == 400_000


@pytest.mark.slow
def test_a_limit_of_1024_files_holds_neither_tables_nor_sockets_back(tmp_path, transport):
    """Where the limit cannot be raised, the native transport closes idle connections for new."""
    if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 2048:
        pytest.skip(f"this process may only open {soft} files")
    store, names = tmp_path / "store", [f"t{number}" for number in range(1100)]
    publish(store, dict.fromkeys(names, Table(np.ones((1, 1), np.float32))))
    limit = "low_hard_limit" if transport == "native" else "low_soft_limit"
    with serve_tampered(store, limit, "--allow-writes") as server, ExitStack() as stack:
        busy = stack.enter_context(Connection(server.address))
        early = lookup_request([{"name": "t0"}], [0], [1], min_version=2)
        waiting = busy.start("Lookup", prefixed(early))
        busy.wait(lambda: server.metric("embank_queue_requests"))
        for address, count in (server.address, 1100), (server.metrics_url, 300):
            port = int(re.findall(r":(\d+)", address)[0])
            for _ in range(count):
                stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
                busy.pump()
        with Client(server.address, timeout_s=60, max_retries=0) as client:
            client.upsert({names[-1]: ([0], [[2.0]])})
            assert client.rows(names[-1], [0]).tolist() == [[2.0]]
        busy.wait(lambda: waiting.has_ended)
        assert waiting.outcome == "OK" and server.get("/healthz") == "SERVING\n"
        limits = Path(f"/proc/{server.process.pid}/limits").read_text()
        assert len(set(re.findall(r"open files +(\d+) +(\d+)", limits)[0])) == 1
    assert "ERROR" not in server.log() and "Traceback" not in server.log()

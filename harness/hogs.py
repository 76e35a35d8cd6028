"""Clients that try to take all of a server. Tests and the soak run them.

Each gets a `Scene`, calls its `linger` at the worst moment, and counts how its own calls ended.
Sizes follow the server's --max-queued-bytes.
"""

import socket
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import numpy as np

from embank.protobuf.wire import encode_tensor, field_header
from embank.v1 import lookup_pb2 as pb
from embank.v1.table_pb2 import UpsertRequest
from embank_server import Table
from embank_server.store.files import locked
from embank_server.store.layout import Layout
from harness.frames import LARGEST_WINDOW, Call, Connection, prefixed, pump_until
from harness.raw import bundle, connect, failure_of, lookup_request
from harness.servers import Server

TABLE, ROWS, DIM = "hogged", 1024, 256
ROW_BYTES = 4 * DIM
FAR_VERSION = 1 << 40
Outcomes = Counter[str]


def hogged_table() -> dict[str, Table]:
    return {TABLE: Table(np.ones((ROWS, DIM), np.float32))}


def one_row(**fields: int) -> pb.LookupRequest:
    return lookup_request([{"name": TABLE}], [0], [1], **fields)


def padding(size_bytes: int) -> pb.LookupRequest:
    """A tiny request for a reply of about this size."""
    feature = {"name": TABLE, "output": pb.OUTPUT_PADDED, "max_length": size_bytes // ROW_BYTES}
    return lookup_request([feature], [], [0])


@dataclass
class Bystander:
    """Makes small lookups, on a connection of its own."""

    answers: int = 0
    failures: Outcomes = field(default_factory=Counter)
    slowest_s: float = 0

    @contextmanager
    def calling(self, address: str) -> Iterator[None]:
        done, right = threading.Event(), np.ones(DIM, np.float32).tobytes()

        def call() -> None:
            while not done.wait(0.01):
                started = time.perf_counter()
                try:
                    is_right = stub.Lookup(one_row(), timeout=60).pooled.values.data == right
                    self.failures.update([] if is_right else ["wrong answer"])
                except grpc.RpcError as error:
                    self.failures[failure_of(error).message] += 1
                self.slowest_s = max(self.slowest_s, time.perf_counter() - started)
                self.answers += 1

        with connect(address) as stub:
            stub.Lookup(one_row(), timeout=60)
            (thread := threading.Thread(target=call)).start()
            try:
                yield
            finally:
                done.set()
                thread.join()


@dataclass
class Scene:
    server: Server  # Or a router. It allows writes, and serves `hogged_table`.
    store: Path
    limit_bytes: int
    bystander: Bystander = field(default_factory=Bystander)
    most_charged_bytes: float = 0

    @contextmanager
    def connections(self, count: int, window: int = LARGEST_WINDOW) -> Iterator[list[Connection]]:
        with ExitStack() as stack:
            address = self.server.address
            yield [stack.enter_context(Connection(address, window)) for _ in range(count)]

    def linger(self, connections: list[Connection]) -> None:
        """Until the bystander has made a few more calls."""
        for _ in range(3):
            enough = self.bystander.answers + 2
            pump_until(connections, lambda enough=enough: self.bystander.answers >= enough)
            charged_bytes = self.server.metric("embank_queue_bytes")
            self.most_charged_bytes = max(self.most_charged_bytes, charged_bytes)


def upserts_that_time_out_behind_the_lock(scene: Scene) -> Outcomes:
    ids = np.arange(min(scene.limit_bytes // 64 // ROW_BYTES, ROWS))
    rows = encode_tensor(np.ones((len(ids), DIM), np.float32))
    edit = {"table": TABLE, "ids": encode_tensor(ids), "vectors": rows}
    data, calls = prefixed(UpsertRequest(tables=[edit])), []
    with locked(Layout(scene.store).commit_lock), scene.connections(16) as connections:
        for _ in range(4):
            calls += _spread(connections, 64, "Upsert", data, {"grpc-timeout": "300m"})
            scene.linger(connections)
            _until_ended(connections, calls)
        pump_until(connections, lambda: scene.server.metric("embank_queue_bytes") < len(data))
    return _count(calls)


def eighty_large_requests(scene: Scene) -> Outcomes:
    ids = np.zeros(scene.limit_bytes // 4 // 8, np.int64)
    data = prefixed(lookup_request([{"name": TABLE, "max_length": 1}], ids, [len(ids)]))
    with scene.connections(4) as connections:
        calls = _spread(connections, 80, "Lookup", data)
        scene.linger(connections)
        _until_ended(connections, calls)
    return _count(calls)


def streams_that_never_read(scene: Scene) -> Outcomes:
    """Half of them ask for large replies, and half for errors by the thousand."""
    large = prefixed(bundle(*[padding(scene.limit_bytes // 128)] * 100))
    wrong = prefixed(bundle(*[pb.LookupRequest(dtype=99)] * 3000))
    with scene.connections(4, window=0) as connections:
        calls = [
            call
            for data in (large, wrong)
            for call in _spread(connections, 16, "LookupStream", data, closes=False)
        ]
        pump_until(connections, lambda: all(call.blocks for call in calls))
        scene.linger(connections)
        if scene.server.metric("embank_transport", name="native"):
            _until_ended(connections, calls)
        pump_until(connections, lambda: scene.server.metric("embank_streams") < len(calls) // 2)
        scene.linger(connections)
    return _count(calls)


def four_unread_replies(scene: Scene) -> Outcomes:
    with scene.connections(4, window=0) as connections:
        calls = _spread(connections, 4, "Lookup", prefixed(padding(scene.limit_bytes // 4)))
        pump_until(connections, lambda: all(call.blocks for call in calls))
        scene.linger(connections)
    return _count(calls)


def calls_that_wait_for_a_far_version(scene: Scene, count: int = 8192) -> Outcomes:
    early, calls = prefixed(one_row(min_version=FAR_VERSION)), []
    with scene.connections(2) as connections:
        for connection in connections * (count // 512):
            calls += _spread([connection], 256, "Lookup", early)
            after = connection.start("ListTables", prefixed(b""))  # So that they come in waves.
            pump_until(connections, lambda after=after: after.has_ended)
        scene.linger(connections)
    return _count(calls)


def large_calls_that_wait_for_a_far_version(scene: Scene) -> Outcomes:
    """Each connection comes with smaller calls, to take what the one before has left."""
    calls = []
    with scene.connections(12) as connections:
        for number, connection in enumerate(connections):
            ids = np.zeros((scene.limit_bytes >> 7 + number) + 1, np.int64)
            request = lookup_request([{"name": TABLE}], ids, [len(ids)], min_version=FAR_VERSION)
            calls += _spread([connection], 10, "Lookup", prefixed(request))
            connection.flush()
            connection.ping()
        scene.linger(connections)
    return _count(calls)


def tiny_elements(size_bytes: int) -> dict[str, tuple[str, bytes]]:
    """By what is repeated, an RPC and its message."""
    empty, zeros = field_header(1, 0) * (size_bytes // 2), bytes(size_bytes)

    def within(number: int, data: bytes) -> bytes:
        return field_header(number, len(data)) + data

    ints = within(pb.LookupRequest().ids.DESCRIPTOR.fields_by_name["ints"].number, zeros)
    return {
        "features": ("Lookup", within(pb.LookupRequest.SCHEMA_FIELD_NUMBER, empty)),
        "pieces of a schema": ("Lookup", empty),
        "typed ids": ("Lookup", within(pb.LookupRequest.IDS_FIELD_NUMBER, ints)),
        "tagged requests": ("LookupStream", empty),
        "upsert tables": ("Upsert", empty),
    }


def messages_of_tiny_elements(scene: Scene) -> Outcomes:
    with scene.connections(1) as [connection]:
        messages = tiny_elements(scene.limit_bytes * 15 // 32).values()
        calls = [connection.call(rpc, prefixed(data)) for rpc, data in messages]
        scene.linger([connection])
    return _count(calls)


def bomb(encoding: str, size_mib: int) -> bytes:
    """Compressed zeros, without their end."""
    packer, zeros = zlib.compressobj(wbits=31 if encoding == "gzip" else 15), bytes(1 << 20)
    first, block = (packer.compress(zeros) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * (size_mib - 1)


def messages_that_inflate(scene: Scene) -> Outcomes:
    """To eight times the limit, or to nothing for a long time."""
    bombs = {name: bomb(name, 8 * scene.limit_bytes >> 20) for name in ("gzip", "deflate")}
    empty = zlib.compress(b"", wbits=31) * (scene.limit_bytes // 512)
    with scene.connections(1) as [connection]:
        calls = [
            connection.call("Lookup", prefixed(data, 1), {"grpc-encoding": encoding})
            for encoding, data in [*bombs.items(), ("gzip", empty)]
        ]
        scene.linger([connection])
    return _count(calls)


def long_schemas(count: int) -> list[pb.LookupRequest]:
    """Empty requests that each need a plan of their own."""
    features = [{"name": f"feature {number}", "table": TABLE} for number in range(4095)]
    return [
        lookup_request([*features, {"name": str(number), "table": TABLE}], [], [], batch_size=0)
        for number in range(count)
    ]


def a_bundle_of_long_schemas(scene: Scene) -> Outcomes:
    with scene.connections(1) as [connection]:
        call = connection.call("LookupStream", prefixed(bundle(*long_schemas(32))))
        scene.linger([connection])
    return _count([call])


def a_flood_of_resets(scene: Scene, count: int = 20_000) -> Outcomes:
    with scene.connections(1) as [connection]:
        for _ in range(count):
            connection.cancel(connection.start("Lookup", closes=False))
        connection.ping()
        scene.linger([connection])
    return Counter(connection.goaways or ["taken"])


def idle_sockets(scene: Scene, count: int = 1100) -> Outcomes:
    """A tenth as many go to the metrics port."""
    places = [urlsplit(f"//{scene.server.address}")] * count
    places += [urlsplit(scene.server.metrics_url)] * (count // 10)
    with ExitStack() as stack:
        for place in places:
            stack.enter_context(socket.create_connection((place.hostname, place.port), 60))
        scene.linger([])
    return Counter(opened=len(places))


HOGS: list[Callable[[Scene], Outcomes]] = [
    upserts_that_time_out_behind_the_lock,
    eighty_large_requests,
    streams_that_never_read,
    four_unread_replies,
    calls_that_wait_for_a_far_version,
    large_calls_that_wait_for_a_far_version,
    messages_of_tiny_elements,
    messages_that_inflate,
    a_bundle_of_long_schemas,
    a_flood_of_resets,
    idle_sockets,
]


def _spread(
    connections: list[Connection], count: int, *call: object, closes: bool = True
) -> list[Call]:
    return [connections[n % len(connections)].start(*call, closes=closes) for n in range(count)]


def _until_ended(connections: list[Connection], calls: list[Call]) -> None:
    pump_until(connections, lambda: all(call.has_ended for call in calls))


def _count(calls: Iterable[Call]) -> Outcomes:
    return Counter(call.outcome or "open" for call in calls)

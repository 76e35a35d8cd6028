"""Tables and requests for the GPU's benchmarks, and two ways to send those."""

import contextlib
import ctypes
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.measure import Figure
from benchmarks.workloads import Workload
from embank import Feature
from embank.bench.generator import Load
from embank.bench.processes import Generators
from embank.bench.sender import Target
from embank.inputs.arrays import REPLY_DTYPES
from embank.inputs.features import schema_of
from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank_server import Table, publish
from embank_server.engine.devices.device import Device
from embank_server.engine.devices.host_limits import usable_cores
from embank_server.engine.following.loader import Loader
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.plan import Plan
from embank_server.lookup.step import Step
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import decoding
from embank_server.store.reader import Store
from embank_server.transport import interface
from embank_server.transport.inbox import address_of
from harness import raw
from harness.servers import Server

BATCH = 32
KINDS = "dense", "keyed"
_KEY_STEP = 0x1F3D5B79  # A keyed table has row i under the id i times this.
_SERVICE = "/embank.v1.Embeddings"


def publish_tables(store: Path, work: Workload, kinds: tuple[str, ...] = KINDS) -> None:
    values = np.random.default_rng(0).random((work.rows + work.tables, work.dim), np.float32)
    keys = {"dense": None, "keyed": np.arange(work.rows) * _KEY_STEP}
    tables = {
        f"{kind}/{n}": Table(values[n : n + work.rows], keys=keys[kind], format="uint8")
        for kind in kinds
        for n in range(work.tables)
    }
    publish(store, tables)


def requests(
    work: Workload, kind: str, count: int, zipf: bool = False, seed: int = 0
) -> list[bytes]:
    schema = schema_of([Feature(f"{kind}/{n}") for n in range(work.tables)])
    rng, bodies = np.random.default_rng(seed), []
    for _ in range(count):
        ids, lengths = work.draw(rng, zipf)
        request = pb.LookupRequest(
            batch_size=work.samples,
            dtype=REPLY_DTYPES[work.dtype],
            ids=encode_tensor(ids * (_KEY_STEP if kind == "keyed" else 1)),
            lengths=encode_tensor(lengths),
        )
        bodies.append(schema.field + request.SerializeToString())
    return bodies


def load_tables(store: Path, device: Device, glob: str) -> Snapshot:
    state = Store(store).state(Store(store).head())
    loader = Loader(device, [glob], None)
    return Snapshot(state.version, loader.load(state, loader.selected(state), {}))


class Turns:
    """Runs a step on BATCH requests at a time, as a transport that takes every loan would."""

    def __init__(self, device: Device, snapshot: Snapshot, bodies: list[bytes]) -> None:
        self._step = Step(self, SimpleNamespace(newest=snapshot), device, Limits(), ServerMetrics())
        self._bodies, self._plan, self._loan = bodies, None, None
        self._messages = np.zeros(len(bodies), interface.Arrival.dtype)
        self._messages["address"] = [*map(address_of, bodies)]
        self._messages["size_bytes"] = [*map(len, bodies)]
        self._messages["deadline_ns"], self._messages["queued_ns"] = interface.NO_DEADLINE, 2**62
        self._own = np.zeros((BATCH, 1 << 20), np.uint8)  # For replies that are not lent.
        self._addresses = self._own.ctypes.data + np.arange(BATCH) * self._own.shape[1]

    def __call__(self, number: int) -> None:
        first = number * BATCH % len(self._bodies)
        waiting = self._messages[first : first + BATCH]
        while len(waiting):  # The CPU takes several turns.
            self.release()
            self._step.messages[: len(waiting)] = waiting
            self._rows = self._step(self, len(waiting))
            waiting = waiting[self._rows :]

    def release(self) -> None:
        """As if the last replies had been written."""
        if self._loan is not None:
            self._loan[0], self._loan = 0, None

    def last_reply(self) -> pb.LookupResponse:
        address, size_bytes = self._step.replies[["address", "size_bytes"]][self._rows - 1].tolist()
        return pb.LookupResponse.FromString(ctypes.string_at(address, size_bytes))

    def reserve(self, count: int, loan: np.ndarray | None = None) -> int:
        addresses = self._addresses[:count]
        if loan is not None:
            addresses = np.where(loan[1 : 1 + count], loan[1 : 1 + count], addresses)
            loan[0], self._loan = 1, loan
        self._step.replies["address"][:count] = addresses
        return 0

    def plan(self, schema, dtype, catalog) -> Plan:
        if self._plan is None:
            features = decoding.decode_schema(schema, Limits())
            self._plan = Plan(features, catalog, decoding.value_dtype(dtype))
        return self._plan

    def check_schema_size(self, size_bytes: int) -> None:
        pass

    def refuse(self, batch, request, error) -> None:
        raise error


def call(server: Server, body: bytes) -> pb.LookupResponse:
    with raw.connect(server.address) as stub:
        reply = stub.channel.unary_unary(f"{_SERVICE}/Lookup")(body, timeout=120)
    return pb.LookupResponse.FromString(reply)


class Pressed(NamedTuple):
    rate: Figure
    p50_us: Figure
    cpu_us: Figure  # The server's, for each request.


def press(
    servers: Mapping[str, Server], bodies: list[bytes], callers: int, round_s: float, rounds: int
) -> dict[str, Pressed]:
    """The servers take turns at a closed loop from `embank bench`, after a round to warm up."""
    processes = max(1, min(usable_cores() // 3, callers))
    load, found = Load(concurrency=callers, duration_s=round_s), {}
    counters = "process_cpu_seconds_total", "embank_batch_requests_sum"
    with contextlib.ExitStack() as stack:
        generators = {}
        for name, server in servers.items():
            target = Target(server.address, connections=min(callers, 4), timeout_s=60)
            generators[name] = stack.enter_context(Generators(target, bodies, processes))
        for _ in range(1 + rounds):
            for name, server in servers.items():
                before = np.array([*map(server.metric, counters)])
                tally = generators[name].run(load)
                cpu_s, answered = np.array([*map(server.metric, counters)]) - before
                assert answered and not tally.errors, f"{name}: {tally.errors}"
                figures = (
                    tally.throughput,
                    tally.latency.percentile(50) * 1e6,
                    cpu_s / answered * 1e6,
                )
                found.setdefault(name, []).append(figures)
    return {name: Pressed(*map(Figure, zip(*own[1:], strict=True))) for name, own in found.items()}

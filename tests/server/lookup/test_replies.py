"""The transport sends whatever is in a reply's memory, so the step must write every byte."""

import ctypes
import math

import numpy as np
import pytest

from embank.inputs.arrays import REPLY_DTYPES
from embank.methods import scoring
from embank.transport.calls import Session
from embank.v1 import lookup_pb2 as pb
from embank_kernels.cpu.entry import _declared
from embank_server import Table, publish
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.limits import Limits
from embank_server.transport.inbox import ObjectBatch
from embank_server.transport.interface import Kind
from harness.gpu.stepping import Served, request_of
from harness.raw import lookup_request
from harness.stepping import Stepper
from tests.server.rpc import model, scores

SCRATCH = "tallies", "ids", "addresses", "weights", "scores", "missing_ids", "offsets", "targets"


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    store = tmp_path_factory.mktemp("replies") / "store"
    tables = model.TABLES.items()
    publish(store, {name: Table(t.values, keys=t.keys, format=t.format) for name, t in tables})
    return Served(CpuDevice(), store).snapshot


def soiled(byte):
    """A stepper whose replies, and the head of whose own memory, start out full of this byte."""

    class SoiledBatch(ObjectBatch):
        def run(self):
            work = stepper.step.work
            for name in SCRATCH:
                getattr(work, name).array[:4096].view(np.uint8)[:] = byte
            super().run()

        def reserve(self, count, loan=None):
            fresh = np.flatnonzero(self._step.replies["address"][:count] == 0)
            refused = super().reserve(count)
            for _, size_bytes, _, address in self._step.replies[fresh].tolist():
                ctypes.memset(address, byte, size_bytes)
            return refused

    stepper = Stepper(CpuDevice(), Limits(), SoiledBatch)
    return stepper


def random_batch(rng):
    """Three groups, of all kinds of output."""
    features, report_missing = model.random_features(rng), rng.random() < 0.5
    bags = [model.random_bags(rng, features) for _ in range(3)]
    dtype = rng.choice(list(REPLY_DTYPES.values()))
    batch = [request_of(features, *each, report_missing, dtype=dtype)[1] for each in bags]
    table, candidates, options = scores.random_score(rng)
    batch.append(scoring.score(Session(), table, candidates, **options).request)
    stored = {"name": rng.choice(list(model.TABLES)), "output": "OUTPUT_STORED"}
    ids = [*rng.integers(-5, model.ROWS, 9).tolist(), -1]
    stored["missing"] = rng.choice(["MISSING_ZERO", "MISSING_SKIP"])
    return [*batch, lookup_request([stored], ids, [len(ids)]).SerializeToString()]


@pytest.mark.parametrize("kind", [Kind.UNARY, Kind.TAGGED])
def test_no_byte_of_a_reply_depends_on_what_its_memory_held(snapshot, kind):
    zeros, ones, rng = soiled(0), soiled(0xFF), np.random.default_rng(kind)
    for _ in range(150):
        batch = random_batch(rng)
        replies = zeros.outcomes(snapshot, batch, kind)
        assert all(isinstance(reply, bytes) for [reply] in replies)
        assert replies == ones.outcomes(snapshot, batch, kind)


def test_the_stage_times_are_written_too(snapshot):
    request = lookup_request([{"name": "fp32"}], [1], [1], report_stage_times=True)
    [[reply]] = soiled(0xFF).outcomes(snapshot, [request.SerializeToString()])
    times = pb.LookupResponse.FromString(reply).stage_times
    assert [each.stage for each in times] == ["decode", "resolve", "queue", "lookup"]
    assert all(math.isfinite(each.seconds) for each in times)  # Eight bytes of 0xFF are a NaN.


def test_a_batch_of_one_plan_makes_three_compiled_calls(snapshot, monkeypatch):
    rng, stepper, calls = np.random.default_rng(0), Stepper(CpuDevice(), Limits()), []
    batches = [batch[at] for batch in map(random_batch, [rng] * 10) for at in (0, 3, 4)]
    stepper.outcomes(snapshot, batches)

    def counted(compiled):
        return lambda *arguments: (calls.append(compiled), compiled(*arguments))[1]

    for entry_point in _declared:
        if "compiled" in vars(entry_point):
            monkeypatch.setattr(entry_point, "compiled", counted(entry_point.compiled))
    for request in batches:
        calls.clear()
        stepper.outcomes(snapshot, [request] * 5)
        assert len(calls) == 3

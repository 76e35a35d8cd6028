"""The step in this process, where a test decides which requests share a turn."""

import gc
import weakref
from time import monotonic_ns

import numpy as np
import pytest

from embank.protobuf.wire import decode_tensor, encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank_server import Table, publish
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.tables.descriptors import Counter
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.stages import CpuStages
from embank_server.transport.inbox import ObjectBatch
from harness.gpu.stepping import Served
from harness.raw import lookup_request
from harness.stepping import Stepper


@pytest.fixture
def snapshot(tmp_path):
    """Row i of table t is [i]."""
    publish(tmp_path, {"t": Table(np.arange(4.0)[:, None])})
    return Served(CpuDevice(), tmp_path).snapshot


def request(*ids, feature=None, **fields):
    features = [{"name": "t", **(feature or {})}]
    return lookup_request(features, ids, [len(ids)], **fields).SerializeToString()


def one_turn(snapshot, *requests):
    """Each request's only outcome: its reply, its error, or None if it was set aside."""
    return [each for [each] in Stepper(CpuDevice(), Limits()).outcomes(snapshot, requests)]


def values(reply):
    return decode_tensor(pb.LookupResponse.FromString(reply).pooled.values, "values")


def test_requests_with_one_schema_keep_their_own_dtype_and_version(snapshot):
    others = {"dtype": "D_TYPE_FP16"}, {"version": 2}, {"min_version": 2}
    plain, narrow, *early = one_turn(snapshot, request(1), *(request(2, **f) for f in others))
    assert (values(plain).dtype, values(plain).item()) == (np.float32, 1)
    assert (values(narrow).dtype, values(narrow).item()) == (np.float16, 2)
    assert early == [None, None]


def test_ids_are_counted_once_when_a_bad_request_makes_its_batch_start_over(snapshot):
    good, bad = one_turn(snapshot, request(1, 2), request(9))
    assert (values(good).item(), bad.reason) == (3, "ID_NOT_FOUND")
    assert snapshot.tables["t"].counters[[Counter.IDS, Counter.MISSING_IDS]].tolist() == [3, 1]


def test_a_weight_is_checked_wherever_it_stands(snapshot):
    weights = map(encode_tensor, np.where(np.eye(3), np.inf, 1).astype(np.float32))
    requests = (request(1, 2, 3, feature={"weighted": True}, weights=each) for each in weights)
    for place, refusal in enumerate(one_turn(snapshot, *requests)):
        assert f"weights[{place}] is inf" in str(refusal)


def test_a_request_that_has_waited_for_half_of_its_time_is_shed(snapshot):
    def after_waiting(step, lookups):
        for lookup, waited_s in zip(lookups, (1100, 100), strict=True):
            lookup.queued_ns = monotonic_ns() - waited_s * 10**9
            lookup.deadline_ns = lookup.queued_ns + 2000 * 10**9
        return ObjectBatch(step, lookups)

    stepper = Stepper(CpuDevice(), Limits(max_queue_wait_ms=10**7), after_waiting)
    [[late], [timely]] = stepper.outcomes(snapshot, [request(1), request(2)])
    assert (late.reason, values(timely).item()) == ("OVERLOADED_RETRY", 2)


def test_a_failed_launch_sends_no_reply_and_spares_the_other_groups(snapshot, monkeypatch):
    answer, fault = CpuStages.answer, RuntimeError("the launch failed")

    def fail_for_the_second_group(stages, *others):
        answer(stages, *others)
        if stages._work.group == 1:
            raise fault

    monkeypatch.setattr(CpuStages, "answer", fail_for_the_second_group)
    requests = [request(id, feature={"max_length": id}) for id in (1, 2, 3, 2)]
    before, failed, after, also_failed = one_turn(snapshot, *requests)
    assert failed is also_failed is fault
    assert (values(before).item(), values(after).item()) == (1, 3)


def test_a_refusal_does_not_keep_old_tables_until_a_garbage_collection(snapshot):
    stepper, old = Stepper(CpuDevice(), Limits()), Snapshot(1, snapshot.tables)
    still_held = weakref.ref(old)
    gc.disable()
    try:
        [outcomes] = stepper.outcomes(old, [request(1, feature={"table": "absent"})])
        assert outcomes.pop().reason == "TABLE_NOT_FOUND"
        del old
        stepper.outcomes(snapshot, [request(1)])
        assert still_held() is None
    finally:
        gc.enable()

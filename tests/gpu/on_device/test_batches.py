"""Whole batches on the GPU, held to the tests' model and to the bytes and words of the CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from torch.autograd.profiler import profile

from embank import Feature
from embank.inputs.arrays import CODE_DTYPES, REPLY_DTYPES
from embank.protobuf.wire import decode_tensor, encode_tensor
from embank.results.replies import Reply
from embank.v1 import lookup_pb2 as pb
from embank_kernels import cpu
from embank_kernels.cpu.entry import _declared
from embank_kernels.formats import FORMATS
from embank_server import Table, erase, publish, upsert
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.devices.cuda.device import CudaDevice
from embank_server.engine.tables.descriptors import Counter
from embank_server.errors import Refusal
from embank_server.transport import interface
from harness.gpu.driver import watching
from harness.gpu.stepping import Served, request_of
from harness.raw import lookup_request
from tests.server.rpc import model
from tests.server.rpc.model import ABSENT, POOLED, ROWS, TABLES


def serve_both(store, *host_tables, **limits):
    gpu = Served(CudaDevice(0, host_tables), store, **limits)
    gpu.device.streams.warm_up(has_transport=True)
    return SimpleNamespace(gpu=gpu, cpu=Served(CpuDevice(), store, **limits), store=store)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    store = tmp_path_factory.mktemp("gpu") / "store"
    publish(store, {n: Table(t.values, keys=t.keys, format=t.format) for n, t in TABLES.items()})
    return serve_both(store, "*uint8", "*/fp16")


def same_answers(both, requests, **options):
    """The GPU's, once they are known to be the CPU's byte for byte, or word for word."""
    found, expected = (each.answers(requests, **options) for each in (both.gpu, both.cpu))
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, Refusal):
            ours, theirs = ((x.reason, str(x), x.metadata) for x in (ours, theirs))
        assert ours == theirs
    assert_same_counters(both)
    return found


def assert_same_counters(both):
    for name, table in both.cpu.snapshot.tables.items():
        ours = both.gpu.snapshot.tables[name].counters
        assert (
            ours[: Counter.CACHE_HITS].tolist() == table.counters[: Counter.CACHE_HITS].tolist()
        ), name


def check_reply(reply, features, bags, weights, report_missing):
    for feature in features:
        name = feature.name
        values, lengths, missing = model.expected(feature, bags[name], (weights or {}).get(name))
        assert reply.missing_counts[name] == missing
        if report_missing:
            assert reply.missing_ids[name].tolist() == model.missing_ids(feature, bags[name])
        found = reply[name].dequantize() if feature.quantized else reply[name]
        tolerance = 2e-5 if feature.output in ("sum", "mean") else 0
        np.testing.assert_allclose(found, values, rtol=0, atol=tolerance, err_msg=feature)
        if feature.output not in POOLED:
            assert reply.lengths[name].tolist() == lengths


@pytest.mark.parametrize("seed", range(14))
def test_both_devices_follow_the_model_on_random_batches(both, seed):
    rng, report_missing = np.random.default_rng(seed), seed % 3 == 2
    features = model.random_features(rng)
    drawn = [model.random_bags(rng, features) for _ in range(4)]
    encoded = [
        request_of(features, bags, weights, report_missing, index)
        for (bags, weights), index in zip(drawn, [np.int64, np.int32] * 2, strict=True)
    ]
    for served in both.gpu, both.cpu:
        answers = served.answers([body for _, body in encoded])
        for answer, (schema, _), (bags, weights) in zip(answers, encoded, drawn, strict=True):
            check_reply(Reply(schema, memoryview(answer)), features, bags, weights, report_missing)
    assert_same_counters(both)
    both.gpu.device.tend_tables()  # Later batches find some of their rows in the cache.


def assert_coded(coded, values, seed):
    """As Convert codes these values."""
    format, rows = FORMATS[coded.format], values.reshape(-1, values.shape[-1])
    packed = cpu.quantize_rows(np.ascontiguousarray(rows), format, seed)
    assert coded.codes.shape == values.shape
    assert coded.codes.tobytes() == packed[:, 8 : 8 + rows.shape[1]].tobytes()
    assert coded.scales.tobytes() == packed[:, :4].tobytes()
    assert (
        coded.biases is None
        if format.kind == "fp8"
        else (coded.biases.tobytes() == packed[:, 4:8].tobytes())
    )


@pytest.mark.parametrize(("number", "dtype"), list(enumerate([*CODE_DTYPES] * 2)))
def test_each_request_of_a_batch_is_coded_as_its_own_values_would_be(both, number, dtype):
    rng, seeds = np.random.default_rng(number), [2**64 - 1, None, 5]
    features = model.random_features(rng)
    drawn = [model.random_bags(rng, features) for _ in seeds]
    schema = request_of(features, *drawn[0])[0]
    exact = both.gpu.answers([request_of(features, *each)[1] for each in drawn])
    options = [{"dtype": CODE_DTYPES[dtype], "rounding_seed": seed} for seed in seeds]
    requests = [request_of(features, *each, **o)[1] for each, o in zip(drawn, options, strict=True)]
    coded = both.gpu.answers(requests)
    for _ in range(2):  # To keep the counters alike.
        both.cpu.answers(requests)
    for seed, *answers in zip(seeds, exact, coded, strict=True):
        values, codes = (Reply(schema, memoryview(each)) for each in answers)
        for feature in features:
            ours, theirs = codes[feature.name], values[feature.name]
            if feature.quantized:
                assert ours.codes.tobytes() == theirs.codes.tobytes()
            else:
                assert_coded(ours, theirs, seed)


@pytest.mark.parametrize("dtype", ["fp8_e5m2", "uint8"])
def test_wide_rows_have_the_cpus_codes_and_a_sum_without_one_fails_alone(tmp_path, dtype):
    publish(tmp_path, {"t": Table(np.random.default_rng(0).normal(size=(9, 131)))})
    both = serve_both(tmp_path)
    features = [
        Feature("rows", "t", "padded", max_length=6, side="left"),
        Feature("max", "t", "max"),
        Feature("sum", "t", weighted=True),
    ]
    bags = {"rows": [[1, 2], [3]], "max": [[4, 5], []], "sum": [[6], [7]]}
    requests = [
        request_of(features, bags, {"sum": [[1], [w]]}, dtype=CODE_DTYPES[dtype], rounding_seed=w)[
            1
        ]
        for w in (1, 2)
    ]
    huge = request_of(features, bags, {"sum": [[1], [3e38]]}, dtype=CODE_DTYPES[dtype])[1]
    same_answers(both, requests)
    found, expected = (
        each.answers([requests[0], huge, requests[1]]) for each in (both.gpu, both.cpu)
    )
    assert (found[::2], str(found[1])) == (expected[::2], str(expected[1]))
    assert "feature 'sum'" in str(found[1])


def test_a_value_past_fp16_fails_its_own_request_wherever_it_lies(tmp_path):
    rows = np.vstack([np.ones(3), 7e4 * np.eye(3)])  # Its requests' tensors share words.
    publish(tmp_path, {"t": Table(rows)})
    both, ids = serve_both(tmp_path), [0, 1, 0, 0, 2, 0, 3, 0, 3, 1, 0]
    for output in "sum", "jagged":
        for name in "f", "ff":  # So that a tensor starts at an odd byte of its reply, too.
            features, fp16 = [Feature(name, "t", output)], REPLY_DTYPES["fp16"]
            requests = [request_of(features, {name: [[id]]}, dtype=fp16)[1] for id in ids]
            answers = same_answers(both, requests)
            assert [isinstance(each, bytes) for each in answers] == [id == 0 for id in ids]


def test_a_bad_request_gets_the_words_of_the_cpu_and_leaves_its_batch_alone(both):
    keys = TABLES["keyed/uint8"].ids
    features = [
        Feature("list", "keyed/uint8", "padded", max_length=2),
        Feature("sum", "fp16", weighted=True, max_length=1),
    ]

    def ask(listed, summed, weights):
        return request_of(features, {"list": [listed], "sum": [summed]}, {"sum": [weights]})[1]

    good = ask(keys[:3], [4], [2.0])
    requests = [
        *(ask([keys[0], keys[1], -7, 50], [4], [1.0]), good),  # It lies past max_length.
        *(ask([-7], [1, ROWS, -1], [1.0] * 3), ask([], [2**62], [1.0])),
        *(ask([], [1, ROWS, 3], [1.0, np.inf, np.nan]), ask([], [1], []), good),
    ]
    for kind in interface.Kind.UNARY, interface.Kind.TAGGED:
        answers = same_answers(both, requests, kind=kind)
        assert [isinstance(each, bytes) for each in answers] == [0, 1, 0, 0, 0, 0, 1]
    assert "feature 'list': id -7 (18446744073709551609 as uint64) is not in" in str(answers[0])

    lacking = [Feature("f", "uint4", missing="fallback", fallback_id=ROWS, padding_id=ROWS)]
    [answer] = same_answers(both, [request_of(lacking, {"f": [[]]})[1]])
    assert "fallback_id 50 is not in table" in str(answer)


def test_a_reply_is_too_large_only_by_its_true_size(both):
    small = serve_both(both.store, max_reply_bytes=200)
    rows = [Feature("f", "fp32", "jagged", missing="skip")]  # 16 bytes each.
    bags = [1] * 3, [2] * 13, [3, *ABSENT * 9], [4] * 13 + ABSENT
    answers = same_answers(small, [request_of(rows, {"f": [bag]})[1] for bag in bags])
    assert [isinstance(each, bytes) for each in answers] == [True, False, True, False]
    padded = [Feature("f", "fp32", "padded", max_length=2**17)]
    answers = same_answers(small, [request_of(padded, {"f": [[id]]})[1] for id in (0, -1)])
    assert [each.reason for each in answers] == ["TOO_LARGE", "ID_NOT_FOUND"]


def test_segments_of_several_blocks_keep_their_order(both):
    rng = np.random.default_rng(0)
    options = {"missing": "skip", "max_length": 2, "keep": "last"}
    features = [Feature("f", "keyed/fp32", "jagged", **options)]
    ids = TABLES["keyed/fp32"].ids + ABSENT * 9
    bags = [[ids[i] for i in rng.integers(len(ids), size=n)] for n in rng.integers(4, size=270)]
    same_answers(both, [request_of(features, {"f": bags}, report_missing=True)[1]])


@pytest.mark.parametrize(
    ("options", "pool"),
    [
        ({"metric": "METRIC_COSINE", "missing": "MISSING_SKIP"}, None),
        ({"metric": "METRIC_L2", "missing": "MISSING_SKIP", "top_k": 3}, "OUTPUT_MEAN"),
        ({"top_k": 2, "report_missing": True}, None),  # The second request fails.
    ],
)
def test_scores_are_those_of_the_cpu(both, options, pool):
    features = [{"name": "c", "table": "keyed/fp32", "output": "OUTPUT_SCORES", **options}]
    features += [{"name": "q", "table": "fp8_e4m3", "output": pool}] * bool(pool)
    keys, requests = TABLES["keyed/fp32"].ids, []
    for bags in [keys[:5], keys[5:6]], [[-7, *keys[8:12], 50]], [[], keys[20:24]]:
        vectors = {"queries": encode_tensor(np.float32([2, -3][: len(bags)]))}
        every = bags + [[7, 9]] * len(bags) * bool(pool)
        flat = [id for bag in every for id in bag], [*map(len, every)]
        request = lookup_request(features, *flat, len(bags), **({} if pool else vectors))
        requests.append(request.SerializeToString())
    found, expected = (each.answers(requests) for each in (both.gpu, both.cpu))
    assert isinstance(expected[0], bytes), expected[0]
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, Refusal):
            assert str(ours) == str(theirs)
            continue
        ours, theirs = (pb.LookupResponse.FromString(each).scores for each in (ours, theirs))
        assert (ours.lengths, ours.ids) == (theirs.lengths, theirs.ids)
        values = (decode_tensor(each.values, "values") for each in (ours, theirs))
        np.testing.assert_allclose(*values, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("output", ["sum", "jagged", "padded"])
def test_a_batch_takes_three_compiled_calls_no_torch_op_and_no_more_launches_for_more_features(
    both, monkeypatch, output
):
    calls, launches = [], 4 if output == "sum" else 5
    for count in 1, 12:
        tables = ["fp32", "keyed/fp32"] * count
        features = [Feature(f"f{n}", tables[n], output, max_length=1) for n in range(count)]
        bags = {each.name: [TABLES[each.table].ids[:1]] for each in features}
        requests = [request_of(features, bags)[1]] * 2
        expected = same_answers(both, requests)
        with monkeypatch.context() as patch, watching() as seen, profile() as torch_ops:
            for each in filter(lambda each: "compiled" in vars(each), _declared):
                patch.setattr(each, "compiled", partial(note_call, calls, each.compiled))
            assert both.gpu.answers(requests) == expected
        both.cpu.answers(requests)
        copy, wait = "cuMemcpyAsync", "cuStreamSynchronize"
        assert seen == [copy, *["cuLaunchKernel"] * launches, copy, wait]
        assert not [each.name for each in torch_ops.function_events if "aten::" in each.name]
    assert len(calls) == 2 * 3


def note_call(calls, compiled, *arguments):
    calls.append(compiled)
    return compiled(*arguments)


def test_any_thread_may_run_a_step(both):
    request = request_of([Feature("fp32")], {"fp32": [[1]]})[1]
    with ThreadPoolExecutor(1) as thread:
        assert (
            same_answers(both, [request]) == thread.submit(same_answers, both, [request]).result()
        )


def test_a_thread_sleeps_through_a_large_batch_which_gets_buffers_of_its_own(both, monkeypatch):
    request = request_of([Feature("fp32", output="padded", max_length=9000)], {"fp32": [[1]]})[1]
    monkeypatch.setattr(both.gpu.stages._lane, "spin_bytes", 100_000)
    with watching() as seen:
        same_answers(both, [request])
    assert seen[-3:] == ["cuMemcpyAsync", "cuEventRecord", "cuEventSynchronize"]
    assert not both.gpu.loans


def test_replies_are_sent_from_pinned_memory_until_slow_callers_hold_every_spare(both):
    features = [Feature("f", "uint8", "padded", max_length=5, missing="zero"), Feature("fp32")]
    gpu, lent = both.gpu, []
    gpu.answers([])
    gpu.reads_replies = False
    try:
        for id in range(14):
            body = request_of(features, {"f": [[id, -1]], "fp32": [[id]]})[1]
            same_answers(both, [body], kind=interface.Kind.TAGGED)
            lent.append(len(gpu.loans))
        assert lent == [*range(1, 13), 12, 12]
        assert len(set(map(id_of_array, gpu.loans))) == 12, "a buffer was reused while it was lent"
    finally:
        gpu.reads_replies = True
    same_answers(both, [body])
    assert len(gpu.loans) == 1


def id_of_array(array):
    return array.ctypes.data


@pytest.mark.parametrize("host_tables", [(), ("*",)], ids=["gpu", "cached"])
def test_every_version_has_its_own_rows_through_upserts_erasures_and_swaps(tmp_path, host_tables):
    rng, ids = np.random.default_rng(1), np.arange(-1, 41)
    tables = {"dense": rng.random((40, 2)), "keyed": rng.random((20, 3))}
    publish(tmp_path, {"dense": Table(tables["dense"]), "keyed": Table(tables["keyed"], ids[:20])})
    both = serve_both(tmp_path, *host_tables)
    features = [Feature(name, output="jagged", missing="skip") for name in tables]
    request = request_of(features, {name: [ids] for name in tables}, report_missing=True)[1]
    history = {1: same_answers(both, [request])}
    both.gpu.device.tend_tables()

    def follow(version):
        both.gpu.follow(version)
        both.cpu.follow(version)
        history[version] = same_answers(both, [request])

    for count in 3, 3, 38:  # The last outgrows the update index.
        own = rng.permutation(40)
        rows = {name: (own[:count], rng.random((count, t.shape[1]))) for name, t in tables.items()}
        follow(upsert(tmp_path, rows, delete={"keyed": own[count : count + 2]}))
    assert len({answer for [answer] in history.values()}) == len(history)
    for version in 1, 3:
        for served in both.gpu, both.cpu:
            assert served.answers([request], served.snapshot.as_of(version)) == history[version]
    follow(erase(tmp_path, "*", [0, 5, 30]))
    hits = both.gpu.snapshot.tables["keyed"].counters[Counter.CACHE_HITS]
    assert (hits > 0) == bool(host_tables)

    publish(tmp_path, {"keyed": Table(rng.random((9, 5)), ids[10:19])}, replace=True, strict=False)
    for served in both.gpu, both.cpu:
        served.load()
    for _ in range(2):
        same_answers(both, [request])
        both.gpu.device.tend_tables()
    assert both.gpu.snapshot.tables["keyed"].counters[Counter.CACHE_HITS] == hits + 9 * bool(
        host_tables
    )


def test_an_erased_id_of_a_dense_table_fails_no_request_and_never_wins(tmp_path):
    publish(tmp_path, {"t": Table(-np.arange(1.0, 13).reshape(6, 2))})
    both = serve_both(tmp_path)
    version = erase(tmp_path, "t", [2])
    both.gpu.follow(version)
    both.cpu.follow(version)
    for missing in "error", "zero", "skip":
        features = [Feature("t", output="jagged", missing=missing)]
        bags = [1, 2, 3], [2] * 300 + [9, 2, 7]
        answers = same_answers(both, [request_of(features, {"t": [bag]})[1] for bag in bags])
        assert isinstance(answers[0], bytes)
        assert ("id 9 is not in" in str(answers[1])) == (missing == "error")
    for options, expected in ({}, [-7, -np.inf, -3]), ({"top_k": 3}, [-3, -7]):
        features = [{"name": "c", "table": "t", "output": "OUTPUT_SCORES", **options}]
        request = lookup_request(
            features, [1, 2, 0], [3], 1, queries=encode_tensor(np.ones(2, "f4"))
        )
        [answer] = same_answers(both, [request.SerializeToString()])
        scores = pb.LookupResponse.FromString(answer).scores
        assert decode_tensor(scores.values, "values").tolist() == expected

import asyncio

import ml_dtypes
import numpy as np
import pytest
from google.protobuf import json_format

from embank import AsyncClient, Batch, Feature, InvalidRequest
from embank.protobuf.wire import decode_tensor, encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank_server import Table, publish
from harness.raw import answers, bundle, lookup_request
from harness.servers import serve
from tests.server.rpc.model import ROWS, TABLES, expected, missing_ids, random_bags, random_features

DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def values_of(reply, feature):
    return reply[feature.name].dequantize() if feature.quantized else reply[feature.name]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_features_follows_the_contract(client, seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        features = random_features(rng)
        bags, weights = random_bags(rng, features)
        reply = client.lookup(features, bags, weights=weights, report_missing=seed % 2 == 1)
        for feature in features:
            name = feature.name
            values, lengths, missing = expected(feature, bags[name], (weights or {}).get(name))
            assert reply.missing_counts[name] == missing
            if seed % 2:
                assert reply.missing_ids[name].tolist() == missing_ids(feature, bags[name])
            if feature.output == "max":
                np.testing.assert_array_equal(reply[name], values, err_msg=feature)
            elif feature.output in ("sum", "mean"):
                np.testing.assert_allclose(reply[name], values, rtol=0, atol=2e-5, err_msg=feature)
            else:
                np.testing.assert_array_equal(values_of(reply, feature), values, err_msg=feature)
                assert reply.lengths[name].tolist() == lengths


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_narrow_reply_is_the_fp32_reply_rounded_once(client, dtype):
    rng = np.random.default_rng(5)
    for _ in range(30):
        features = random_features(rng)
        bags, weights = random_bags(rng, features)
        wide = client.lookup(features, bags, weights=weights)
        narrow = client.lookup(features, bags, weights=weights, dtype=dtype)
        for name in (feature.name for feature in features if not feature.quantized):
            assert narrow[name].tobytes() == wide[name].astype(DTYPES[dtype]).tobytes()


def test_a_result_does_not_depend_on_its_batch(server, client):
    async def together(features, requests):
        async with AsyncClient(server.address, stream=True, connections=1) as streaming:
            return await asyncio.gather(
                *(
                    streaming.lookup(features, bags, weights=weights, report_missing=True)
                    for bags, weights in requests
                )
            )

    rng = np.random.default_rng(6)
    rebatched = server.metric("embank_stage_seconds_count", stage="rebatch")
    for _ in range(25):
        features = random_features(rng)
        requests = [random_bags(rng, features) for _ in range(6)]
        merged = asyncio.run(together(features, requests))
        for (bags, weights), reply in zip(requests, merged, strict=True):
            alone = client.lookup(features, bags, weights=weights)
            assert reply.missing_counts == alone.missing_counts
            for feature in features:
                assert reply.missing_ids[feature.name].tolist() == missing_ids(
                    feature, bags[feature.name]
                )
                ours, theirs = values_of(reply, feature), values_of(alone, feature)
                assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())
            for name, lengths in alone.lengths.items():
                assert reply.lengths[name].tolist() == lengths.tolist()
    assert server.metric("embank_stage_seconds_count", stage="rebatch") >= rebatched + 20


def test_concurrent_unary_calls_are_rebatched_looked_up_once_and_padded(server, stub):
    def counts():
        stages = [
            server.metric("embank_stage_seconds_count", stage=s)
            for s in ("rebatch", "pad", "lookup")
        ]
        return np.array(
            [*stages, *(server.metric(f"embank_batch_requests_{s}") for s in ("count", "sum"))]
        )

    features = [
        {"name": "uint8"},
        {"name": "uint4"},
        {"name": "fp32", "output": "OUTPUT_PADDED", "max_length": 2},
    ]
    requests = [lookup_request(features, [n % ROWS] * 3, [1, 1, 1]) for n in range(300)]
    before = counts()
    calls = [stub.Lookup.future(request, timeout=60) for request in requests]
    for number, call in enumerate(calls):
        padded = decode_tensor(call.result().sequences[0].values, "values")
        np.testing.assert_array_equal(padded, [[TABLES["fp32"].rows[number % ROWS], [0] * 4]])
    rebatches, pads, lookups, batches, served = counts() - before
    assert served == 300
    assert rebatches >= 1
    assert pads == lookups == batches < 300


def test_metrics_count_ids_misses_truncation_and_padding(server, client):
    names = ["ids", "missing_ids", "truncated_ids", "padded_slots", "empty_slots"]

    def counts():
        return np.array([server.metric(f"embank_{name}_total", table="bf16") for name in names])

    before = counts()
    feature = Feature("x", "bf16", "padded", missing="skip", max_length=3)
    client.lookup([feature], {"x": [[1, 2, -1, 3, 4, 5], [-1, 1], []]})
    assert (counts() - before).tolist() == [8, 2, 2, 9, 5]
    assert server.metric("embank_requests_total", rpc="Lookup", code="OK") >= 1
    assert server.metric("embank_request_seconds_count", rpc="Lookup") >= 1
    assert server.metric("embank_store_version") == 1


def test_weights_are_applied_and_mean_divides_by_the_number_of_ids(client):
    rows = TABLES["fp32"].rows
    features = [Feature(output, "fp32", output, weighted=True) for output in ("sum", "mean")]
    reply = client.lookup(features, Batch([1, 2, 1, 2], [2, 2], [10.0, 100.0, 10.0, 100.0]))
    np.testing.assert_allclose(reply["sum"][0], 10 * rows[1] + 100 * rows[2], rtol=1e-6)
    np.testing.assert_allclose(reply["mean"][0], 5 * rows[1] + 50 * rows[2], rtol=1e-6)


def test_a_request_and_a_reply_past_four_mebibytes_work(client):
    ids = np.random.default_rng(7).integers(0, ROWS, 600_000)
    reply = client.lookup([Feature("fp32", output="jagged")], Batch(ids, [len(ids)]))
    np.testing.assert_array_equal(reply["fp32"], TABLES["fp32"].values[ids])


def test_a_person_can_type_a_request(stub):
    typed = """{"schema": {"features": [{"name": "fp32", "weighted": true}]}, "batch_size": 2,
        "ids": {"ints": [3]}, "lengths": {"ints": [0, 1]}, "weights": {"floats": [2]}}"""
    reply = stub.Lookup(json_format.Parse(typed, pb.LookupRequest()))
    values = decode_tensor(reply.pooled.values, "values")
    np.testing.assert_array_equal(values, [[0] * 4, 2 * TABLES["fp32"].rows[3]])
    assert list(reply.pooled.column_offsets) == [0, 4]
    assert not (reply.HasField("shared_pooled") or reply.missing_counts or reply.stage_times)


@pytest.mark.parametrize(("dtype", "id"), [(np.uint64, 2**64 - 1), (np.int32, -1)])
def test_other_types_of_id_mean_the_same_key(stub, dtype, id):
    request = lookup_request([{"name": "keyed/fp32"}], [], [1])
    request.ids.CopyFrom(encode_tensor(np.array([id], dtype)))
    values = decode_tensor(stub.Lookup(request).pooled.values, "values")
    np.testing.assert_array_equal(values[0], TABLES["keyed/fp32"].rows[-1])


def test_a_schema_sent_in_two_parts_is_merged_as_protobuf_says(stub):
    first = lookup_request([{"name": "fp32"}], [1, 2], [1, 1])
    second = pb.LookupRequest(schema={"features": [{"name": "fp16"}]})
    call = stub.channel.unary_unary("/embank.v1.Embeddings/Lookup")
    reply = pb.LookupResponse.FromString(
        call(first.SerializeToString() + second.SerializeToString())
    )
    assert list(reply.pooled.column_offsets) == [0, 4, 7]


def test_stage_times_come_on_request(stub):
    request = lookup_request([{"name": "fp32"}], [1], [1], report_stage_times=True)
    times = {each.stage: each.seconds for each in stub.Lookup(request).stage_times}
    assert times.keys() == {"decode", "resolve", "queue", "lookup"}
    assert min(times.values()) > 0


def test_more_schemas_than_the_cache_holds_are_all_answered(stub):
    requests = [
        lookup_request([{"name": f"f{n % 1100}", "table": "fp32"}], [n % ROWS], [1])
        for n in range(2200)
    ]
    by_tag = answers(stub.LookupStream(iter([bundle(*requests)])))
    for tag in range(2200):
        assert by_tag[tag].response.pooled.values.data == TABLES["fp32"].rows[tag % ROWS].tobytes()


def test_a_value_past_fp16_fails_its_own_request(tmp_path):
    rows = np.diag([65_519, -65_520, 40_000, 1e6, 7e4]).astype(np.float32)
    wide = np.diag(np.full(300, -7e4, np.float32))
    tables = {"t": Table(rows), "half": Table(rows[2:3], format="fp16"), "wide": Table(wide)}
    publish(tmp_path, tables)
    cases = [("t", each, [id]) for id in range(5) for each in ("sum", "max", "jagged", "padded")]
    cases += [("t", "sum", [2, 2]), ("t", "mean", [2, 2]), ("half", "sum", [0, 0])]
    cases += [("wide", "sum", [column]) for column in (0, 127, 128, 255, 256, 299)]

    async def values(client, table, output, ids, dtype):
        feature = Feature("f", table, output=output, max_length=3)
        return (await client.lookup([feature], {"f": [ids]}, dtype=dtype))["f"]

    async def ask(dtype):
        async with AsyncClient(server.address, stream=True, timeout_s=60) as client:
            calls = (values(client, *case, dtype) for case in cases)
            return await asyncio.gather(*calls, return_exceptions=True)

    with serve(tmp_path) as server:
        for exact, half in zip(asyncio.run(ask("fp32")), asyncio.run(ask("fp16")), strict=True):
            if abs(exact).max() < 65_520:
                assert half.tobytes() == exact.astype(np.float16).tobytes()
            else:
                assert isinstance(half, InvalidRequest) and "65,504" in str(half)

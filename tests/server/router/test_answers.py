"""A router's replies and errors are those of a single server, byte for byte."""

from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from embank import Client
from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank.v1 import table_pb2, tensor_pb2
from embank_server import Table, publish
from harness.raw import answers, bundle, connect, failure_of, lookup_request
from harness.servers import serve
from tests.server.fuzz import seeds
from tests.server.router.clusters import only, route
from tests.server.rpc.model import ABSENT, TABLES, random_bags, random_features
from tests.server.rpc.scores import assert_same_scores, random_score

LIMIT = "--max-reply-bytes", 20_000_000
# The fp8 tables are on two shards.
SHARDS = ["fp*", "bf16"], ["keyed/*", "fp8*"], ["uint*"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    store = tmp_path_factory.mktemp("answers") / "store"
    publish(store, {n: Table(t.values, keys=t.keys, format=t.format) for n, t in TABLES.items()})
    with ExitStack() as stack:
        single = stack.enter_context(serve(store, *LIMIT))
        shards = [stack.enter_context(serve(store, *only(*each), *LIMIT)) for each in SHARDS]
        router = stack.enter_context(route(*(each.address for each in shards), flags=LIMIT))
        yield single, router, shards
    assert "ERROR" not in router.log()


@pytest.fixture(scope="module")
def stubs(cluster):
    with connect(cluster[0].address) as single, connect(cluster[1].address) as router:
        yield single, router


def same_answer(stubs, request, rpc="Lookup"):
    """The reply's bytes, or the failure, once both have given the same."""
    outcomes = []
    for stub in stubs:
        method = stub.channel.unary_unary(f"/embank.v1.Embeddings/{rpc}")
        try:
            outcomes.append(method(request.SerializeToString(), timeout=60))
        except grpc.RpcError as error:
            outcomes.append(failure_of(error))
    assert outcomes[1] == outcomes[0]
    return outcomes[0]


def random_request(rng):
    features = random_features(rng)
    bags, weights = random_bags(rng, features)
    flat = [bag for feature in features for bag in bags[feature.name]]
    factors = [w for each in (weights or {}).values() for bag in each for w in bag]
    messages = [
        {
            "name": each.name,
            "table": each.table,
            "weighted": each.weighted,
            "shared": each.shared,
            "quantized": each.quantized,
            "fallback_id": each.fallback_id,
            "max_length": each.max_length,
            "padding_id": each.padding_id,
            "report_missing": each.missing in ("skip", "zero"),
        }
        | {
            option: f"{option}_{value}".upper()
            for option in ("output", "missing", "keep", "side")
            if (value := getattr(each, option))
        }
        for each in features
    ]
    return lookup_request(
        messages,
        [id for bag in flat for id in bag],
        [len(bag) for bag in flat],
        next((len(bags[each.name]) for each in features if not each.shared), 3),
        weights=encode_tensor(np.float32(factors)),
        dtype=(dtype := int(rng.integers(7))),
        rounding_seed=7 if dtype >= tensor_pb2.D_TYPE_FP8_E4M3 and rng.random() < 0.5 else None,
    )


def spoil(request, rng):
    """Makes up to three things wrong, so that it matters which is found first."""
    ids, lengths = (np.frombuffer(t.data, np.int64).copy() for t in (request.ids, request.lengths))
    weights = np.frombuffer(request.weights.data, np.float32).copy()
    features = request.schema.features
    for fault in rng.choice(9, 3, p=[0.3, 0.3, 0.1, *[0.05] * 6]):
        feature = features[rng.integers(len(features))]
        if fault == 0 and len(ids):
            ids[rng.integers(len(ids), size=4)] = ABSENT[0]
        elif fault == 1 and len(weights):
            weights[rng.integers(len(weights))] = np.inf
        elif fault == 2:
            feature.missing, feature.fallback_id = pb.MISSING_FALLBACK, ABSENT[1]
        elif fault == 3 and len(lengths):
            lengths[rng.integers(len(lengths))] = rng.choice([-2, 9, 2**63 - 1])
        elif fault == 4:
            weights = np.append(weights, np.float32(1))
        elif fault == 5:
            request.batch_size += 1
        elif fault == 6:
            feature.table = "absent"
        elif fault == 7:
            feature.name = features[0].name
        elif fault == 8:
            feature.quantized = True
    for field, array in (request.ids, ids), (request.lengths, lengths), (request.weights, weights):
        field.CopyFrom(encode_tensor(array))
    return request


def test_random_lookups(stubs):
    rng = np.random.default_rng(1)
    for _ in range(200):
        assert isinstance(same_answer(stubs, random_request(rng)), bytes)


def test_random_bad_lookups(stubs):
    rng = np.random.default_rng(2)
    outcomes = [same_answer(stubs, spoil(random_request(rng), rng)) for _ in range(200)]
    reasons = {each.reason for each in outcomes if not isinstance(each, bytes)}
    assert reasons == {"INVALID_REQUEST", "TABLE_NOT_FOUND", "ID_NOT_FOUND"}


def test_streams(stubs):
    rng = np.random.default_rng(3)
    requests = [random_request(rng) for _ in range(30)]
    requests += [spoil(random_request(rng), rng) for _ in range(30)]
    single, router = (answers(stub.LookupStream(iter([bundle(*requests)]))) for stub in stubs)
    assert len(single) == 60
    assert router == single


TWO_SHARDS = [{"name": "fp32"}, {"name": "uint8"}]


def padded(max_length):
    return [each | {"output": "OUTPUT_PADDED", "max_length": max_length} for each in TWO_SHARDS]


@pytest.mark.parametrize(
    ("features", "fields", "reason"),
    [
        (padded(50_000), {}, None),  # Past gRPC's 4 MiB, and joined on a thread.
        (padded(75_000), {}, "TOO_LARGE"),  # Though each shard's part is within the limit.
        (padded(2**31 - 1), {}, "TOO_LARGE"),
        (TWO_SHARDS, {"version": 1}, None),
        (TWO_SHARDS, {"min_version": 1}, None),
        (TWO_SHARDS, {"version": 2, "min_version": 1}, "INVALID_REQUEST"),
        (TWO_SHARDS, {"dtype": tensor_pb2.D_TYPE_INT8}, "INVALID_REQUEST"),
        ([], {}, "INVALID_REQUEST"),
    ],
)
def test_sizes_and_options(stubs, features, fields, reason):
    answer = same_answer(stubs, lookup_request(features, [1, 2], [1, 1], **fields))
    assert getattr(answer, "reason", None) == reason


def test_typed_tensors_as_a_person_sends_them(stubs):
    request = lookup_request(TWO_SHARDS, [], [])
    request.ids.CopyFrom(tensor_pb2.Tensor(dtype="D_TYPE_INT32", ints=[3, 4, 5]))
    request.lengths.CopyFrom(tensor_pb2.Tensor(ints=[1, 2]))
    assert isinstance(same_answer(stubs, request), bytes)


def test_a_version_that_does_not_come_is_named(stubs):
    with pytest.raises(grpc.RpcError) as raised:
        stubs[1].Lookup(lookup_request(TWO_SHARDS, [1, 2], [1, 1], min_version=9), timeout=1.5)
    refused = failure_of(raised.value)
    assert (refused.reason, refused.metadata) == ("VERSION_NOT_REACHED", {"version": "1"})


def test_stage_times_are_merged(stubs):
    request = lookup_request(TWO_SHARDS, [1, 2], [1, 1], report_stage_times=True)
    single, router = ([each.stage for each in s.Lookup(request).stage_times] for s in stubs)
    assert router == single != []


def test_list_tables(stubs):
    reply = same_answer(stubs, table_pb2.ListTablesRequest(sample_ids=100), "ListTables")
    assert len(table_pb2.ListTablesResponse.FromString(reply).tables) == len(TABLES)


def test_transforms(cluster):
    values = np.random.default_rng(4).standard_normal((6, 8), np.float32)
    results = []
    for server in cluster[:2]:
        with Client(server.address) as client:
            codes = client.convert(values, "fp8_e4m3", rounding="stochastic", seed=7).codes
            rebatched, _ = client.rebatch(values, [1, 2, 3, 0], [1, 1])
            dense = client.pad(values, [2, 4], 3)
            results.append([each.tobytes() for each in (codes, rebatched, dense)])
    assert results[1] == results[0]


def test_a_table_on_two_shards_is_read_from_the_one_that_is_asked_anyway(cluster, stubs):
    def lookups():
        return [each.metric("embank_ids_total", table="fp8_e4m3") for each in cluster[2][:2]]

    for shard, other in enumerate(["fp32", "keyed/fp32"]):
        before = lookups()
        stubs[1].Lookup(lookup_request([{"name": "fp8_e4m3"}, {"name": other}], [0, 0], [1, 1]))
        assert [now > then for now, then in zip(lookups(), before, strict=True)] == [
            shard == 0,
            shard == 1,
        ]


def test_writes_are_off_by_default(stubs):
    with pytest.raises(grpc.RpcError, match="router takes no writes"):
        stubs[1].Upsert(table_pb2.UpsertRequest())
    for stub, whose in zip(stubs, ["server", "router"], strict=True):
        with pytest.raises(grpc.RpcError, match=f"{whose} takes no writes"):
            stub.Erase(table_pb2.EraseRequest())


def test_scores_and_their_errors_are_those_of_one_server(stubs):
    rng = np.random.default_rng(8)
    for _ in range(40):
        request = seeds.score(rng)
        assert pb.LookupResponse.FromString(same_answer(stubs, request, "Score")).HasField("scores")
        request.queries.CopyFrom(encode_tensor(np.float32([1, np.nan, 1])))
        assert same_answer(stubs, request, "Score").code == "INVALID_ARGUMENT"


def test_a_query_may_be_pooled_on_another_shard(cluster):
    rng, crossed = np.random.default_rng(9), 0
    with (
        Client(cluster[0].address, timeout_s=60) as single,
        Client(cluster[1].address, timeout_s=60) as router,
    ):
        for _ in range(150):
            table, candidates, options = random_score(rng)
            crossed += {table, getattr(options["query"], "table", "")} == {"uint8", "keyed/fp16"}
            assert_same_scores(
                *(each.score(table, candidates, **options) for each in (router, single))
            )
    assert crossed

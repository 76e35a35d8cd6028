import copy

import numpy as np
import pytest
import torch
from grpc import StatusCode
from numpy.testing import assert_allclose, assert_array_equal

import embank
from embank import Batch, Feature
from tests.client.fakes import Echo, serving
from tests.client.tables import KEYS, QUANTIZED, ROWS, WIDE
from tests.client.test_batches import Keyed

FEATURES = [
    Feature("clicks", "dense", weighted=True),
    Feature("history", "dense", "padded", max_length=3, keep="last", shared=True),
    Feature("user", "keyed", shared=True),
    Feature("tags", "dense", "mean", missing="skip"),
    Feature("items", "keyed", "jagged", missing="fallback", fallback_id="42"),
]
BAGS = {
    "clicks": [[1, 2], []],
    "history": [[4, 5, 6, 7]],
    "user": [[2**63 + 2, "Amélie"]],
    "tags": [[3, 999, 998], [8, 9]],
    "items": [[2**64 - 1], [5, "unknown"]],
}
EXPECTED = {
    "clicks": [2 * ROWS[1] - ROWS[2], np.zeros(5)],
    "history": [ROWS[5:8]],
    "user": [ROWS[1] + ROWS[4]],
    "tags": [ROWS[3], (ROWS[8] + ROWS[9]) / 2],
    "items": ROWS[[2, 3, 5]],
}


@pytest.mark.parametrize(
    ("dtype", "name"), [("fp32", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")]
)
def test_a_reply_has_every_feature_by_name(any_client, dtype, name):
    reply = any_client.lookup(FEATURES, BAGS, weights={"clicks": [[2, -1], []]}, dtype=dtype)
    assert list(reply) == list(EXPECTED)
    for feature, expected in EXPECTED.items():
        assert reply[feature].dtype.name == name
        assert_array_equal(reply[feature].astype(float), np.array(expected, float), strict=True)
    assert_array_equal(reply.pooled, np.hstack([reply["clicks"], reply["tags"]]))
    assert_array_equal(reply.shared_pooled, reply["user"])
    assert reply.columns == {"clicks": slice(0, 5), "tags": slice(5, 10), "user": slice(0, 5)}
    assert {key: n.tolist() for key, n in reply.lengths.items()} == {
        "history": [3],
        "items": [1, 2],
    }
    assert reply.missing_counts == {"clicks": 0, "history": 0, "user": 0, "tags": 2, "items": 1}
    assert reply.version == any_client.version > 0


def test_a_reply_is_the_callers_own(client):
    reply = client.lookup([Feature("dense")], {"dense": [[1]]})
    kept = copy.deepcopy(reply)
    torch.from_numpy(reply["dense"]).zero_()
    assert reply.pooled.flags.aligned
    assert not reply.pooled.any()
    assert_array_equal(kept["dense"], ROWS[[1]])
    assert (reply.shared_pooled, reply.missing_counts) == (None, {"dense": 0})


def test_a_list_of_features_may_be_changed_between_calls(client):
    features = [Feature("dense")]
    assert_array_equal(client.lookup(features, Batch([1, 2], [2])).pooled, [ROWS[1] + ROWS[2]])
    features[0] = Feature("dense", output="jagged")
    assert_array_equal(client.lookup(features, Batch([1, 2], [2]))["dense"], ROWS[1:3])


def test_empty_requests_give_empty_arrays(any_client):
    assert any_client.rows("keyed", []).shape == (0, 5)
    assert any_client.lookup([Feature("dense")], Batch([], [])).pooled.shape == (0, 5)


def test_a_reply_may_pass_the_default_limit_of_grpc(any_client):
    assert_array_equal(any_client.rows(WIDE, np.zeros(8200, int)), np.ones((8200, 128)))


@pytest.mark.parametrize("format", QUANTIZED)
def test_a_quantized_sequence_dequantizes_to_what_the_server_gives(client, format):
    features = [
        Feature(name, format, "padded", max_length=3, quantized=name == "codes")
        for name in ("codes", "values")
    ]
    for dtype in "fp32", "fp16", "bf16":
        reply = client.lookup(
            features, dict.fromkeys(["codes", "values"], ([1, 2], [])), dtype=dtype
        )
        assert (reply["codes"].format, reply["codes"].dim) == (format, 5)
        assert_array_equal(reply["codes"].dequantize(dtype), reply["values"], strict=True)
    assert_allclose(reply["codes"].dequantize()[0, :2], ROWS[1:3], atol=1)


def test_an_error_has_its_code_reason_and_details(any_client):
    with pytest.raises(embank.NotFound) as caught:
        any_client.lookup([Feature("f", "dense")], {"f": [[1, 50]]})
    error = caught.value
    assert (error.code, error.reason) == (StatusCode.NOT_FOUND, "ID_NOT_FOUND")
    assert error.metadata == {"feature": "f", "table": "dense", "id": "50"}
    with pytest.raises(embank.InvalidRequest):
        any_client.lookup([Feature("dense", side="left")], {"dense": [[1]]})
    assert_array_equal(any_client.rows("dense", [49, 50], missing="zero"), [ROWS[49], [0] * 5])


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, {"keyed": [["Amélie", 5], ["naïve"]]}),
        ({}, {"keyed": np.array([["42"], ["naïve"]])}),
        ({}, {"keyed": [np.array(["naïve".encode()], object)]}),
        ({}, Batch(("42", "naïve"), [2])),
        ({}, Keyed(["keyed"], ["naïve"], [1])),
        ({"missing": "fallback", "fallback_id": "naïve"}, {"keyed": torch.tensor([[6]])}),
    ],
)
def test_a_missing_string_id_is_reported_as_the_string(client, options, inputs):
    with pytest.raises(embank.NotFound, match=r"^no row for the string id 'naïve': ") as caught:
        client.lookup([Feature("keyed", **options)], inputs)
    named = {"feature": "keyed", "table": "keyed", "string": "naïve"}
    assert caught.value.metadata == named | {"id": str(embank.hash_id("naïve"))}


def test_rows_names_a_string_only_if_it_is_the_missing_id(any_client):
    with pytest.raises(embank.NotFound, match=r"^no row for the string id '6'"):
        any_client.rows("keyed", ["42", "6"])
    with pytest.raises(embank.NotFound, match=r"^feature 'keyed': id 6 "):
        any_client.rows("keyed", ["42", 6])


def test_tables_describes_each_table(any_client):
    tables = any_client.tables(sample_ids=100)
    keyed, dense = tables["keyed"], tables["uint4"]
    assert (keyed.format, keyed.dim, keyed.rows, keyed.keyed) == ("fp32", 5, len(KEYS), True)
    assert (dense.format, dense.rows, dense.keyed) == ("uint4", len(ROWS), False)
    found = any_client.rows("keyed", keyed.sample_ids)
    assert sorted(found.tolist()) == sorted(ROWS[: len(KEYS)].tolist())


def test_a_client_reads_its_own_upserts(any_client):
    generation = any_client.tables()["written"].generation
    hashes = embank.Hashed([embank.hash_id("a"), 2**63])
    first = any_client.upsert({"written": (hashes, torch.tensor(ROWS[:2]).bfloat16())})
    second = any_client.upsert(
        {"written": (["a"], [ROWS[7].tolist()])},
        delete={"written": embank.Hashed([2**63])},
        if_generation={"written": generation},
        metadata={"run": "7"},
    )
    assert first < second == any_client.version
    assert_array_equal(any_client.rows("written", ["a", 2**63], missing="skip"), ROWS[[7]])
    assert_array_equal(any_client.rows("written", ["a", 2**63], version=first), ROWS[:2])
    with pytest.raises(embank.FailedPrecondition):
        any_client.upsert(delete={"written": ["a"]}, if_generation={"written": generation + 1})


def test_a_version_that_never_comes_fails_by_the_deadline(any_client):
    with pytest.raises((embank.Unavailable, embank.DeadlineExceeded)):
        any_client.rows("dense", [1], min_version=2**40, timeout_s=0.1)
    assert_array_equal(any_client.rows("dense", [1]), ROWS[[1]])


def test_a_client_never_asks_for_an_older_version_than_it_has_seen(connect):
    with serving(echo := Echo()) as address, connect(address) as client:
        for echo.version, options in [
            (5, {}),
            (3, {"version": 3}),
            (5, {"min_version": 2}),
            (9, {"min_version": 8}),
            (9, {}),
        ]:
            client.rows("t", [1], **options)
    asked = [(request.version, request.min_version) for request in echo.requests]
    assert asked == [(0, 0), (3, 0), (0, 5), (0, 8), (0, 9)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rows": {"written": np.ones((2, 5))}}, "must be a pair"),
        ({"rows": {"written": ([1.0], ROWS[:1])}}, "not float"),
        ({"rows": {"written": ([1, 2], [[1] * 5, [1]])}}, "vectors of table 'written'"),
        ({"delete": np.array([1, 2])}, "delete must be a dict"),
        ({"delete": {"written": [1]}, "if_generation": 0}, "if_generation must be a dict"),
        ({"delete": {"written": [1]}, "if_generation": {"writen": 1}}, "'writen'"),
        ({"delete": {"written": [1]}, "metadata": {"run": 7}}, "must be strings"),
    ],
)
def test_an_unclear_upsert_is_refused(client, arguments, cause):
    with pytest.raises(embank.InvalidRequest, match=cause):
        client.upsert(**arguments)

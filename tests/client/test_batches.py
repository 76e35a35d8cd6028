"""Every form of input gives the same request, as protobuf's own parser reads it."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from embank import Batch, Feature, InvalidRequest, hash_id
from embank.methods.table_calls import lookup
from embank.protobuf.wire import decode_tensor
from embank.transport.calls import Session
from embank.v1 import lookup_pb2, tensor_pb2

FEATURES = [Feature("a", weighted=True), Feature("user", shared=True), Feature("b")]
BAGS = {"b": [[6], [7]], "a": [[1, 2], []], "user": [[3, 4, 5]]}
WEIGHTS = {"a": [[0.5, 2], []]}
PLAIN, MATRIX = [Feature("a"), Feature("b")], np.eye(3, dtype=int)
SENT = 2, [1, 2, 3, 4, 5, 6, 7], [2, 0, 3, 1, 1], [0.5, 2]


@dataclass
class Keyed:
    """No more of a KeyedJaggedTensor than the SDK needs; the real one is in test_torchrec.py."""

    names: list
    ids: list
    sizes: list

    def keys(self):
        return self.names

    def values(self):
        return self.ids

    def lengths(self):
        return self.sizes


def request(features, inputs, **options):
    call = lookup(Session(), features, inputs, **options)
    return lookup_pb2.LookupRequest.FromString(call.request)


def sent(features, inputs, **options):
    message = request(features, inputs, **options)
    tensors = message.ids, message.lengths, message.weights
    return message.batch_size, *(decode_tensor(each, "tensor").tolist() for each in tensors)


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor])
def test_bags_of_any_kind_are_sent_in_the_order_of_the_features(convert):
    bags, weights = (
        {name: [convert(bag) for bag in each[name]] for name in each} for each in (BAGS, WEIGHTS)
    )
    assert sent(FEATURES, bags, weights=weights) == SENT
    assert sent(FEATURES, Batch(*map(convert, SENT[1:]))) == SENT


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_matrix_is_a_bag_per_row_whatever_its_strides(convert):
    ids, weights = convert([[1, 3], [2, 4]]).T, convert([[5.0, 7.0], [6.0, 8.0]]).T
    expected = 2, [1, 2, 3, 4], [2, 2], [5, 6, 7, 8]
    assert sent(FEATURES[:1], {"a": ids}, weights={"a": weights}) == expected


def test_strided_buffers_and_weights_with_gradients_are_sent_by_value():
    weights = torch.tensor([0.5, 9, 2, 9], dtype=torch.bfloat16, requires_grad=True)[::2]
    ids, lengths = (np.repeat(np.array(each, np.int32), 2)[::2] for each in SENT[1:3])
    assert sent(FEATURES, Batch(ids, lengths, weights)) == SENT


def test_bags_of_mixed_kinds_stay_exact():
    bags = [np.array([2**63 + 1], np.uint64), np.array([-5]), np.array([]), ["x"]]
    assert sent([Feature("b")], {"b": bags})[1] == [-(2**63) + 1, -5, hash_id("x")]


@pytest.mark.parametrize(
    "first",
    [
        [[2**63 + 1, 0], [2**64 - 1, 1]],
        ([2**63 + 1, 0], (-1, 1)),
        np.array([[2**63 + 1, 0], [2**64 - 1, 1]], np.uint64),
        np.array([[-(2**63) + 1, 0], [-1, 1]]),
        np.array([[-(2**63) + 1, -1], [0, 1]]).T,
        np.array([[-(2**63) + 1, 0], [-1, 1]], ">i8"),
    ],
)
@pytest.mark.parametrize("dtype", [None, np.int32])
def test_features_of_one_form_are_converted_together_and_stay_exact(first, dtype):
    others = {"user": [[7, 8, 9]], "b": [[3], [4]]}
    if isinstance(first, np.ndarray):
        others = {name: np.array(bags, dtype or first.dtype) for name, bags in others.items()}
    ids = [-(2**63) + 1, 0, -1, 1, 7, 8, 9, 3, 4]
    features = [Feature("a"), *FEATURES[1:]]
    message = request(features, others | {"a": first})
    assert decode_tensor(message.ids, "ids").astype(np.int64).tolist() == ids
    assert decode_tensor(message.lengths, "lengths").tolist() == [2, 2, 3, 1, 1]


def test_a_batch_may_be_empty():
    assert sent(FEATURES[1:], {"user": [[3]], "b": []}) == (0, [3], [1], [])
    assert sent(FEATURES[1:], {"user": np.array([[3]]), "b": MATRIX[:0]}) == (0, [3], [1], [])
    assert sent(PLAIN, {"a": MATRIX[:1], "b": np.empty((1, 0), int)}) == (1, [1, 0, 0], [3, 0], [])


def test_keys_may_come_in_any_order_and_with_others():
    keyed = Keyed(["b", "other", "a"], [6, 7, 9, 1, 2], [1, 1, 0, 1, 2, 0])
    assert sent([Feature("a"), Feature("b")], keyed) == (2, [1, 2, 6, 7], [2, 0, 1, 1], [])


def test_every_option_of_a_feature_is_sent():
    options = {"weighted": True, "shared": True, "max_length": 9, "quantized": True}
    feature = Feature(
        "f",
        "t",
        "padded",
        missing="fallback",
        fallback_id=2**64 - 1,
        keep="last",
        side="left",
        **options,
    )
    [message] = request([feature], Batch([], [0])).schema.features
    assert message == lookup_pb2.Feature(
        name="f",
        table="t",
        output=lookup_pb2.OUTPUT_PADDED,
        missing=lookup_pb2.MISSING_FALLBACK,
        fallback_id=-1,
        keep=tensor_pb2.KEEP_LAST,
        side=tensor_pb2.SIDE_LEFT,
        **options,
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "min"}, "output is 'min'; use one of sum, mean, "),
        ({"max_length": 0}, "max_length is 0"),
        ({"max_length": 2.5}, "max_length is 2.5"),
        ({"fallback_id": 1.0}, "not float"),
        ({"table": 3}, ""),
    ],
)
def test_a_bad_feature_is_refused_when_it_is_made(options, cause):
    with pytest.raises(InvalidRequest, match=f"feature 'f': .*{cause}"):
        Feature("f", **options)


@pytest.mark.parametrize(
    ("features", "inputs", "options", "cause"),
    [
        ([], {}, {}, "at least one feature"),
        (["a"], {"a": [[1]]}, {}, "a list of Feature"),
        ([Feature("a")] * 2, {"a": [[1]]}, {}, "two features are named 'a'"),
        (FEATURES, [[1]], {}, "not list"),
        (FEATURES, BAGS, {}, "'a' is weighted, but has no weights"),
        (FEATURES, BAGS, {"weights": {"a": [[1], [2]]}}, "the same bags as its ids"),
        (FEATURES, BAGS, {"weights": WEIGHTS | {"b": [[1], [1]]}}, "'b' has weights"),
        (FEATURES, BAGS, {"weights": {"a": [["1", "2"], []]}}, "must be numbers"),
        (FEATURES, BAGS | {"c": []}, {"weights": WEIGHTS}, "inputs for 'c'"),
        (FEATURES, BAGS | {"b": [[1]]}, {"weights": WEIGHTS}, "'b' has 1 bags, but 'a' has 2"),
        (FEATURES, BAGS | {"user": [[1], [2]]}, {"weights": WEIGHTS}, "takes one bag, not 2"),
        (FEATURES[1:], {"b": [[1]]}, {}, "no bags for feature 'user'"),
        (FEATURES[1:], {"user": [[1], [2]], "b": [[1]]}, {}, "takes one bag, not 2"),
        (PLAIN, {"a": [[1]], "b": [[1], [2], [3]]}, {}, "'b' has 3 bags, but 'a' has 1"),
        (PLAIN, {"a": MATRIX[:1], "b": MATRIX}, {}, "'b' has 3 bags, but 'a' has 1"),
        (PLAIN, {"a": MATRIX, "b": MATRIX, "c": MATRIX}, {}, "inputs for 'c'"),
        (PLAIN, {"a": MATRIX, "b": MATRIX > 0}, {}, "'b' must be integers or strings, not bool"),
        (PLAIN, {"a": MATRIX, "b": MATRIX / 1}, {}, "'b' must be integers or strings, not float"),
        (PLAIN, {"a": MATRIX, "b": np.ma.array(MATRIX, mask=MATRIX)}, {}, "masked"),
        (PLAIN, {"a": [range(2, 9)], "b": [[True]]}, {}, "'b' must be .* not bool"),
        (PLAIN, {"a": [[5] * 9], "b": [[False]]}, {}, "'b' must be .* not bool"),
        (PLAIN, {"a": [[5] * 9], "b": [[np.True_]]}, {}, "'b' must be .* not bool"),
        (PLAIN, {"a": [[5]], "b": [[2**64]]}, {}, "'b': 18446744073709551616 does not fit"),
        (PLAIN, {"a": [[5]], "b": [{1: 2}]}, {}, "in place of a bag"),
        (FEATURES[2:], {"b": [1, 2]}, {}, "must be a list of bags"),
        (FEATURES[2:], {"b": np.array([1, 2])}, {}, "must be a list of bags"),
        (FEATURES[2:], {"b": ["ab", "cd"]}, {}, "found 'ab' in place of a bag"),
        (FEATURES[2:], {"b": [[1], None]}, {}, "found None in place of a bag"),
        (FEATURES[2:], {"b": [[1.0]]}, {}, "feature 'b' must be integers or strings"),
        (FEATURES[2:], {"b": [np.ones(1)]}, {}, "feature 'b' must be integers or strings"),
        (FEATURES, Batch([], [0] * 4), {}, "lengths has 4 entries"),
        (FEATURES, Batch([1], [1.0]), {}, "lengths must be integers"),
        (FEATURES, Batch([], [0]), {"weights": WEIGHTS}, "holds its own"),
        (FEATURES[2:], Keyed(["a", "b"], [], [2, -2]), {}, "must not be negative"),
        (FEATURES[2:], Keyed(["a", "b"], [1, 2, 3], [1, 1]), {}, "add up to the 3 ids"),
        (FEATURES[2:], Keyed(["a", "b"], [1], [1, 0, 0]), {}, "do not divide"),
        (FEATURES, Batch([], [0]), {"dtype": "int8"}, "use one of fp32, fp16, bf16"),
        (FEATURES, Batch([], [0]), {"version": 0}, "version is 0"),
        (FEATURES, Batch([], [0]), {"min_version": -1}, "min_version is -1"),
        (FEATURES, Batch([], [0]), {"version": 1, "min_version": 1}, "not both"),
        (FEATURES, Batch([], [0]), {"timeout_s": float("nan")}, "timeout_s is nan"),
        (FEATURES, Batch([], [0]), {"headers": {"a b": "c"}}, "header 'a b'"),
    ],
)
def test_unclear_input_is_refused_with_its_cause(features, inputs, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        request(features, inputs, **options)


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="'timeout'"):
        request(FEATURES, Batch([], [0]), timeout=1)

"""Replies in 8 bits have the bytes that Convert makes of the same lookup's fp32 values."""

import dataclasses

import numpy as np
import pytest

from embank import Client, Feature, InvalidRequest
from embank.inputs.arrays import CODE_DTYPES
from tests.server.rpc import model


def assert_same_codes(ours, theirs):
    assert (ours.format, ours.dim, ours.seed) == (theirs.format, theirs.dim, theirs.seed)
    for part in "codes", "scales", "biases":
        one, other = getattr(ours, part), getattr(theirs, part)
        assert (one is None) == (other is None), part
        if one is not None:
            assert (one.shape, one.tobytes()) == (other.shape, other.tobytes()), part


def check_against_convert(client, features, bags, weights, dtype, **rounding):
    exact = client.lookup(features, bags, weights=weights)
    coded = client.lookup(features, bags, weights=weights, dtype=dtype, **rounding)
    for feature in features:
        values = exact[feature.name]
        if feature.quantized:  # It keeps its table's own codes.
            assert_same_codes(coded[feature.name], values)
        else:
            assert_same_codes(coded[feature.name], client.convert(values, dtype, **rounding))
    assert (coded.missing_counts, coded.lengths.keys()) == (
        exact.missing_counts,
        exact.lengths.keys(),
    )
    assert all(coded.lengths[name].tolist() == own.tolist() for name, own in exact.lengths.items())
    return coded


@pytest.mark.parametrize("dtype", CODE_DTYPES)
@pytest.mark.parametrize("stream", [False, True])
def test_random_lookups(server, dtype, stream):
    rng = np.random.default_rng(len(dtype) + stream)
    with Client(server.address, stream=stream, timeout_s=60) as client:
        for number in range(20):
            features = model.random_features(rng)
            rounding = {"rounding": "stochastic", "seed": 2**64 - number} if number % 2 else {}
            check_against_convert(
                client, features, *model.random_bags(rng, features), dtype, **rounding
            )


@pytest.mark.parametrize("dtype", CODE_DTYPES)
def test_more_rows_than_are_coded_at_once(client, dtype):
    rng, ids = np.random.default_rng(0), model.TABLES["keyed/uint4"].ids
    outputs = {"sum": {}, "max": {}, "jagged": {}, "padded": {"max_length": 70, "side": "left"}}
    features = [Feature(name, "keyed/uint4", name, **options) for name, options in outputs.items()]
    bags = [[ids[i] for i in rng.integers(len(ids), size=n)] for n in rng.integers(0, 90, 41)]
    inputs = dict.fromkeys(outputs, bags)
    check_against_convert(client, features, inputs, None, dtype, rounding="stochastic", seed=0)


def test_the_whole_pooled_tensor_decodes_in_one_call(client):
    features = [Feature("fp32"), Feature("uint8"), Feature("uint2", output="mean")]
    reply = client.lookup(features, {each.name: [[1, 2], [3]] for each in features}, dtype="uint8")
    expected = np.concatenate([reply[each.name].dequantize() for each in features], axis=1)
    np.testing.assert_array_equal(reply.pooled.dequantize(), expected)
    np.testing.assert_array_equal(reply.pooled.to_torch("cpu").numpy(), expected)
    with pytest.raises(InvalidRequest, match="several features"):
        client.convert(reply.pooled)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "uint8", "uint4", "uint2", "bf16"])
def test_torch_decodes_as_numpy_does(client, format):
    codes = client.convert(np.random.default_rng(0).normal(size=(2, 3, 7)), format)
    np.testing.assert_array_equal(codes.to_torch("cpu").numpy(), codes.dequantize())


def test_a_seed_is_drawn_if_none_is_given_and_repeats_the_codes(client):
    options = {"dtype": "fp8_e5m2", "rounding": "stochastic"}
    first = client.rows("uint8", range(9), **options)
    assert_same_codes(client.rows("uint8", range(9), seed=first.seed, **options), first)
    assert client.rows("uint8", range(9), **options).codes.tobytes() != first.codes.tobytes()


def test_what_has_no_codes_is_refused(client):
    heavy = Feature("heavy", "fp32", weighted=True)
    features, weights = [Feature("fp16"), heavy], {"heavy": [[3e38] * 50]}
    with pytest.raises(InvalidRequest, match=r"feature 'heavy'.*overflow fp32"):
        client.lookup(
            features, {"fp16": [[1]], "heavy": [[1] * 50]}, weights=weights, dtype="uint8"
        )
    with pytest.raises(InvalidRequest, match="applies to the dtypes of 8 bits, not to float16"):
        client.rows("fp32", [1], dtype="fp16", rounding="stochastic")
    with pytest.raises(InvalidRequest, match="seed 3 applies to stochastic rounding"):
        client.rows("fp32", [1], dtype="uint8", seed=3)
    light = dataclasses.replace(heavy, weighted=False)
    assert client.lookup([light], {"heavy": [[1]]}, dtype="uint8")["heavy"].dim == 4

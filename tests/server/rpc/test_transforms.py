from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from embank import InvalidRequest
from embank.protobuf.wire import DTYPES, decode_tensor, encode_tensor
from embank.v1 import transform_pb2 as pb
from embank.v1.tensor_pb2 import Tensor
from embank_kernels import reference
from embank_kernels.formats import FORMATS
from embank_server.engine.transforms import Result, Transform
from embank_server.rpc.transforms import Job
from harness.raw import failure

X = np.random.default_rng(0).standard_normal((2, 3, 7), np.float32)
ROUNDED = [name for name, format in FORMATS.items() if format.kind != "plain"]


def through_rows(values, format, seed=None):
    rows = torch.from_numpy(values.astype(np.float32).reshape(-1, values.shape[-1]))
    packed = reference.quantize_rows(rows, format, seed)
    return reference.dequantize_rows(packed, format, rows.shape[1]).numpy().reshape(values.shape)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_convert_gives_the_reference_values_both_ways(client, format, dtype):
    values = X.astype(FORMATS[dtype].dtype)
    quantized = client.convert(values, format)
    np.testing.assert_array_equal(quantized.dequantize(), through_rows(values, format))
    back = client.convert(quantized, dtype)
    assert back.tobytes() == through_rows(values, format).astype(values.dtype).tobytes()


@pytest.mark.parametrize("format", ROUNDED)
def test_a_drawn_seed_is_returned_and_repeats_the_result(client, format):
    first, second = (client.convert(X, format, rounding="stochastic") for _ in range(2))
    assert first.seed != second.seed
    np.testing.assert_array_equal(first.dequantize(), through_rows(X, format, first.seed))


@pytest.mark.parametrize(
    ("scaling", "axes"), [("row", (2,)), ("column", (0, 1)), ("tensor", (0, 1, 2))]
)
def test_fp8_scales_broadcast_and_can_be_given_back(client, scaling, axes):
    quantized = client.convert(X, "fp8_e4m3", scaling=scaling)
    np.testing.assert_array_equal(
        quantized.scales, np.abs(X).max(axes, keepdims=True) / np.float32(448)
    )
    again = client.convert(X, "fp8_e4m3", scale=quantized.scales)
    assert again.codes.tobytes() == quantized.codes.tobytes()
    np.testing.assert_array_equal(client.convert(quantized, "fp32"), quantized.dequantize())


def test_fp8_saturates_at_a_given_scale_or_bound(client):
    values = np.array([465.0, -1e9, 2.0], np.float32)
    for options in {"scale": 1.0}, {"max_abs": 448.0}:
        assert client.convert(values, "fp8_e4m3", **options).dequantize().tolist() == [448, -448, 2]


@pytest.mark.parametrize("format", FORMATS)
def test_no_rows_convert_to_no_rows(client, format):
    assert client.convert(client.convert(X[:0], format), "fp32").shape == (0, 3, 7)


@pytest.mark.parametrize(("format", "seed"), [("uint8", None), ("uint4", 7), ("fp16", None)])
def test_a_large_conversion_is_right(client, format, seed):
    values = np.random.default_rng(1).standard_normal((161, 8192), np.float32).T
    rounding = None if seed is None else "stochastic"
    back = client.convert(client.convert(values, format, rounding=rounding, seed=seed), "fp32")
    np.testing.assert_array_equal(back, through_rows(values, format, seed))
    values[8000, 3] = np.nan
    with pytest.raises(InvalidRequest, match="row 8000 "):
        client.convert(values, format)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_rebatch_and_pad_take_every_dtype(client, dtype):
    values = (np.arange(12).reshape(6, 2) % (2 if dtype.kind == "b" else 7)).astype(dtype)
    moved, lengths = client.rebatch(values, [1, 2, 0, 1, 1, 1], [1, 2])
    assert moved.tobytes() == values[[0, 3, 1, 2, 4, 5]].tobytes()
    assert lengths.tolist() == [1, 0, 1, 2, 1, 1]
    moved, lengths = client.rebatch(values[:4], [1, 2, 0, 1], [1, 2], broadcast=True)
    assert moved.tobytes() == values[[0, 1, 2, 3, 3]].tobytes()
    assert lengths.tolist() == [1, 0, 0, 2, 1, 1]
    padded = client.pad(values, [1, 5], 2, pad_value=1, keep="last", side="left")
    assert padded.dtype == dtype
    assert padded.tolist() == [[[1, 1], values[0].tolist()], values[4:].tolist()]


def test_a_typed_pad_value_takes_the_dtype_of_the_values(stub):
    values = encode_tensor(np.ones(1, ml_dtypes.bfloat16))
    request = pb.PadRequest(
        values=values, lengths={"ints": [1]}, max_length=2, pad_value={"floats": [-2]}
    )
    assert decode_tensor(stub.Pad(request).values, "values").tolist() == [[1, -2]]


def test_the_kernels_write_into_the_very_bytes_that_are_sent():
    written_at = []
    result = Result((1000,), np.dtype(np.uint8), 1000)
    transform = Transform((result,), lambda gap: written_at.append(gap.ctypes.data))
    reply = Job(transform, (b"head", result)).run()
    assert written_at == [np.frombuffer(reply, np.uint8).ctypes.data + 4]


def quantize(format="ROW_FORMAT_UINT8", values=X, **fields):
    return "Convert", pb.ConvertRequest(
        quantize={"values": encode_tensor(values), "format": format, **fields}
    )


def dequantize(**changes):
    one = Tensor(floats=[1])
    codes = encode_tensor(np.zeros((2, 3), np.uint8))
    fields = {"format": "ROW_FORMAT_UINT8", "dim": 3, "codes": codes, "scales": one, "biases": one}
    return "Convert", pb.ConvertRequest(dequantize={"quantized": fields | changes})


def pad(lengths, **fields):
    return "Pad", pb.PadRequest(values={"ints": [1, 2]}, lengths={"ints": lengths}, **fields)


def rebatch(lengths, **fields):
    return "Rebatch", pb.RebatchRequest(
        values={"ints": [1, 2]}, lengths={"ints": lengths}, **fields
    )


FP8 = "ROW_FORMAT_FP8_E4M3"
INVALID = {
    "neither quantize nor dequantize": ("Convert", pb.ConvertRequest()),
    "format is required": quantize(0),
    "values has dtype int64": quantize(values=np.arange(3)),
    "last axis must be at least 1": quantize(values=X[..., :0]),
    "row 1": quantize(values=np.array([[1], [np.inf]], np.float32)),
    "seed 3 applies to stochastic": quantize(seed=3),
    "fp16": quantize("ROW_FORMAT_FP16", rounding="ROUNDING_STOCHASTIC"),
    "scaling column does not apply to uint8": quantize(scaling="SCALING_COLUMN"),
    "apply to FP8 only": quantize(max_abs=1),
    "when a scale is given": quantize(FP8, scale={"floats": [1]}, scaling="SCALING_ROW"),
    "scale has shape [2]": quantize(FP8, scale={"floats": [1, 1]}),
    "positive": quantize(FP8, scale={"floats": [0]}),
    "max_abs": quantize(FP8, max_abs=-1),
    "not uint8 of dim 4": dequantize(dim=4),
    "uint8 needs biases": dequantize(biases=None),
    "scales holds nan": dequantize(scales={"floats": [np.nan]}),
    "only FP8 allows": dequantize(scales={"floats": [1, 1, 1], "shape": [1, 3]}),
    "-2": pad([4, -2], max_length=1),
    "add up to 1": pad([1], max_length=1),
    "pad_value has 2 elements": pad([2], max_length=1, pad_value={"ints": [0, 0]}),
    "3 lengths": rebatch([1, 1, 0], batch_sizes=[2]),
}


@pytest.mark.parametrize("cause", INVALID)
def test_a_malformed_transform_is_told_the_cause(stub, cause):
    rpc, request = INVALID[cause]
    refused = failure(getattr(stub, rpc), request)
    assert refused.code == "INVALID_ARGUMENT"
    assert cause in refused.message


@pytest.mark.parametrize(
    ("rpc", "tiny"),
    [pad([2], max_length=2**32 - 1), rebatch([2], batch_sizes=[2**32 - 1], broadcast=True)],
)
def test_a_tiny_request_for_a_huge_reply_is_refused(stub, rpc, tiny):
    refused = failure(getattr(stub, rpc), tiny)
    assert (refused.reason, refused.metadata) == ("TOO_LARGE", {"limit": "max_reply_bytes"})


@pytest.mark.parametrize(("format", "value"), [("uint8", -7e4), ("fp8_e4m3", 7e4)])
def test_decoding_past_fp16_is_refused_by_the_server_and_the_sdk(client, format, value):
    codes = client.convert(np.array([[1, value]], np.float32), format)
    for decode in partial(client.convert, codes), codes.dequantize:
        assert float(decode("bf16")[0, 1]) == pytest.approx(value, rel=0.01)
        with pytest.raises(InvalidRequest, match="65,504"):
            decode("fp16")

"""The calls that work on the caller's own tensors. Each becomes a method of both clients."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.arrays import VALUE_DTYPES, as_array, as_lengths, as_values
from embank.inputs.features import KEEPS, SIDES, Keep, Side
from embank.inputs.ids import as_id, as_ids
from embank.inputs.options import choose, unsigned
from embank.protobuf import pieces
from embank.protobuf.fields import read_fields, read_tensor
from embank.protobuf.wire import FORMAT_NUMBERS, dtype_number, encode_tensor
from embank.results.quantized import Quantized, read_quantized
from embank.transport.calls import Call, CallOptions, Session
from embank.v1 import tensor_pb2
from embank.v1 import transform_pb2 as pb

ROUNDINGS = {"nearest": tensor_pb2.ROUNDING_NEAREST, "stochastic": tensor_pb2.ROUNDING_STOCHASTIC}
SCALINGS = {"row": pb.SCALING_ROW, "column": pb.SCALING_COLUMN, "tensor": pb.SCALING_TENSOR}


def convert(
    self: Session,
    values: Any,
    format: str = "fp32",
    *,
    rounding: Literal["nearest", "stochastic"] | None = None,
    seed: int | None = None,
    scaling: Literal["row", "column", "tensor"] | None = None,
    scale: Any = None,
    max_abs: float | None = None,
    **options: Unpack[CallOptions],
) -> Call[Any]:
    """Turns values [..., dim] into a `Quantized`, or a `Quantized` into an array.

    Args:
        format: Any row format for values; "fp32", "fp16" or "bf16" for a `Quantized`.
        rounding: "nearest" by default.
        seed: Of stochastic rounding. Without one the server draws one, and the result has it.
        scaling: Which values share a scale; "row" by default. The others are for FP8.
        scale: FP8 only: one scale to use, or scales shaped to broadcast.
        max_abs: FP8 only: a computed scale covers at most this, and larger values saturate.
    """
    if isinstance(values, Quantized):
        if any(option is not None for option in (rounding, seed, scaling, scale, max_abs)):
            raise InvalidRequest(
                "rounding, seed, scaling, scale and max_abs do not apply to dequantizing"
            )
        dtype = choose("format", format, VALUE_DTYPES)
        rest = pb.Dequantize(dtype=dtype).SerializeToString()
        request = pieces.nested(pb.ConvertRequest.DEQUANTIZE_FIELD_NUMBER, *_codes(values), rest)
    else:
        tensor = pieces.tensor(
            pb.Quantize.VALUES_FIELD_NUMBER, _sendable(as_values(values, "values"))
        )
        rest = pb.Quantize(
            format=choose("format", format, FORMAT_NUMBERS),
            rounding=None if rounding is None else choose("rounding", rounding, ROUNDINGS),
            seed=None if seed is None else unsigned("seed", seed),
            scaling=None if scaling is None else choose("scaling", scaling, SCALINGS),
            scale=None if scale is None else encode_tensor(_fp32(scale, "scale")),
            max_abs=max_abs,
        ).SerializeToString()
        request = pieces.nested(pb.ConvertRequest.QUANTIZE_FIELD_NUMBER, *tensor, rest)
    return Call(self, "Convert", b"".join(request), _read_converted, options)


def rebatch(
    self: Session,
    values: Any,
    lengths: Any,
    batch_sizes: Sequence[int],
    *,
    broadcast: bool = False,
    **options: Unpack[CallOptions],
) -> Call[tuple[NDArray[Any], NDArray[Any]]]:
    """Reorders bags from [request][feature][sample] to [feature][sample]: (values, lengths).

    Args:
        values: [n] or [n, width], of any dtype.
        batch_sizes: The number of samples in each request.
        broadcast: A request has one bag per feature, which is repeated for each of its samples.
    """
    sizes = as_lengths(batch_sizes, "batch_sizes").tolist()
    request = pb.RebatchRequest(
        batch_sizes=[unsigned("a batch size", size, bits=32) for size in sizes],
        broadcast=broadcast,
    )

    def decode(message: memoryview) -> tuple[NDArray[Any], NDArray[Any]]:
        fields = read_fields(message)
        return (
            read_tensor(fields[pb.RebatchResponse.VALUES_FIELD_NUMBER][-1]),
            read_tensor(fields[pb.RebatchResponse.LENGTHS_FIELD_NUMBER][-1]),
        )

    return Call(
        self, "Rebatch", _with_bags(request, _sendable(_entries(values)), lengths), decode, options
    )


def pad(
    self: Session,
    values: Any,
    lengths: Any,
    max_length: int,
    *,
    pad_value: float = 0,
    keep: Keep = "first",
    side: Side = "right",
    **options: Unpack[CallOptions],
) -> Call[NDArray[Any]]:
    """Cuts or fills every bag to one length: [bags, max_length] or [bags, max_length, width].

    Args:
        values: [n] or [n, width], of any dtype.
        keep: Which end of a longer bag is kept.
        side: Where a shorter bag is filled with `pad_value`.
    """
    entries = _sendable(_entries(values))
    request = pb.PadRequest(
        max_length=unsigned("max_length", max_length, bits=32),
        pad_value=encode_tensor(_pad_element(pad_value, entries.dtype)),
        keep=choose("keep", keep, KEEPS),
        side=choose("side", side, SIDES),
    )

    def decode(message: memoryview) -> NDArray[Any]:
        return read_tensor(read_fields(message)[pb.PadResponse.VALUES_FIELD_NUMBER][-1])

    return Call(self, "Pad", _with_bags(request, entries, lengths), decode, options)


def _read_converted(message: memoryview) -> Quantized | NDArray[Any]:
    fields = read_fields(message)
    if pb.ConvertResponse.VALUES_FIELD_NUMBER in fields:
        return read_tensor(fields[pb.ConvertResponse.VALUES_FIELD_NUMBER][-1])
    seed = fields.get(pb.ConvertResponse.SEED_FIELD_NUMBER, [None])[-1]
    return read_quantized(fields[pb.ConvertResponse.QUANTIZED_FIELD_NUMBER][-1], seed)


def _with_bags(
    request: pb.RebatchRequest | pb.PadRequest, entries: NDArray[Any], lengths: Any
) -> bytes:
    bags = pieces.tensor(request.VALUES_FIELD_NUMBER, entries)
    bags += pieces.tensor(request.LENGTHS_FIELD_NUMBER, _sendable(as_lengths(lengths)))
    return b"".join([*bags, request.SerializeToString()])


def _codes(quantized: Quantized) -> pieces.Pieces:
    choose("format", quantized.format, FORMAT_NUMBERS)
    if quantized.widths is not None:
        raise InvalidRequest("these codes are of several features; convert each by itself")
    parts = [
        _sendable(as_array(quantized.codes, "codes")),
        None if quantized.scales is None else _fp32(quantized.scales, "scales"),
        None if quantized.biases is None else _fp32(quantized.biases, "biases"),
    ]
    dim = unsigned("dim", quantized.dim, bits=32)
    return pieces.quantized(pb.Dequantize.QUANTIZED_FIELD_NUMBER, quantized.format, dim, parts)


def _fp32(values: Any, what: str) -> NDArray[np.float32]:
    return np.ascontiguousarray(as_values(values, what), np.float32)


def _sendable(array: NDArray[Any]) -> NDArray[Any]:
    try:
        dtype_number(array.dtype)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return np.ascontiguousarray(array)


def _entries(values: Any) -> NDArray[Any]:
    """Arrays keep their dtype. A list becomes int64 if it holds integers, and otherwise fp32."""
    array = as_array(values, "values")
    if not isinstance(values, list | tuple) or array.dtype.kind not in "fO":
        return array
    leaves = np.array(values, object).reshape(-1).tolist()
    if all(isinstance(leaf, Integral) for leaf in leaves):
        return as_ids(leaves, "values").reshape(array.shape)
    return as_values(array, "values")


def _pad_element(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if dtype.kind not in "iub":
            element = np.array([float(value)]).astype(dtype)
            fits = np.isfinite(element[0]) or str(float(element[0])) == str(float(value))
        elif fits := float(value).is_integer():
            bits = np.array([as_id(int(value), "pad_value")])
            element = bits.astype(dtype)
            fits = element.astype(np.int64) == bits
    if not fits:
        raise InvalidRequest(f"pad_value is {value}, which does not fit {dtype}")
    return element

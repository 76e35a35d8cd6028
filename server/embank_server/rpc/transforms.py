"""The Convert, Rebatch and Pad RPCs."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from embank.v1 import transform_pb2 as pb
from embank.wire import DTYPE_NUMBERS, FORMAT_NAMES
from embank_kernels.backend import Scaling
from embank_kernels.formats import FORMATS, RowFormat
from embank_server.engine import transforms
from embank_server.engine.devices.device import Device
from embank_server.engine.transforms import Array, Transform
from embank_server.errors import invalid
from embank_server.rpc import decoding, pieces
from embank_server.rpc.calls import Call, outcome
from embank_server.rpc.decoding import FP32_ONLY, LENGTH_DTYPES, VALUE_DTYPES, array, choice, vector
from embank_server.rpc.field_count import parsed_bytes
from embank_server.rpc.hosting.methods import REQUEST_TYPES
from embank_server.rpc.pieces import Pieces

Result = TypeVar("Result")
Decoded = tuple[Transform, Callable[[Sequence[Array]], Pieces]]  # And how to encode its result.

_INLINE_BYTES = 1 << 18
_SCALINGS: dict[int, Scaling] = {0: "row", 1: "row", 2: "column", 3: "tensor"}
_STOCHASTIC = {0: False, 1: False, 2: True}


class Transforms:
    """Answers the three RPCs. Large requests get threads of their own, so lookups do not wait."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._threads = ThreadPoolExecutor(device.concurrency, "embank-transform")

    async def answer(self, rpc: str, call: Call) -> bytes:
        decode, request = DECODERS[rpc], call.body
        call.charge(parsed_bytes(request, REQUEST_TYPES[rpc], call.calls.limits))
        is_small = len(request) <= _INLINE_BYTES
        transform, encode = await self._do(lambda: decode(bytes(request)), is_small)
        call.reserve_reply(transform.result_bytes)
        small = len(request) + transform.result_bytes <= _INLINE_BYTES
        small &= self._device.name == "cpu"
        return await self._do(lambda: b"".join(encode(transform.run(self._device))), small)

    async def _do(self, work: Callable[[], Result], inline: bool) -> Result:
        try:
            return work() if inline else await outcome(self._threads.submit(work))
        except ValueError as error:
            raise invalid(str(error)) from None


def decode_convert(data: bytes) -> Decoded:
    request = pb.ConvertRequest.FromString(data)
    if request.HasField("quantize"):
        return _quantize(request.quantize)
    if request.HasField("dequantize"):
        return _dequantize(request.dequantize)
    raise invalid("the request sets neither quantize nor dequantize")


def decode_rebatch(data: bytes) -> Decoded:
    request = pb.RebatchRequest.FromString(data)
    values = array(request.values, "values")
    lengths = vector(request.lengths, "lengths", LENGTH_DTYPES)

    def encode(results: Sequence[Array]) -> Pieces:
        return [
            *pieces.tensor(pb.RebatchResponse.VALUES_FIELD_NUMBER, results[0]),
            *pieces.tensor(pb.RebatchResponse.LENGTHS_FIELD_NUMBER, results[1]),
        ]

    return transforms.rebatch(values, lengths, list(request.batch_sizes), request.broadcast), encode


def decode_pad(data: bytes) -> Decoded:
    request = pb.PadRequest.FromString(data)
    values = array(request.values, "values")
    pad_value = np.zeros(1, values.dtype)
    if request.HasField("pad_value"):
        if not request.pad_value.data:  # A typed number takes the dtype of the values.
            request.pad_value.dtype = request.pad_value.dtype or DTYPE_NUMBERS[values.dtype]
        pad_value = array(request.pad_value, "pad_value", [DTYPE_NUMBERS[values.dtype]])
        if pad_value.size != 1:
            raise invalid(f"pad_value has {pad_value.size} elements, and must have one")
    keep = choice(decoding.KEEPS, request.keep, "keep")
    side = choice(decoding.SIDES, request.side, "side")
    transform = transforms.pad(
        values,
        vector(request.lengths, "lengths", LENGTH_DTYPES),
        request.max_length,
        pad_value.tobytes(),
        keep or "first",
        side or "right",
    )
    return transform, lambda results: pieces.tensor(pb.PadResponse.VALUES_FIELD_NUMBER, results[0])


def _quantize(request: pb.Quantize) -> Decoded:
    values, format = array(request.values, "values", VALUE_DTYPES), _format(request.format)
    seed = request.seed if request.HasField("seed") else None
    if not choice(_STOCHASTIC, request.rounding, "rounding"):
        if seed is not None:
            raise invalid(f"seed {seed} applies to stochastic rounding only")
    elif seed is None:
        seed = secrets.randbits(64)
    scaling = choice(_SCALINGS, request.scaling, "scaling")
    scale = array(request.scale, "scale", FP32_ONLY) if request.HasField("scale") else None
    max_abs = request.max_abs if request.HasField("max_abs") else None
    if format.kind == "fp8":
        if scale is not None and request.scaling:
            raise invalid(f"scaling {scaling} does not apply when a scale is given")
        transform = transforms.to_fp8(values, format, scaling, scale, max_abs, seed)
    elif scale is not None or max_abs is not None:
        raise invalid(f"scale and max_abs apply to FP8 only, not to {format.name}")
    elif scaling != "row" or (request.scaling and format.kind == "plain"):
        raise invalid(f"scaling {scaling} does not apply to {format.name}")
    else:
        transform = transforms.quantize(values, format, seed)

    def encode(results: Sequence[Array]) -> Pieces:
        field = pb.ConvertResponse.QUANTIZED_FIELD_NUMBER
        quantized = pieces.quantized(field, format.name, values.shape[-1], results)
        return [*quantized, pb.ConvertResponse(seed=seed).SerializeToString()]

    return transform, encode


def _dequantize(request: pb.Dequantize) -> Decoded:
    quantized = request.quantized
    format = _format(quantized.format)
    codes = array(quantized.codes, "codes", [DTYPE_NUMBERS[np.dtype(format.dtype)]])
    header = []
    for position, name in enumerate(["scales", "biases"]):
        needed = position < format.header_values
        if quantized.HasField(name) != needed:
            raise invalid(f"{format.name} {'needs' if needed else 'has no'} {name}")
        if needed:
            header.append(array(getattr(quantized, name), name, FP32_ONLY))
    dtype = decoding.value_dtype(request.dtype)
    transform = transforms.dequantize(format, quantized.dim, codes, header, dtype)
    field = pb.ConvertResponse.VALUES_FIELD_NUMBER
    return transform, lambda results: pieces.tensor(field, results[0])


def _format(number: int) -> RowFormat:
    if not number:
        raise invalid(f"format is required; use one of {', '.join(FORMATS)}")
    return FORMATS[choice(FORMAT_NAMES, number, "format")]


DECODERS = {"Convert": decode_convert, "Rebatch": decode_rebatch, "Pad": decode_pad}

"""The Convert, Rebatch and Pad RPCs."""

import functools
import io
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from embank.protobuf import pieces
from embank.protobuf.fields import field_numbers, integer_field
from embank.protobuf.pieces import Pieces
from embank.protobuf.wire import DTYPE_NUMBERS, FORMAT_NAMES
from embank.v1 import transform_pb2 as pb
from embank_kernels.backend import Scaling
from embank_kernels.cpu.arrays import DTYPES
from embank_kernels.formats import FORMATS, RowFormat
from embank_server.engine import transforms
from embank_server.engine.transforms import Transform
from embank_server.errors import invalid
from embank_server.rpc import decoding
from embank_server.rpc.calls import Call, outcome
from embank_server.rpc.decoding import FP32_ONLY, LENGTH_DTYPES, VALUE_DTYPES, choice
from embank_server.rpc.field_count import parsed_bytes
from embank_server.rpc.hosting.methods import REQUEST_TYPES
from embank_server.rpc.in_place import Request
from embank_server.transport.interface import Bytes

# Up to this size, handing the work to another thread costs more than doing it.
_INLINE_BYTES = 1 << 18
_SCALINGS: dict[int, Scaling] = {0: "row", 1: "row", 2: "column", 3: "tensor"}
_STOCHASTIC = {0: False, 1: False, 2: True}
_QUANTIZED, _SEED = field_numbers(pb.ConvertResponse, "quantized", "seed")
# Callers send the same few shapes again and again.
_tensor, _quantized = functools.lru_cache(pieces.tensor), functools.lru_cache(pieces.quantized)


class Job(NamedTuple):
    """A transform, and the reply that has a gap for each of its results."""

    transform: Transform
    reply: Pieces

    @property
    def result_bytes(self) -> int:
        return sum([result.nbytes for result in self.transform.results])

    def run(self) -> bytes:
        # Python's one way to make bytes in place: once no view is left, `getvalue` copies nothing.
        message = io.BytesIO(bytes(pieces.size_of(self.reply)))
        memory, gaps, at = message.getbuffer(), [], 0
        for piece in self.reply:
            if isinstance(piece, bytes):
                memory[at : at + len(piece)] = piece
                at += len(piece)
            else:
                gaps.append(np.ndarray(piece.shape, piece.dtype, memory, at))
                at += piece.nbytes
        self.transform.write(*gaps)
        del memory, gaps
        return message.getvalue()


class Transforms:
    """Answers the three RPCs: small requests at once, and `threads` large ones side by side."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "embank-transform")

    async def answer(self, rpc: str, call: Call) -> bytes:
        try:
            if len(call.body) > _INLINE_BYTES:
                return await outcome(self._threads.submit(lambda: _admit(rpc, call).run()))
            job = _admit(rpc, call)
            if len(call.body) + call.reply_bytes > _INLINE_BYTES:
                return await outcome(self._threads.submit(job.run))
            return job.run()
        except ValueError as error:
            raise invalid(str(error)) from None


def _admit(rpc: str, call: Call) -> Job:
    def charge(parsed: Bytes) -> None:
        if size_bytes := parsed_bytes(parsed, REQUEST_TYPES[rpc], call.calls.limits):
            call.charge(size_bytes)

    job = DECODERS[rpc](Request(call.body, REQUEST_TYPES[rpc], charge))
    call.reserve_reply(job.result_bytes)
    return job


def _convert(request: Request) -> Job:
    if request.message.HasField("quantize"):
        return _quantize(request)
    if request.message.HasField("dequantize"):
        return _dequantize(request)
    raise invalid("the request sets neither quantize nor dequantize")


def _rebatch(request: Request) -> Job:
    fields: pb.RebatchRequest = request.message
    transform = transforms.rebatch(
        request.array(fields.values, "values"),
        request.array(fields.lengths, "lengths", LENGTH_DTYPES),
        fields.batch_sizes[:],
        fields.broadcast,
    )
    values, lengths = transform.results
    reply = _tensor(pb.RebatchResponse.VALUES_FIELD_NUMBER, values)
    return Job(transform, reply + _tensor(pb.RebatchResponse.LENGTHS_FIELD_NUMBER, lengths))


def _pad(request: Request) -> Job:
    fields: pb.PadRequest = request.message
    values = request.array(fields.values, "values")
    pad_bytes = bytes(values.itemsize)
    if fields.HasField("pad_value"):
        if not fields.pad_value.data:  # A typed number takes the dtype of the values.
            fields.pad_value.dtype = fields.pad_value.dtype or DTYPE_NUMBERS[values.dtype]
        pad_value = request.array(fields.pad_value, "pad_value", [DTYPE_NUMBERS[values.dtype]])
        if pad_value.size != 1:
            raise invalid(f"pad_value has {pad_value.size} elements, and must have one")
        pad_bytes = pad_value.tobytes()
    keep = choice(decoding.KEEPS, fields.keep, "keep") or "first"
    side = choice(decoding.SIDES, fields.side, "side") or "right"
    lengths = request.array(fields.lengths, "lengths", LENGTH_DTYPES)
    transform = transforms.pad(values, lengths, fields.max_length, pad_bytes, keep, side)
    return Job(transform, _tensor(pb.PadResponse.VALUES_FIELD_NUMBER, *transform.results))


def _quantize(request: Request) -> Job:
    fields: pb.Quantize = request.message.quantize
    values, format = request.array(fields.values, "values", VALUE_DTYPES), _format(fields.format)
    seed = fields.seed if fields.HasField("seed") else None
    if not choice(_STOCHASTIC, fields.rounding, "rounding"):
        if seed is not None:
            raise invalid(f"seed {seed} applies to stochastic rounding only")
    elif seed is None:
        seed = secrets.randbits(64)
    scaling = choice(_SCALINGS, fields.scaling, "scaling")
    scale = request.array(fields.scale, "scale", FP32_ONLY) if fields.HasField("scale") else None
    max_abs = fields.max_abs if fields.HasField("max_abs") else None
    if format.kind == "fp8":
        if scale is not None and fields.scaling:
            raise invalid(f"scaling {scaling} does not apply when a scale is given")
        transform = transforms.to_fp8(values, format, scaling, scale, max_abs, seed)
    elif scale is not None or max_abs is not None:
        raise invalid(f"scale and max_abs apply to FP8 only, not to {format.name}")
    elif scaling != "row" or (fields.scaling and format.kind == "plain"):
        raise invalid(f"scaling {scaling} does not apply to {format.name}")
    else:
        transform = transforms.quantize(values, format, seed)
    reply = _quantized(_QUANTIZED, format.name, values.shape[-1], transform.results)
    return Job(transform, reply if seed is None else (*reply, integer_field(_SEED, seed)))


def _dequantize(request: Request) -> Job:
    fields: pb.Dequantize = request.message.dequantize
    quantized = fields.quantized
    format = _format(quantized.format)
    codes = request.array(quantized.codes, "codes", [DTYPE_NUMBERS[DTYPES[format.name]]])
    header = []
    for position, name in enumerate(["scales", "biases"]):
        needed = position < format.header_values
        if quantized.HasField(name) != needed:
            raise invalid(f"{format.name} {'needs' if needed else 'has no'} {name}")
        if needed:
            header.append(request.array(getattr(quantized, name), name, FP32_ONLY))
    dtype = decoding.value_dtype(fields.dtype)
    transform = transforms.dequantize(format, quantized.dim, codes, header, dtype)
    return Job(transform, _tensor(pb.ConvertResponse.VALUES_FIELD_NUMBER, *transform.results))


def _format(number: int) -> RowFormat:
    if not number:
        raise invalid(f"format is required; use one of {', '.join(FORMATS)}")
    return FORMATS[choice(FORMAT_NAMES, number, "format")]


DECODERS: dict[str, Callable[[Request], Job]] = {
    "Convert": _convert,
    "Rebatch": _rebatch,
    "Pad": _pad,
}

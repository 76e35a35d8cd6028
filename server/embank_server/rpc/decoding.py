"""Parses requests, and turns their fields into checked values. Bad input raises a Refusal."""

import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from embank.protobuf.fields import tensor_header
from embank.protobuf.wire import DTYPES, decode_tensor, field_header
from embank.v1 import error_pb2, lookup_pb2, tensor_pb2
from embank.v1.tensor_pb2 import Tensor
from embank_kernels.backend import Keep, Metric, Side
from embank_server.errors import invalid, quoted, too_large
from embank_server.limits import Limits
from embank_server.lookup.features import Feature, Missing, OutputName
from embank_server.rpc.field_count import parsed_bytes

Choice = TypeVar("Choice")
# Like LookupRequest, but `schema` is a list of bytes. Protobuf merges the repeats of a message
# field, and so does joining these. Slice it first: iterating costs three times as much.
ParsedLookup = Any

ID_DTYPES = (tensor_pb2.D_TYPE_INT64, tensor_pb2.D_TYPE_UINT64, tensor_pb2.D_TYPE_INT32)
LENGTH_DTYPES = (tensor_pb2.D_TYPE_INT32, tensor_pb2.D_TYPE_INT64)
FP32_ONLY = (tensor_pb2.D_TYPE_FP32,)
VALUE_DTYPES = (tensor_pb2.D_TYPE_FP32, tensor_pb2.D_TYPE_FP16, tensor_pb2.D_TYPE_BF16)
_CODE_DTYPES = (tensor_pb2.D_TYPE_FP8_E4M3, tensor_pb2.D_TYPE_FP8_E5M2, tensor_pb2.D_TYPE_UINT8)

KEEPS: dict[int, Keep | None] = {0: None, 1: "first", 2: "last"}
SIDES: dict[int, Side | None] = {0: None, 1: "right", 2: "left"}
_OUTPUTS: dict[int, OutputName] = {
    0: "sum",
    1: "sum",
    2: "mean",
    3: "jagged",
    4: "padded",
    5: "max",
    6: "scores",
    7: "stored",
    8: "search",
}
_METRICS: dict[int, Metric | None] = {0: None, 1: "dot", 2: "cosine", 3: "l2"}
_POLICIES: dict[int, Missing] = {0: "error", 1: "error", 2: "zero", 3: "skip", 4: "fallback"}

_SCHEMA_BYTES_PER_FEATURE = 1024
_INT64 = np.dtype(np.int64)


def _classes_with_raw_schema() -> dict[str, Any]:
    """Message classes in which a LookupRequest's schema stays bytes, which key the plan cache.

    Parsing a schema would cost more than the rest of a small request.
    """
    files = [
        descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for module in (tensor_pb2, error_pb2, lookup_pb2)
    ]
    [request] = [each for each in files[-1].message_type if each.name == "LookupRequest"]
    [schema] = [each for each in request.field if each.name == "schema"]
    schema.type, schema.label = schema.TYPE_BYTES, schema.LABEL_REPEATED
    schema.ClearField("type_name")
    return message_factory.GetMessages(files, descriptor_pool.DescriptorPool())


parse_lookup = _classes_with_raw_schema()["embank.v1.LookupRequest"].FromString


def choice(choices: Mapping[int, Choice], number: int, what: str) -> Choice:
    if number not in choices:
        raise invalid(f"{what} is {number}, which this server does not know")
    return choices[number]


def value_dtype(number: int) -> np.dtype[Any]:
    if number and number not in VALUE_DTYPES:
        raise invalid(f"dtype is {DTYPES.get(number, number)}; use float32, float16 or bfloat16")
    return DTYPES[number or tensor_pb2.D_TYPE_FP32]


def reply_dtype(number: int) -> np.dtype[Any]:
    """Of a lookup."""
    if number and number not in (*VALUE_DTYPES, *_CODE_DTYPES):
        known = "float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 or uint8"
        raise invalid(f"dtype is {DTYPES.get(number, number)}; use {known}")
    return DTYPES[number or tensor_pb2.D_TYPE_FP32]


def array(tensor: Tensor, what: str, dtypes: Collection[int] = DTYPES) -> NDArray[Any]:
    try:
        return decode_tensor(tensor, what, dtypes)
    except ValueError as error:
        raise invalid(str(error)) from None


def vector(
    tensor: Tensor, what: str, dtypes: Collection[int], max_ids: int = sys.maxsize
) -> NDArray[Any]:
    """A tensor with one axis, as an array.

    Counts typed elements before it converts them, which is slow.
    """
    data, number, typed = tensor.data, tensor.dtype, len(tensor.ints) + len(tensor.floats)
    dtype = DTYPES[number] if number in dtypes and not typed else None
    count, left_over = (typed, 0) if dtype is None else divmod(len(data), dtype.itemsize)
    if count > max_ids:
        raise too_large(f"{what} has {{}} entries", count, "max_ids", max_ids)
    if dtype is not None and not left_over and tensor.shape[:2] in ([], [count]):
        return np.frombuffer(data, dtype)  # As a program sends it.
    elements = array(tensor, what, dtypes)
    if elements.ndim != 1:
        raise invalid(f"{what} has shape {list(elements.shape)}, and must have one axis")
    return elements


def id_vector(tensor: Tensor, what: str, limits: Limits) -> NDArray[np.int64]:
    ids = vector(tensor, what, ID_DTYPES, limits.max_ids)
    return ids if ids.dtype is _INT64 else ids.astype(_INT64)  # A uint64 keeps its bits.


def usual_form(request: ParsedLookup, limits: Limits) -> bytes:
    """Serializes the request in the only form that the step reads: each field once, raw tensors."""
    schema = schema_bytes(request, limits)
    kind = lookup_pb2.LookupRequest
    scalars = ["batch_size", "dtype", "version", "min_version", "report_stage_times"]
    scalars += ["rounding_seed"] * request.HasField("rounding_seed")
    pieces: list[Any] = [
        kind(**{name: getattr(request, name) for name in scalars}).SerializeToString(),
        field_header(kind.SCHEMA_FIELD_NUMBER, len(schema)),
        schema,
    ]
    tensors = {
        "ids": id_vector(request.ids, "ids", limits),
        "lengths": vector(request.lengths, "lengths", LENGTH_DTYPES, limits.max_ids).astype(_INT64),
        "weights": vector(request.weights, "weights", FP32_ONLY, limits.max_ids),
        "queries": vector(request.queries, "queries", FP32_ONLY),
    }
    for name, values in tensors.items():
        field = kind.DESCRIPTOR.fields_by_name[name]
        pieces += tensor_header(field.number, values.dtype, values.nbytes), values
    return b"".join(pieces)


def schema_bytes(request: ParsedLookup, limits: Limits) -> bytes:
    """The serialized schema.

    Joining takes 100 bytes for each piece, and an empty piece is just 2 bytes of request.
    """
    pieces = request.schema
    if (count := len(pieces)) > limits.max_features:
        raise too_large("the schema comes in {} pieces", count, "max_features", limits.max_features)
    return b"".join(pieces[:])


def check_schema_size(size_bytes: int, limits: Limits) -> None:
    if size_bytes > (most_bytes := limits.max_features * _SCHEMA_BYTES_PER_FEATURE):
        raise too_large("the schema has {} bytes", size_bytes, "max_features", most_bytes)


def decode_schema(schema: bytes, limits: Limits) -> list[Feature]:
    check_schema_size(len(schema), limits)
    parsed_bytes(schema, lookup_pb2.Schema, limits)
    features = lookup_pb2.Schema.FromString(schema).features
    if len(features) > limits.max_features:
        count = len(features)
        raise too_large("the schema has {} features", count, "max_features", limits.max_features)
    return [_feature(each) for each in features]


def _feature(message: lookup_pb2.Feature) -> Feature:
    whose = f"feature {quoted(message.name)}"
    if len(unknown := UnknownFieldSet(message)):  # A later release's option must not be ignored.
        number = unknown[0].field_number
        raise invalid(f"{whose} sets field {number}, which this server does not know")
    asked = message.partitions
    return Feature(
        name=message.name,
        table=message.table or message.name,
        real_table=message.real_table,
        output=choice(_OUTPUTS, message.output, f"{whose}: output"),
        weighted=message.weighted,
        shared=message.shared,
        missing=choice(_POLICIES, message.missing, f"{whose}: missing"),
        fallback_id=message.fallback_id if message.HasField("fallback_id") else None,
        max_length=message.max_length if message.HasField("max_length") else None,
        keep=choice(KEEPS, message.keep, f"{whose}: keep"),
        side=choice(SIDES, message.side, f"{whose}: side"),
        quantized=message.quantized,
        padding_id=message.padding_id if message.HasField("padding_id") else None,
        report_missing=message.report_missing,
        metric=choice(_METRICS, message.metric, f"{whose}: metric"),
        top_k=message.top_k if message.HasField("top_k") else None,
        string_ids=message.string_ids,
        within=message.within,
        real_within=message.real_within,
        partitions=(asked.count, asked.first, asked.end) if asked.count else None,
    )

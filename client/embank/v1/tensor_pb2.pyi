from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    D_TYPE_UNSPECIFIED: _ClassVar[DType]
    D_TYPE_FP32: _ClassVar[DType]
    D_TYPE_FP16: _ClassVar[DType]
    D_TYPE_BF16: _ClassVar[DType]
    D_TYPE_FP8_E4M3: _ClassVar[DType]
    D_TYPE_FP8_E5M2: _ClassVar[DType]
    D_TYPE_UINT8: _ClassVar[DType]
    D_TYPE_INT32: _ClassVar[DType]
    D_TYPE_INT64: _ClassVar[DType]
    D_TYPE_UINT64: _ClassVar[DType]
    D_TYPE_INT8: _ClassVar[DType]
    D_TYPE_INT16: _ClassVar[DType]
    D_TYPE_FP64: _ClassVar[DType]
    D_TYPE_BOOL: _ClassVar[DType]

class RowFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROW_FORMAT_UNSPECIFIED: _ClassVar[RowFormat]
    ROW_FORMAT_FP32: _ClassVar[RowFormat]
    ROW_FORMAT_FP16: _ClassVar[RowFormat]
    ROW_FORMAT_BF16: _ClassVar[RowFormat]
    ROW_FORMAT_FP8_E4M3: _ClassVar[RowFormat]
    ROW_FORMAT_FP8_E5M2: _ClassVar[RowFormat]
    ROW_FORMAT_UINT8: _ClassVar[RowFormat]
    ROW_FORMAT_UINT4: _ClassVar[RowFormat]
    ROW_FORMAT_UINT2: _ClassVar[RowFormat]

class Keep(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KEEP_UNSPECIFIED: _ClassVar[Keep]
    KEEP_FIRST: _ClassVar[Keep]
    KEEP_LAST: _ClassVar[Keep]

class Side(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SIDE_UNSPECIFIED: _ClassVar[Side]
    SIDE_RIGHT: _ClassVar[Side]
    SIDE_LEFT: _ClassVar[Side]

class Rounding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROUNDING_UNSPECIFIED: _ClassVar[Rounding]
    ROUNDING_NEAREST: _ClassVar[Rounding]
    ROUNDING_STOCHASTIC: _ClassVar[Rounding]
D_TYPE_UNSPECIFIED: DType
D_TYPE_FP32: DType
D_TYPE_FP16: DType
D_TYPE_BF16: DType
D_TYPE_FP8_E4M3: DType
D_TYPE_FP8_E5M2: DType
D_TYPE_UINT8: DType
D_TYPE_INT32: DType
D_TYPE_INT64: DType
D_TYPE_UINT64: DType
D_TYPE_INT8: DType
D_TYPE_INT16: DType
D_TYPE_FP64: DType
D_TYPE_BOOL: DType
ROW_FORMAT_UNSPECIFIED: RowFormat
ROW_FORMAT_FP32: RowFormat
ROW_FORMAT_FP16: RowFormat
ROW_FORMAT_BF16: RowFormat
ROW_FORMAT_FP8_E4M3: RowFormat
ROW_FORMAT_FP8_E5M2: RowFormat
ROW_FORMAT_UINT8: RowFormat
ROW_FORMAT_UINT4: RowFormat
ROW_FORMAT_UINT2: RowFormat
KEEP_UNSPECIFIED: Keep
KEEP_FIRST: Keep
KEEP_LAST: Keep
SIDE_UNSPECIFIED: Side
SIDE_RIGHT: Side
SIDE_LEFT: Side
ROUNDING_UNSPECIFIED: Rounding
ROUNDING_NEAREST: Rounding
ROUNDING_STOCHASTIC: Rounding

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "ints", "floats")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    ints: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., ints: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ...) -> None: ...

class QuantizedTensor(_message.Message):
    __slots__ = ("format", "dim", "codes", "scales", "biases")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    format: RowFormat
    dim: int
    codes: Tensor
    scales: Tensor
    biases: Tensor
    def __init__(self, format: _Optional[_Union[RowFormat, str]] = ..., dim: _Optional[int] = ..., codes: _Optional[_Union[Tensor, _Mapping]] = ..., scales: _Optional[_Union[Tensor, _Mapping]] = ..., biases: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

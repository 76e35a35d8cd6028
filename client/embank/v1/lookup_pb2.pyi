from embank.v1 import error_pb2 as _error_pb2
from embank.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Output(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTPUT_UNSPECIFIED: _ClassVar[Output]
    OUTPUT_SUM: _ClassVar[Output]
    OUTPUT_MEAN: _ClassVar[Output]
    OUTPUT_JAGGED: _ClassVar[Output]
    OUTPUT_PADDED: _ClassVar[Output]
    OUTPUT_MAX: _ClassVar[Output]
    OUTPUT_SCORES: _ClassVar[Output]
    OUTPUT_STORED: _ClassVar[Output]
    OUTPUT_SEARCH: _ClassVar[Output]

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_UNSPECIFIED: _ClassVar[Metric]
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
    METRIC_L2: _ClassVar[Metric]

class Missing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MISSING_UNSPECIFIED: _ClassVar[Missing]
    MISSING_ERROR: _ClassVar[Missing]
    MISSING_ZERO: _ClassVar[Missing]
    MISSING_SKIP: _ClassVar[Missing]
    MISSING_FALLBACK: _ClassVar[Missing]
OUTPUT_UNSPECIFIED: Output
OUTPUT_SUM: Output
OUTPUT_MEAN: Output
OUTPUT_JAGGED: Output
OUTPUT_PADDED: Output
OUTPUT_MAX: Output
OUTPUT_SCORES: Output
OUTPUT_STORED: Output
OUTPUT_SEARCH: Output
METRIC_UNSPECIFIED: Metric
METRIC_DOT: Metric
METRIC_COSINE: Metric
METRIC_L2: Metric
MISSING_UNSPECIFIED: Missing
MISSING_ERROR: Missing
MISSING_ZERO: Missing
MISSING_SKIP: Missing
MISSING_FALLBACK: Missing

class Partitions(_message.Message):
    __slots__ = ("count", "first", "end")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    count: int
    first: int
    end: int
    def __init__(self, count: _Optional[int] = ..., first: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Feature(_message.Message):
    __slots__ = ("name", "table", "output", "weighted", "shared", "missing", "fallback_id", "max_length", "keep", "side", "quantized", "padding_id", "report_missing", "metric", "within", "partitions", "top_k", "string_ids", "real_table", "real_within")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SIDE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    PADDING_ID_FIELD_NUMBER: _ClassVar[int]
    REPORT_MISSING_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    WITHIN_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    STRING_IDS_FIELD_NUMBER: _ClassVar[int]
    REAL_TABLE_FIELD_NUMBER: _ClassVar[int]
    REAL_WITHIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    table: str
    output: Output
    weighted: bool
    shared: bool
    missing: Missing
    fallback_id: int
    max_length: int
    keep: _tensor_pb2.Keep
    side: _tensor_pb2.Side
    quantized: bool
    padding_id: int
    report_missing: bool
    metric: Metric
    within: str
    partitions: Partitions
    top_k: int
    string_ids: bool
    real_table: str
    real_within: str
    def __init__(self, name: _Optional[str] = ..., table: _Optional[str] = ..., output: _Optional[_Union[Output, str]] = ..., weighted: bool = ..., shared: bool = ..., missing: _Optional[_Union[Missing, str]] = ..., fallback_id: _Optional[int] = ..., max_length: _Optional[int] = ..., keep: _Optional[_Union[_tensor_pb2.Keep, str]] = ..., side: _Optional[_Union[_tensor_pb2.Side, str]] = ..., quantized: bool = ..., padding_id: _Optional[int] = ..., report_missing: bool = ..., metric: _Optional[_Union[Metric, str]] = ..., within: _Optional[str] = ..., partitions: _Optional[_Union[Partitions, _Mapping]] = ..., top_k: _Optional[int] = ..., string_ids: bool = ..., real_table: _Optional[str] = ..., real_within: _Optional[str] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("features",)
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    features: _containers.RepeatedCompositeFieldContainer[Feature]
    def __init__(self, features: _Optional[_Iterable[_Union[Feature, _Mapping]]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("schema", "batch_size", "ids", "lengths", "weights", "dtype", "version", "min_version", "report_stage_times", "queries", "rounding_seed")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    REPORT_STAGE_TIMES_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_SEED_FIELD_NUMBER: _ClassVar[int]
    schema: Schema
    batch_size: int
    ids: _tensor_pb2.Tensor
    lengths: _tensor_pb2.Tensor
    weights: _tensor_pb2.Tensor
    dtype: _tensor_pb2.DType
    version: int
    min_version: int
    report_stage_times: bool
    queries: _tensor_pb2.Tensor
    rounding_seed: int
    def __init__(self, schema: _Optional[_Union[Schema, _Mapping]] = ..., batch_size: _Optional[int] = ..., ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lengths: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., version: _Optional[int] = ..., min_version: _Optional[int] = ..., report_stage_times: bool = ..., queries: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., rounding_seed: _Optional[int] = ...) -> None: ...

class Pooled(_message.Message):
    __slots__ = ("values", "column_offsets", "scales", "biases")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    COLUMN_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    values: _tensor_pb2.Tensor
    column_offsets: _containers.RepeatedScalarFieldContainer[int]
    scales: _tensor_pb2.Tensor
    biases: _tensor_pb2.Tensor
    def __init__(self, values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., column_offsets: _Optional[_Iterable[int]] = ..., scales: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., biases: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class StoredRows(_message.Message):
    __slots__ = ("format", "dim", "data", "dense_rows")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DENSE_ROWS_FIELD_NUMBER: _ClassVar[int]
    format: _tensor_pb2.RowFormat
    dim: int
    data: bytes
    dense_rows: int
    def __init__(self, format: _Optional[_Union[_tensor_pb2.RowFormat, str]] = ..., dim: _Optional[int] = ..., data: _Optional[bytes] = ..., dense_rows: _Optional[int] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("name", "lengths", "values", "quantized", "stored")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    name: str
    lengths: _tensor_pb2.Tensor
    values: _tensor_pb2.Tensor
    quantized: _tensor_pb2.QuantizedTensor
    stored: StoredRows
    def __init__(self, name: _Optional[str] = ..., lengths: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., quantized: _Optional[_Union[_tensor_pb2.QuantizedTensor, _Mapping]] = ..., stored: _Optional[_Union[StoredRows, _Mapping]] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("lengths", "values", "ids")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    lengths: _tensor_pb2.Tensor
    values: _tensor_pb2.Tensor
    ids: _tensor_pb2.Tensor
    def __init__(self, lengths: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class MissingIds(_message.Message):
    __slots__ = ("name", "ids")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    ids: _tensor_pb2.Tensor
    def __init__(self, name: _Optional[str] = ..., ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class StageTime(_message.Message):
    __slots__ = ("stage", "seconds")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    seconds: float
    def __init__(self, stage: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("version", "pooled", "shared_pooled", "sequences", "missing_counts", "stage_times", "scores", "missing_ids", "erased_at")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    SHARED_POOLED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MISSING_COUNTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_TIMES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    MISSING_IDS_FIELD_NUMBER: _ClassVar[int]
    ERASED_AT_FIELD_NUMBER: _ClassVar[int]
    version: int
    pooled: Pooled
    shared_pooled: Pooled
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    missing_counts: _containers.RepeatedScalarFieldContainer[int]
    stage_times: _containers.RepeatedCompositeFieldContainer[StageTime]
    scores: Scores
    missing_ids: _containers.RepeatedCompositeFieldContainer[MissingIds]
    erased_at: int
    def __init__(self, version: _Optional[int] = ..., pooled: _Optional[_Union[Pooled, _Mapping]] = ..., shared_pooled: _Optional[_Union[Pooled, _Mapping]] = ..., sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., missing_counts: _Optional[_Iterable[int]] = ..., stage_times: _Optional[_Iterable[_Union[StageTime, _Mapping]]] = ..., scores: _Optional[_Union[Scores, _Mapping]] = ..., missing_ids: _Optional[_Iterable[_Union[MissingIds, _Mapping]]] = ..., erased_at: _Optional[int] = ...) -> None: ...

class TaggedRequest(_message.Message):
    __slots__ = ("tag", "request", "timeout_us")
    TAG_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_US_FIELD_NUMBER: _ClassVar[int]
    tag: int
    request: LookupRequest
    timeout_us: int
    def __init__(self, tag: _Optional[int] = ..., request: _Optional[_Union[LookupRequest, _Mapping]] = ..., timeout_us: _Optional[int] = ...) -> None: ...

class TaggedResponse(_message.Message):
    __slots__ = ("tag", "response", "error")
    TAG_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    tag: int
    response: LookupResponse
    error: _error_pb2.Error
    def __init__(self, tag: _Optional[int] = ..., response: _Optional[_Union[LookupResponse, _Mapping]] = ..., error: _Optional[_Union[_error_pb2.Error, _Mapping]] = ...) -> None: ...

class LookupStreamRequest(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[TaggedRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[TaggedRequest, _Mapping]]] = ...) -> None: ...

class LookupStreamResponse(_message.Message):
    __slots__ = ("responses",)
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    responses: _containers.RepeatedCompositeFieldContainer[TaggedResponse]
    def __init__(self, responses: _Optional[_Iterable[_Union[TaggedResponse, _Mapping]]] = ...) -> None: ...

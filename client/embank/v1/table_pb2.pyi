from embank.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Placement(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLACEMENT_UNSPECIFIED: _ClassVar[Placement]
    PLACEMENT_CPU: _ClassVar[Placement]
    PLACEMENT_GPU: _ClassVar[Placement]
    PLACEMENT_PINNED_HOST: _ClassVar[Placement]
PLACEMENT_UNSPECIFIED: Placement
PLACEMENT_CPU: Placement
PLACEMENT_GPU: Placement
PLACEMENT_PINNED_HOST: Placement

class TableInfo(_message.Message):
    __slots__ = ("name", "format", "dim", "rows", "keyed", "generation", "size_bytes", "placement", "sample_ids", "partitions", "string_ids", "any_ids")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_IDS_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    STRING_IDS_FIELD_NUMBER: _ClassVar[int]
    ANY_IDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    format: _tensor_pb2.RowFormat
    dim: int
    rows: int
    keyed: bool
    generation: int
    size_bytes: int
    placement: Placement
    sample_ids: _tensor_pb2.Tensor
    partitions: int
    string_ids: bool
    any_ids: bool
    def __init__(self, name: _Optional[str] = ..., format: _Optional[_Union[_tensor_pb2.RowFormat, str]] = ..., dim: _Optional[int] = ..., rows: _Optional[int] = ..., keyed: bool = ..., generation: _Optional[int] = ..., size_bytes: _Optional[int] = ..., placement: _Optional[_Union[Placement, str]] = ..., sample_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., partitions: _Optional[int] = ..., string_ids: bool = ..., any_ids: bool = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("index", "count")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = ("min_version", "sample_ids")
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_IDS_FIELD_NUMBER: _ClassVar[int]
    min_version: int
    sample_ids: int
    def __init__(self, min_version: _Optional[int] = ..., sample_ids: _Optional[int] = ...) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ("version", "tables", "is_filtered", "share", "aliases")
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    IS_FILTERED_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    version: int
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    is_filtered: bool
    share: Share
    aliases: _containers.ScalarMap[str, str]
    def __init__(self, version: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., is_filtered: bool = ..., share: _Optional[_Union[Share, _Mapping]] = ..., aliases: _Optional[_Mapping[str, str]] = ...) -> None: ...

class TableUpsert(_message.Message):
    __slots__ = ("table", "ids", "vectors", "delete_ids", "if_generation", "string_ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    DELETE_IDS_FIELD_NUMBER: _ClassVar[int]
    IF_GENERATION_FIELD_NUMBER: _ClassVar[int]
    STRING_IDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: _tensor_pb2.Tensor
    vectors: _tensor_pb2.Tensor
    delete_ids: _tensor_pb2.Tensor
    if_generation: int
    string_ids: bool
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., vectors: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., delete_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., if_generation: _Optional[int] = ..., string_ids: bool = ...) -> None: ...

class UpsertRequest(_message.Message):
    __slots__ = ("tables", "metadata", "source")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TABLES_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[TableUpsert]
    metadata: _containers.ScalarMap[str, str]
    source: Source
    def __init__(self, tables: _Optional[_Iterable[_Union[TableUpsert, _Mapping]]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., source: _Optional[_Union[Source, _Mapping]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("name", "offset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    offset: int
    def __init__(self, name: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class ListSourcesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListSourcesResponse(_message.Message):
    __slots__ = ("version", "sources")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    version: int
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    def __init__(self, version: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ...) -> None: ...

class UpsertResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class EraseRequest(_message.Message):
    __slots__ = ("tables", "ids", "lift", "metadata", "string_ids", "ahead")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TABLES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LIFT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    STRING_IDS_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    tables: str
    ids: _tensor_pb2.Tensor
    lift: bool
    metadata: _containers.ScalarMap[str, str]
    string_ids: bool
    ahead: bool
    def __init__(self, tables: _Optional[str] = ..., ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lift: bool = ..., metadata: _Optional[_Mapping[str, str]] = ..., string_ids: bool = ..., ahead: bool = ...) -> None: ...

class EraseResponse(_message.Message):
    __slots__ = ("version", "rows")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    version: int
    rows: int
    def __init__(self, version: _Optional[int] = ..., rows: _Optional[int] = ...) -> None: ...

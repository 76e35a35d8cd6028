from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_REASON_UNSPECIFIED: _ClassVar[ErrorReason]
    ERROR_REASON_INVALID_REQUEST: _ClassVar[ErrorReason]
    ERROR_REASON_TABLE_NOT_FOUND: _ClassVar[ErrorReason]
    ERROR_REASON_ID_NOT_FOUND: _ClassVar[ErrorReason]
    ERROR_REASON_TOO_LARGE: _ClassVar[ErrorReason]
    ERROR_REASON_OVERLOADED_RETRY: _ClassVar[ErrorReason]
    ERROR_REASON_OUT_OF_SPACE: _ClassVar[ErrorReason]
    ERROR_REASON_VERSION_EXPIRED: _ClassVar[ErrorReason]
    ERROR_REASON_VERSION_NOT_REACHED: _ClassVar[ErrorReason]
    ERROR_REASON_GENERATION_MISMATCH: _ClassVar[ErrorReason]
    ERROR_REASON_WRITE_DENIED: _ClassVar[ErrorReason]
    ERROR_REASON_BAD_TOKEN: _ClassVar[ErrorReason]
    ERROR_REASON_NOT_SERVING: _ClassVar[ErrorReason]
    ERROR_REASON_DEADLINE_PASSED: _ClassVar[ErrorReason]
    ERROR_REASON_STORE_DAMAGED: _ClassVar[ErrorReason]
    ERROR_REASON_SERVER_FAULT: _ClassVar[ErrorReason]
    ERROR_REASON_WRONG_SHARD: _ClassVar[ErrorReason]
    ERROR_REASON_ALIAS_MOVED: _ClassVar[ErrorReason]
ERROR_REASON_UNSPECIFIED: ErrorReason
ERROR_REASON_INVALID_REQUEST: ErrorReason
ERROR_REASON_TABLE_NOT_FOUND: ErrorReason
ERROR_REASON_ID_NOT_FOUND: ErrorReason
ERROR_REASON_TOO_LARGE: ErrorReason
ERROR_REASON_OVERLOADED_RETRY: ErrorReason
ERROR_REASON_OUT_OF_SPACE: ErrorReason
ERROR_REASON_VERSION_EXPIRED: ErrorReason
ERROR_REASON_VERSION_NOT_REACHED: ErrorReason
ERROR_REASON_GENERATION_MISMATCH: ErrorReason
ERROR_REASON_WRITE_DENIED: ErrorReason
ERROR_REASON_BAD_TOKEN: ErrorReason
ERROR_REASON_NOT_SERVING: ErrorReason
ERROR_REASON_DEADLINE_PASSED: ErrorReason
ERROR_REASON_STORE_DAMAGED: ErrorReason
ERROR_REASON_SERVER_FAULT: ErrorReason
ERROR_REASON_WRONG_SHARD: ErrorReason
ERROR_REASON_ALIAS_MOVED: ErrorReason

class Error(_message.Message):
    __slots__ = ("code", "reason", "message", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: ErrorReason
    message: str
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[_Union[ErrorReason, str]] = ..., message: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

"""The one place where failures become gRPC statuses."""

import functools
import logging

from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from embank.v1 import error_pb2
from embank_server.engine.devices.device import DeviceError
from embank_server.errors import Reason, Refusal, invalid, table_not_found
from embank_server.store import errors as store
from embank_server.transport.interface import Status

log = logging.getLogger(__name__)

CODES: dict[Reason, StatusCode] = {
    "INVALID_REQUEST": StatusCode.INVALID_ARGUMENT,
    "TABLE_NOT_FOUND": StatusCode.NOT_FOUND,
    "ID_NOT_FOUND": StatusCode.NOT_FOUND,
    "TOO_LARGE": StatusCode.RESOURCE_EXHAUSTED,
    "OVERLOADED_RETRY": StatusCode.RESOURCE_EXHAUSTED,
    "OUT_OF_SPACE": StatusCode.RESOURCE_EXHAUSTED,
    "VERSION_EXPIRED": StatusCode.FAILED_PRECONDITION,
    "VERSION_NOT_REACHED": StatusCode.UNAVAILABLE,
    "GENERATION_MISMATCH": StatusCode.FAILED_PRECONDITION,
    "WRONG_SHARD": StatusCode.FAILED_PRECONDITION,
    "ALIAS_MOVED": StatusCode.FAILED_PRECONDITION,
    "WRITE_DENIED": StatusCode.PERMISSION_DENIED,
    "BAD_TOKEN": StatusCode.UNAUTHENTICATED,
    "NOT_SERVING": StatusCode.UNAVAILABLE,
    "DEADLINE_PASSED": StatusCode.DEADLINE_EXCEEDED,
    "STORE_DAMAGED": StatusCode.DATA_LOSS,
    "SERVER_FAULT": StatusCode.INTERNAL,
}
DOMAIN = "embank"
DETAILS_TRAILER = "grpc-status-details-bin"

# Clients drop trailers of more than 8 KB, and with them the status.
_MESSAGE_BYTES, _VALUE_BYTES = 1000, 1024


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case DecodeError():
            return invalid(f"the request is not a valid message: {error}")
        case store.InvalidInput():
            return invalid(str(error))
        case store.TableNotFound():
            return table_not_found(error.table)
        case store.GenerationMismatch():
            return Refusal("GENERATION_MISMATCH", str(error))
        case store.OutOfSpace() | MemoryError():
            return Refusal("OUT_OF_SPACE", str(error) or "the server is out of memory")
        case (
            DeviceError() | store.WriterClosed()
        ):  # It is about to end; another replica can answer.
            return Refusal("NOT_SERVING", str(error))
        case store.Unreachable():  # Nothing was written.
            return Refusal("NOT_SERVING", str(error))
        case store.OutcomeUnknown():
            log.error("%s", error)
            return Refusal("SERVER_FAULT", str(error))
        case store.Replaced():  # The follower logs it.
            return Refusal("STORE_DAMAGED", str(error))
        case store.Damaged():
            log.error("%s", error)
            return Refusal("STORE_DAMAGED", str(error))
    log.error("a request failed: %s", error, exc_info=error)
    return Refusal("SERVER_FAULT", f"the server failed ({type(error).__name__}); see its log")


def error_message(refusal: Refusal) -> error_pb2.Error:
    """Shared between calls, and not to be changed."""
    return _encoded(refusal)[0]


def status_of(refusal: Refusal) -> Status:
    return _encoded(refusal)[1]


def _encoded(refusal: Refusal) -> tuple[error_pb2.Error, Status]:
    metadata = tuple((key, _cut(str(v), _VALUE_BYTES)) for key, v in refusal.metadata.items())
    return _encode(refusal.reason, _cut(str(refusal), _MESSAGE_BYTES), metadata)


@functools.lru_cache(64)  # An overloaded server says the same thing over and over.
def _encode(
    reason: Reason, message: str, metadata: tuple[tuple[str, str], ...]
) -> tuple[error_pb2.Error, Status]:
    """The error for a stream, and the status for a call."""
    code, details = CODES[reason].value[0], dict(metadata)
    status = status_pb2.Status(code=code, message=message)
    info = error_details_pb2.ErrorInfo(reason=reason, domain=DOMAIN, metadata=details)
    status.details.add().Pack(info, deterministic=True)
    trailers: list[tuple[str, str | bytes]] = [(DETAILS_TRAILER, status.SerializeToString())]
    if reason == "VERSION_NOT_REACHED":
        # The deadline is nearly over. A retry by gRPC itself would only hide the cause.
        trailers.append(("grpc-retry-pushback-ms", "-1"))
    named = f"ERROR_REASON_{reason}"
    error = error_pb2.Error(code=code, reason=named, message=message, metadata=details)
    return error, Status(code, message, trailers)


def _cut(text: str, size_bytes: int) -> str:
    return text[:size_bytes].encode(errors="replace")[:size_bytes].decode(errors="ignore")

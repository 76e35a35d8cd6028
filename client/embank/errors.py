"""The SDK's errors, and how a failed call or a failed request of a stream becomes one."""

from collections.abc import Mapping
from typing import Any

from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from embank.v1 import error_pb2 as pb


class EmbankError(Exception):
    """Any failure of a call.

    `code` is the gRPC status. `reason` is the server's ErrorReason, such as "ID_NOT_FOUND", or
    None if the failure came from gRPC itself. `metadata` has the details that the reason lists.
    """

    code = StatusCode.UNKNOWN
    reason: str | None = None

    def __init__(
        self,
        message: str,
        code: StatusCode | None = None,
        reason: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.reason = reason or self.reason
        self.metadata = dict(metadata or {})


class InvalidRequest(EmbankError, ValueError):
    """The SDK or the server refused the arguments."""

    code = StatusCode.INVALID_ARGUMENT
    reason = "INVALID_REQUEST"


class NotFound(EmbankError):
    """A table or an id does not exist. For a string id, `metadata["string"]` has the string."""

    code = StatusCode.NOT_FOUND


class FailedPrecondition(EmbankError):
    """The exact version has expired, `if_generation` did not match, or a shard lacks the id."""

    code = StatusCode.FAILED_PRECONDITION


class AccessDenied(EmbankError):
    """The token is missing or unknown, or writes are not allowed."""

    code = StatusCode.PERMISSION_DENIED


class Overloaded(EmbankError):
    """The server was busy and did nothing."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Unavailable(EmbankError):
    """No server could be reached, or none had the version."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceeded(EmbankError):
    """No answer came in time."""

    code = StatusCode.DEADLINE_EXCEEDED


_CODES = {code.value[0]: code for code in StatusCode}
_REASONS = {
    number: name.removeprefix("ERROR_REASON_") for name, number in pb.ErrorReason.items() if number
}
_TYPES: dict[StatusCode, type[EmbankError]] = {
    StatusCode.UNAUTHENTICATED: AccessDenied,
    **{each.code: each for each in EmbankError.__subclasses__() if each is not Overloaded},
}


def call_error(failure: Any) -> EmbankError:
    """From the grpc.RpcError of a blocking or an asyncio call."""
    info = error_details_pb2.ErrorInfo()
    for key, value in failure.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    return _error(
        failure.details() or failure.code().name, failure.code(), info.reason, info.metadata
    )


def stream_error(error: pb.Error) -> EmbankError:
    code = _CODES.get(error.code, StatusCode.UNKNOWN)
    return _error(error.message, code, _REASONS.get(error.reason), error.metadata)


def closed_error() -> EmbankError:
    return EmbankError("the client is closed", StatusCode.CANCELLED)


def _error(
    message: str, code: StatusCode, reason: str | None, metadata: Mapping[str, str]
) -> EmbankError:
    kind = Overloaded if reason == "OVERLOADED_RETRY" else _TYPES.get(code, EmbankError)
    return kind(message, code, reason, metadata)

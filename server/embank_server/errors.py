"""The two ways in which serving goes wrong: a call is refused, or the process cannot run."""

from typing import Literal

# The names of `ErrorReason` in error.proto.
Reason = Literal[
    "INVALID_REQUEST",
    "TABLE_NOT_FOUND",
    "ID_NOT_FOUND",
    "TOO_LARGE",
    "OVERLOADED_RETRY",
    "OUT_OF_SPACE",
    "VERSION_EXPIRED",
    "VERSION_NOT_REACHED",
    "GENERATION_MISMATCH",
    "WRITE_DENIED",
    "BAD_TOKEN",
    "NOT_SERVING",
    "DEADLINE_PASSED",
    "STORE_DAMAGED",
    "SERVER_FAULT",
    "WRONG_SHARD",
    "ALIAS_MOVED",
]


class CannotServe(Exception):
    """An error that ends the process, with this message as its one line."""


class Refusal(Exception):
    """An error for the caller. It fails one request and no other."""

    def __init__(self, reason: Reason, message: str, /, **metadata: object) -> None:
        super().__init__(message)
        self.reason = reason
        self.metadata = metadata

    def copy(self) -> "Refusal":
        """Without the traceback, which would keep all that its frames refer to."""
        return Refusal(self.reason, str(self), **self.metadata)


def invalid(message: str) -> Refusal:
    return Refusal("INVALID_REQUEST", message)


def check_versions(version: int, min_version: int) -> None:
    if 0 < min_version < version:
        raise invalid(f"min_version {min_version} is below version {version}; give one of the two")


def too_large(what: str, size: int, limit: str, allowed: int) -> Refusal:
    """`what` has a place for the size; `limit` is the name of a field of `Limits`."""
    flag = "--" + limit.replace("_", "-")
    before, _, after = what.rpartition("{}")  # What precedes it may be a caller's text.
    message = f"{before}{size:,}{after}, over the limit of {allowed:,}"
    return Refusal("TOO_LARGE", f"{message}; split the request or raise {flag}", limit=limit)


# The ways to be overloaded, each with its cause and its limit.
OVERLOADS = {
    "bytes": (
        "requests and replies hold all the memory that this caller may use",
        "max_queued_bytes",
    ),
    "requests": ("as many requests are waiting as this caller may have", "max_queued_requests"),
    "waiters": ("too many requests are waiting for a version", "max_queued_requests"),
    "waiters' bytes": ("too many bytes are waiting for a version", "max_queued_bytes"),
    "writers": ("too many writes are waiting for the store", "max_queued_requests"),
    "writers' bytes": ("too many bytes are waiting to be written", "max_queued_bytes"),
    "streams": ("as many streams are open as this caller may have", "max_streams"),
    "backlog": ("this lookup would wait past the limit, or half its deadline", "max_queue_wait_ms"),
    "stall": ("this call's client has stopped reading or writing", "max_stream_stall_s"),
}


def no_room(overload: str) -> Refusal:
    cause, limit = OVERLOADS[overload]
    flag = "--" + limit.replace("_", "-")
    message = f"the server is overloaded: {cause} ({flag}); retry after a pause"
    return Refusal("OVERLOADED_RETRY", message, limit=limit)


def table_not_found(table: str, feature: str | None = None) -> Refusal:
    whose = "" if feature is None else f"feature {quoted(feature)}: "
    message = f"{whose}no table {quoted(table)} is served here; ListTables names those that are"
    return Refusal("TABLE_NOT_FOUND", message, table=table)


def quoted(text: str) -> str:
    """A caller's text, escaped and cut short, for use in a message."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."

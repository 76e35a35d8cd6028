"""Bundles lookups into the messages of one LookupStream. It does no I/O and takes no lock."""

import time
from collections import OrderedDict
from itertools import count
from typing import Any, Protocol

from embank.errors import DeadlineExceeded, EmbankError, Unavailable, stream_error
from embank.protobuf.fields import field_numbers, integer_field, read_fields
from embank.protobuf.wire import field_header
from embank.v1.error_pb2 import Error
from embank.v1.lookup_pb2 import (
    LookupStreamRequest,
    LookupStreamResponse,
    TaggedRequest,
    TaggedResponse,
)

# Past this size a stream saves little, and a request would hold up those behind it.
MAX_BUNDLE_BYTES = 2**20

[_REQUESTS] = field_numbers(LookupStreamRequest, "requests")
[_RESPONSES] = field_numbers(LookupStreamResponse, "responses")
_REQUEST_TAG, _TIMEOUT, _REQUEST = field_numbers(TaggedRequest, "tag", "timeout_us", "request")
_RESPONSE_TAG, _ERROR, _RESPONSE = field_numbers(TaggedResponse, "tag", "error", "response")


class Future(Protocol):
    """Of threads or of asyncio."""

    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, exception: Exception, /) -> None: ...


class StreamEnded(Exception):
    """The stream ended before this request was answered, perhaps for the fault of another."""

    def __init__(self, cause: EmbankError) -> None:
        self.cause = cause


def stream_deadline_error() -> DeadlineExceeded:
    return DeadlineExceeded("the deadline passed before the answer came")


class Bundles:
    """Puts waiting requests into one message, and hands each answer to its request's future."""

    def __init__(self) -> None:
        self.ended: EmbankError | None = None
        self.unsent: OrderedDict[int, tuple[bytes, float]] = OrderedDict()
        self._writing = False
        self._futures: dict[int, Future] = {}
        self._tags = count(1)

    @property
    def about_to_send(self) -> bool:
        """A message is about to leave, so a request added now travels for free."""
        return bool(self.unsent) and not self._writing

    def add(self, request: bytes, deadline: float, future: Future) -> int:
        if self.ended:
            raise StreamEnded(self.ended)
        tag = next(self._tags)
        self.unsent[tag] = request, deadline
        self._futures[tag] = future
        return tag

    def forget(self, tag: int) -> None:
        """For a request whose caller has stopped waiting."""
        self.unsent.pop(tag, None)
        self._futures.pop(tag, None)

    def next_message(self) -> bytes:
        """Empty if nothing waits. The caller asks again as soon as it has written the message."""
        parts: list[bytes] = []
        size = 0
        now = time.monotonic()
        while self.unsent and size < MAX_BUNDLE_BYTES:
            tag, (request, deadline) = self.unsent.popitem(last=False)
            timeout_us = max(1, int((deadline - now) * 1e6))
            head = (
                integer_field(_REQUEST_TAG, tag)
                + integer_field(_TIMEOUT, timeout_us)
                + field_header(_REQUEST, len(request))
            )
            tagged_size = len(head) + len(request)
            parts += field_header(_REQUESTS, tagged_size), head, request
            size += tagged_size
        self._writing = bool(parts)
        return b"".join(parts)

    def receive(self, message: bytes) -> None:
        responses = read_fields(memoryview(message))
        for response in responses.get(_RESPONSES, ()):
            fields = read_fields(response)
            future = self._futures.pop(fields[_RESPONSE_TAG][-1], None)
            if future is None or future.done():
                continue
            if errors := fields.get(_ERROR):
                future.set_exception(stream_error(Error.FromString(bytes(errors[-1]))))
            else:
                future.set_result(fields[_RESPONSE][-1])

    def end(self, cause: EmbankError | None) -> None:
        self.ended = self.ended or cause or Unavailable("the stream has ended")
        self.unsent.clear()
        futures, self._futures = self._futures, {}
        for future in futures.values():
            if not future.done():
                future.set_exception(StreamEnded(self.ended))

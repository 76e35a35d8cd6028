"""One call of an RPC, free of I/O: its bytes, its deadline and when to try it again.

gRPC's retry policy covers whole calls, so it would miss the requests of a stream.
"""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypedDict, TypeVar

from grpc import StatusCode

from embank.errors import DeadlineExceeded, EmbankError, InvalidRequest, Overloaded, Unavailable
from embank.inputs.features import Feature, Schema
from embank.inputs.string_ids import with_string
from embank.protobuf.fields import integer_field
from embank.results.replies import Reply
from embank.transport.bundles import MAX_BUNDLE_BYTES
from embank.transport.channels import Endpoint, Tls
from embank.v1.lookup_pb2 import LookupRequest

T = TypeVar("T")

WRITES = ("Upsert", "Erase", "ListSources")  # Only writers may call these.
_STREAMED = ("Lookup", "Score", "Search")
RPCS = (*_STREAMED, "Convert", "Rebatch", "Pad", "ListTables", *WRITES)
FIRST_PAUSE_S = 0.01
LONGEST_PAUSE_S = 1.0
LONGEST_TIMEOUT_S = 1e6
_HEADER = re.compile(r"[0-9a-z_.-]+(?<!-bin)\n[ -~]*")
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


class CallOptions(TypedDict, total=False):
    """What every method takes."""

    timeout_s: float | None
    headers: Mapping[str, str] | None


class Session:
    """What all calls of one client share, whether a server answers them or the process itself."""

    _headers: tuple[tuple[str, str], ...] = ()
    _stream = False
    _read_reply: ClassVar[Any] = Reply  # Takes a schema, what was answered, and a seed.

    def __init__(self, *, timeout_s: float = 10.0, max_retries: int | None = None) -> None:
        if max_retries is not None and max_retries < 0:
            raise InvalidRequest(f"max_retries is {max_retries}; it must not be negative")
        self._timeout_s = _checked_timeout(timeout_s)
        self._max_retries = max_retries
        self._version = 0
        self._erased_at = 0  # The version of its own last erasure.
        self._closed = False
        self._last_schema: tuple[list[Feature], Schema | None] = [], None
        self._lock = threading.Lock()

    @property
    def version(self) -> int:
        """The newest version that this client has read or written, or 0. Unless it is given an
        exact `version`, it never reads an older one."""
        return self._version

    def _arguments(self) -> dict[str, Any]:
        """What another process needs to make one like it, as JSON can hold it. No secret."""
        raise NotImplementedError

    def _saw(self, version: int) -> int:
        if version > self._version:
            with self._lock:
                self._version = max(self._version, version)
        return version


class Remote(Session):
    """What a client of a server is given."""

    def __init__(
        self,
        address: str,
        *,
        timeout_s: float = 10.0,
        max_retries: int | None = None,
        connections: int = 4,
        stream: bool = False,
        tls: Tls | None = None,
        token: str | None = None,
    ) -> None:
        """Connects on first use.

        Args:
            address: HOST:PORT or unix:PATH. Calls go round robin to all addresses of a name.
            timeout_s: The deadline of a call, retries included.
            max_retries: By default only the deadline limits them.
            connections: To each address. A server's worker gets calls only if it holds one.
            stream: Send lookups, scores and searches over LookupStream, several to a message.
                One that has `headers`, or is over 1 MiB, still goes by itself.
            tls: Without it, the connections are not encrypted.
            token: A bearer token. Without `tls` it travels in the clear.
        """
        super().__init__(timeout_s=timeout_s, max_retries=max_retries)
        if connections < 1:
            raise InvalidRequest(f"connections is {connections}; it must be at least 1")
        if tls is not None and not isinstance(tls, Tls):
            raise InvalidRequest(f"tls is {tls!r}; pass an embank.Tls")
        self._endpoint = Endpoint(address, tls, token)
        self._headers = self._endpoint.headers
        self._connections = connections
        self._stream = stream
        self._tls = tls

    def _arguments(self) -> dict[str, Any]:
        tls = self._tls and {name: it and os.fspath(it) for name, it in asdict(self._tls).items()}
        return {
            "address": self._endpoint.address,
            "timeout_s": self._timeout_s,
            "max_retries": self._max_retries,
            "connections": self._connections,
            "stream": self._stream,
            "tls": tls,
        }


class Call(Generic[T]):
    """One request, with its deadline and its retries.

    `given` is whatever the caller passed that may hold string ids.
    """

    def __init__(
        self,
        session: Session,
        rpc: str,
        request: bytes,
        decode: Callable[[memoryview], T],
        options: CallOptions,
        given: Any = None,
    ) -> None:
        self.headers = session._headers
        timeout_s = session._timeout_s
        self.may_stream = session._stream and rpc in _STREAMED and len(request) <= MAX_BUNDLE_BYTES
        if options:
            for unknown in options.keys() - CallOptions.__optional_keys__:
                raise TypeError(f"unexpected keyword argument {unknown!r}")
            if (own_timeout_s := options.get("timeout_s")) is not None:
                timeout_s = _checked_timeout(own_timeout_s)
            if headers := options.get("headers"):
                self.headers += _checked_headers(headers)
                self.may_stream = False  # A stream has one set of headers for all its requests.
        self.rpc = rpc
        self.is_repeatable = rpc not in WRITES
        self.request = request
        self.decode = decode
        self.deadline = time.monotonic() + timeout_s
        self._session = session
        self._given = given
        self._retries = 0
        self._last_error: EmbankError | None = None

    def remaining_s(self) -> float:
        return self.deadline - time.monotonic()

    def pause_after(self, error: EmbankError) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        if error.reason == "VERSION_EXPIRED" and (later := error.metadata.get("erased_at")):
            # The server has later erasures than were asked for. Of two fields, the last counts.
            self.request += integer_field(LookupRequest.MIN_VERSION_FIELD_NUMBER, int(later))
            return 0
        if isinstance(error, DeadlineExceeded) and self._last_error and self.rpc not in WRITES:
            raise self._last_error from None  # It says why the time ran out.
        longest = min(FIRST_PAUSE_S * 2 ** min(self._retries, 16), LONGEST_PAUSE_S)
        pause = _jitter.uniform(longest / 2, longest)
        spent = self._retries == self._session._max_retries or pause >= self.remaining_s()
        if spent or not self._may_repeat(error):
            raise self.explained(error) from None
        self._retries += 1
        self._last_error = error
        return pause

    def explained(self, error: EmbankError) -> EmbankError:
        """With the caller's own string in place of an id's hash."""
        return with_string(error, self._given)

    def _may_repeat(self, error: EmbankError) -> bool:
        if isinstance(error, Overloaded):
            return True
        if not self.is_repeatable:  # It may have been written, and others since.
            return False
        # A gRPC server that is stopping cancels the calls that it has not yet read.
        dropped = error.code is StatusCode.CANCELLED and not self._session._closed
        return dropped or isinstance(error, Unavailable)


def _checked_timeout(timeout_s: float) -> float:
    if timeout_s is None or not timeout_s > 0:
        raise InvalidRequest(f"timeout_s is {timeout_s}; it must be more than 0")
    return min(timeout_s, LONGEST_TIMEOUT_S)


def _checked_headers(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    pairs = tuple((key.lower(), value) for key, value in headers.items())
    for key, value in pairs:
        if not (isinstance(value, str) and _HEADER.fullmatch(f"{key}\n{value}")):
            raise InvalidRequest(f"header {key!r} needs a plain name and a printable ASCII value")
    return pairs

"""The interface between a transport and the rest of the server.

A transport knows nothing of tables or schemas. It is given numbers, token digests and ready-made
refusals, and enforces them. Times are by `time.monotonic_ns`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from embank_kernels.records import Record
from embank_server.addresses import Address

DONE, KEPT = -1, -2  # The transport closes the message; or whoever has kept it will.
REFUSED = -1
NO_DEADLINE = 2**63 - 1


Bytes = bytes | memoryview
Headers = Sequence[tuple[str, str]]
# For one method, what each SHA-256 of a token gets: its caller's number, or a refusal's name. The
# empty digest stands for no token, and one that is not listed gets "unknown_token". Callers'
# numbers are small, and calls that need no token have 0.
Verdicts = Mapping[bytes, int | str]
Pems = tuple[bytes, bytes, bytes | None]  # A key, its certificate chain, and the clients' CAs.


class Kind(IntEnum):
    """What a message holds."""

    UNARY = 0  # A LookupRequest.
    BUNDLE = 1  # A LookupStreamRequest.
    TAGGED = 2  # A LookupRequest that was split from a stream.


class Arrival(Record):
    """One message of a batch, as the transport describes it to the step. batch.rs has its twin.

    A stream's message of 900 bytes arrives with `next` 0. If the step has room for only the
    requests in the first 600, it sets `next` to 600, and the message arrives again.
    """

    next: int  # In: the first byte not yet handled. Out: the same, DONE or KEPT.
    address: int
    size_bytes: int
    kind: Kind
    tag: int  # Of a TAGGED message.
    is_gone: bool
    deadline_ns: int
    read_ns: int
    queued_ns: int


class Reply(Record):
    """The memory that the step asks for, to answer one request in. batch.rs has its twin."""

    message: int  # The position of its Arrival.
    size_bytes: int  # 0 for no reply, also to take back one that was reserved.
    aligned_at: int  # The byte of the reply that had best start a cache line.
    address: int  # 0; after `Batch.reserve`, that of the memory or REFUSED.


class Status(NamedTuple):
    code: int
    message: str
    trailers: Sequence[tuple[str, str | bytes]] = ()


class Method(NamedTuple):
    path: str
    reads_stream: bool = False
    writes_stream: bool = False
    is_lookup: bool = False  # It goes to the engine, and its replies may be joined.
    is_health: bool = False  # Never closed, and has a ledger of its own.


class Held(NamedTuple):
    """Amounts of the things that admission limits."""

    bytes: int
    requests: int
    streams: int


@dataclass(frozen=True)
class Rules:
    """The methods that a transport serves, and the limits that it enforces."""

    methods: Sequence[Method]
    request_bytes: int
    held: Held  # The most; see `ledger.py`.
    held_by_health: Held
    overhead_bytes: int  # Charged for each message and reply, beyond its size.
    # A stream that holds this much is not read, and no more of its requests are answered.
    stream_bytes: int
    stream_messages: int
    bundle_bytes: int  # A stream's replies are joined up to this.
    window_bytes: int  # What a call may send before it is read.
    connections: int
    stall_s: float
    # A lookup is refused unread if it is expected to wait for longer than this, or than a quarter
    # of the time to its deadline.
    backlog_s: float
    ping_after_s: float
    ping_timeout_s: float
    frozen_s: float  # See `Transport.heartbeat`.
    age_s: float | None
    traced: str | None  # Calls that have this header are reported as spans; all, if it is empty.


class Span(NamedTuple):
    path: str
    headers: Headers
    began_ns: int
    ended_ns: int
    code: int
    message: str


class Part(NamedTuple):
    """One request within a stream's message."""

    start: int
    size_bytes: int
    tag: int
    deadline_ns: int
    reply_bytes: int = 0  # Charged at once, for the reply that a step will reserve.


class Message(Protocol):
    """One message of a call. It is charged, and keeps its call open, until it is closed.

    Any thread may use it, but only one at a time.
    """

    @property
    def path(self) -> str: ...
    @property
    def call_id(self) -> int: ...
    @property
    def caller(self) -> int: ...
    @property
    def connection_id(self) -> Hashable: ...
    @property
    def body(self) -> Bytes: ...
    @property
    def offset(self) -> int: ...
    @property
    def deadline_ns(self) -> int: ...
    @property
    def read_ns(self) -> int: ...
    @property
    def queued_ns(self) -> int: ...
    @property
    def is_gone(self) -> bool: ...
    @property
    def tag(self) -> int | None:
        """That of a request which was split from a stream."""

    def headers(self) -> Headers: ...

    def reserve(self, size_bytes: int) -> bool:
        """Charges this much more, if there is room."""

    def split(self, part: Part) -> "Message | str":
        """The part as a message of its own. Without room, the name of the refusal."""

    def send(self, reply: bytes) -> None:
        """The reply takes over what was reserved, and is charged until it has been written."""

    def fail(self, status: Status) -> None:
        """Ends the call, once all that has been read of it is answered."""

    def resume(self, offset: int) -> None:
        """Has a stream's message delivered again, when its caller has read enough replies."""

    def requeue(self, body: bytes | None = None, is_heavy: bool = False) -> bool:
        """Gives back a lookup that was kept from a batch, perhaps rewritten. From the event loop.

        False if it is heavy and would wait too long. It is then still open.
        """

    def close(self) -> None: ...


class Batch(Protocol):
    """The messages of one turn. After the step, the transport sends their reserved replies."""

    @property
    def caller(self) -> int:
        """All messages of a batch have the same. `fair_queue.py` says whose turn it is."""

    def message(self, row: int) -> Message: ...

    def reserve(self, count: int, loan: NDArray[np.int64] | None = None) -> int:
        """Allocates the replies that the first `count` requests ask for, and counts the refused.
        The step must write every byte of them.

        A `loan` offers memory of the step's own: loan[1 + row] is an address for that request's
        reply, or 0. A transport that takes an offer counts the reply in loan[0] until it has been
        written, and for that long the step keeps the array and the memory as they are.
        """


class Step(Protocol):
    """Answers batches of lookups, on one thread at a time."""

    messages: NDArray[np.void]  # Of Arrival.dtype.
    replies: NDArray[np.void]  # Of Reply.dtype, one for each request of a turn. It has gaps.

    def __call__(self, batch: Batch, count: int) -> object: ...


class Lane(NamedTuple):
    """A queue of lookups, and what answers them. Each permit has a step of its own, which any of
    the threads may run."""

    new_step: Callable[[], Step]
    threads: int
    permits: int
    blocks: bool  # Whether a step takes long, or waits for a device.
    batch_bytes: int = 1 << 20  # A turn takes waiting messages until they have this many bytes.


class Engine(NamedTuple):
    usual: Lane  # Its threads also serve the sockets, unless there are `io_threads`.
    heavy: Lane  # For those that `Message.requeue` sends there.


# Takes the message whose turn it is, but none of these callers'. None if there is no other.
NextLookup = Callable[[Sequence[int]], Message | None]
# In the place of an engine: is called on the event loop when lookups have come.
OnLookups = Callable[[NextLookup], None]


@dataclass(frozen=True)
class Wiring:
    """What a transport is made with. The callbacks run on the event loop, but for `on_fatal`."""

    listen: Sequence[Address]
    shares_port: bool
    io_threads: int | None
    rules: Rules
    # Besides those that `Verdicts` and `set_closed` name: "unknown_token", "bytes", "requests",
    # "streams", "backlog", "stall" and "age".
    refusals: Mapping[str, Status]
    pems: Callable[[], Pems] | None  # Asked before each handshake.
    engine: Engine | OnLookups
    on_message: Callable[[Message], None]  # Of any call but a lookup.
    on_gone: Callable[[int], None]  # A call has ended while one of its messages is open.
    on_span: Callable[[Span], None]
    on_fatal: Callable[[Exception], object]


class Transport(Protocol):
    async def start(self) -> None: ...

    def set_tokens(self, tokens: Mapping[str, Verdicts]) -> None:
        """By a method's path. One that is left out needs no token."""

    def set_shares(self, shares: Mapping[int, float]) -> None:
        """By a caller's number, its weight in the queue and the ledger, which is at least 1. One
        that has never had a share counts for 1 in the queue, and only by connection in the ledger.
        """

    def set_closed(self, refusal: str | None) -> None:
        """Refuses new calls, and ends streams once what has been read is answered."""

    def heartbeat(self, wait_s: float, is_stuck: bool) -> None:
        """Blocks the watchdog's thread for `wait_s`, and uses it for any sockets that a stuck
        engine would have served. A transport that runs without the GIL ends the process if these
        calls stop for `frozen_s`."""

    def held(self) -> tuple[int, int, int]:
        """Bytes, requests and streams. Replies that are yet to be written count as requests."""

    def refused(self) -> Mapping[tuple[str, str, int], int]:
        """How many of each refusal there have been, by path, name and caller."""

    async def stop(self, grace_s: float) -> None: ...

"""One shard: all the replicas behind one address."""

import asyncio
import logging
import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Any, TypeVar, get_args

import grpc
from grpc import StatusCode

from embank.errors import EmbankError, call_error
from embank.transport.bundles import stream_deadline_error
from embank_server.errors import Refusal
from embank_server.monitoring.metrics import RouterMetrics
from embank_server.router.shards.channels import Dialer, Headers
from embank_server.router.shards.hedging import Hedging
from embank_server.router.shards.stream_pool import Sent, StreamPool
from embank_server.rpc.hosting.host import Rpc
from embank_server.rpc.hosting.methods import SERVICE
from embank_server.rpc.status import CODES

log = logging.getLogger(__name__)

_VERSION_MEMORY_S = 10.0
_CLOSING_GRACE_S = 60.0

Reply = bytes | memoryview
Answer = TypeVar("Answer")


class Shard:
    """The client of one shard.

    Deadlines are by `perf_counter`. Failures are returned, so that callers can weigh them.
    """

    def __init__(self, address: str, connections: int, metrics: RouterMetrics) -> None:
        self.address = address
        self.hedging = Hedging()
        self.down_because: str | None = None
        self.is_spare = False  # Other shards hold all that it does.
        self.version = 0  # The newest that a replica has reported of late.
        self._version_seen_at = -math.inf
        self._connections = connections
        self._seconds = metrics.shard_seconds.labels(address)
        self._channels: list[grpc.aio.Channel] = []

    async def connect(self, dialer: Dialer) -> None:
        """Replaces the channels. Calls that are under way end on the old ones."""
        old = self._channels
        self._channels = [dialer.open(self.address) for _ in range(self._connections)]
        self._methods: dict[str, Iterator[Any]] = {
            rpc: cycle([channel.unary_unary(f"/{SERVICE}/{rpc}") for channel in self._channels])
            for rpc in ("Lookup", *get_args(Rpc))
        }
        self._streams = StreamPool(self._channels)
        self.is_connected()
        await asyncio.gather(*(channel.close(_CLOSING_GRACE_S) for channel in old))

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))

    def is_connected(self) -> bool:
        return sum(map(_is_ready, self._channels)) > 0

    def saw(self, version: int) -> None:
        """A version that no replica confirms is forgotten: the one that had it may be gone."""
        now = perf_counter()
        if version >= self.version or now > self._version_seen_at + _VERSION_MEMORY_S:
            self.version, self._version_seen_at = version, now

    async def read(
        self, rpc: str, request: bytes, headers: Headers, deadline: float
    ) -> Reply | Refusal:
        """The first answer of any replica, to any call but a lookup."""
        if self.down_because and not self.is_connected():
            return self.no_replica()
        call = partial(self._call, next(self._methods[rpc]), request, headers, deadline)
        if rpc == "ListTables":
            return await self.hedging.first_answer(call, call, deadline)
        return await call()  # These take as long as their tensors are.

    def send(self, request: bytes, headers: Headers, deadline: float) -> Sent:
        """Starts a lookup. Its answer is `prompt_reply`, or else `late_reply`."""
        now = perf_counter()
        sent = Sent(request, headers, deadline, self.hedging.patience_s(deadline - now))
        if self.down_because and not self.is_connected():
            sent.set_result(None)
        else:
            self._streams.send(sent, _earlier(deadline) - now)
        return sent

    def prompt_reply(self, sent: Sent) -> Reply | None:
        """None unless the stream has given a reply."""
        if not (sent.done() and isinstance(reply := sent.result(), memoryview)):
            return None
        self.hedging.note_prompt_answer(took_s := sent.answered_at - sent.sent_at)
        self._seconds.observe(took_s)
        return self._answered(reply)

    async def late_reply(self, sent: Sent) -> Reply | Refusal:
        """The first answer of any replica."""
        if (self.down_because or self.is_spare) and not self.is_connected():
            # Another shard can answer sooner than gRPC would give up on this one.
            self.down_because = self.down_because or "none is connected"
            return self.no_replica()
        method, deadline = next(self._methods["Lookup"]), sent.deadline
        call = partial(self._call, method, sent.request, sent.headers, deadline)

        async def stream() -> Reply | Refusal:
            await asyncio.wait([sent], timeout=_timeout_s(deadline))
            answer = sent.result() if sent.done() else stream_deadline_error()
            if not isinstance(answer, EmbankError):
                return await call() if answer is None else self._answered(answer)
            return self._failed(answer) if answer.reason != "NOT_SERVING" else await call()

        # What is done takes a few turns of the loop to be seen, which is no cause for a hedge.
        waited_s = 0.0 if sent.done() else perf_counter() - sent.sent_at
        answer = await self.hedging.first_answer(stream, call, deadline, waited_s)
        self._seconds.observe(perf_counter() - sent.sent_at)
        return answer

    async def write(
        self, rpc: str, request: bytes, headers: Headers, deadline: float
    ) -> bytes | Refusal:
        """Sends a write once. Raises, instead of returning, if its outcome is unknown."""
        channel = next(filter(_is_ready, self._channels), None)
        if channel is None:
            return self.no_replica()
        try:
            method: Any = channel.unary_unary(f"/{SERVICE}/{rpc}")
            reply: bytes = await method(request, timeout=_timeout_s(deadline), metadata=headers)
        except grpc.aio.AioRpcError as failure:
            error = call_error(failure)
            if refusal := self._refusal(error):
                return refusal
            late = error.code is StatusCode.DEADLINE_EXCEEDED
            raise Refusal(
                "DEADLINE_PASSED" if late else "NOT_SERVING",
                f"shard {self.address} did not answer, so the {rpc.lower()} may or may not have "
                f"been written ({error})",
            ) from None
        return reply

    def no_replica(self) -> Refusal:
        cause = f" ({self.down_because})" if self.down_because else ""
        return Refusal("NOT_SERVING", f"shard {self.address} has no live replica{cause}")

    async def _call(
        self, method: Any, request: bytes, headers: Headers, deadline: float
    ) -> Reply | Refusal:
        try:
            reply: bytes = await method(request, timeout=_timeout_s(deadline), metadata=headers)
        except grpc.aio.AioRpcError as failure:
            return self._failed(call_error(failure))
        return self._answered(reply)

    def _answered(self, answer: Answer) -> Answer:
        if self.down_because:
            self.down_because = None
            log.info("shard %s answers again", self.address)
        return answer

    def _failed(self, error: EmbankError) -> Refusal:
        if error.reason != "NOT_SERVING" and (refusal := self._refusal(error)):
            return self._answered(refusal)
        if error.code is StatusCode.DEADLINE_EXCEEDED and self.is_connected():
            return Refusal("DEADLINE_PASSED", f"shard {self.address} did not answer in time")
        if not self.down_because:
            log.warning("shard %s has no live replica (%s)", self.address, str(error))
        self.down_because = str(error)
        return self.no_replica()

    def _refusal(self, error: EmbankError) -> Refusal | None:
        """None unless a replica refused the call."""
        if error.reason in CODES:
            return Refusal(error.reason, str(error), **error.metadata)
        message = f"shard {self.address}: {error}"
        if error.reason or error.code is StatusCode.UNIMPLEMENTED:
            return Refusal("SERVER_FAULT", message)  # A later release, or no Embank server.
        if error.code is StatusCode.RESOURCE_EXHAUSTED:
            return Refusal("TOO_LARGE", message, limit="max_request_bytes")
        return None


def _is_ready(channel: grpc.aio.Channel) -> bool:
    """Whether the channel is connected. An idle one starts to connect."""
    return channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY


def _earlier(deadline: float) -> float:
    """A deadline a little before the caller's, so that the caller learns which shard was late."""
    return deadline - min(0.05 * (deadline - perf_counter()), 0.05)


def _timeout_s(deadline: float) -> float | None:
    return None if deadline == math.inf else max(_earlier(deadline) - perf_counter(), 1e-6)

"""A request that is answered from the event loop, from its arrival to its reply."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from time import monotonic, monotonic_ns
from typing import Any, TypeVar, get_args

from embank.protobuf.wire import field_header
from embank.v1.lookup_pb2 import LookupStreamResponse, TaggedResponse
from embank_server.access.callers import Callers
from embank_server.access.rights import Rights
from embank_server.access.usage import Usage
from embank_server.errors import no_room
from embank_server.limits import Limits
from embank_server.lookup.errors import reply_too_large
from embank_server.lookup.records import Request
from embank_server.monitoring.metrics import CallMetrics
from embank_server.rpc.status import CODES, as_refusal, error_message, status_of
from embank_server.rpc.waiting import Wait, WaitingRoom
from embank_server.transport import interface
from embank_server.transport.interface import Message, Part

Result = TypeVar("Result")
Reply = Sequence[Any]  # The buffers of a reply, or the whole message as bytes.

_RESPONSES = LookupStreamResponse.RESPONSES_FIELD_NUMBER
_RESPONSE = TaggedResponse.RESPONSE_FIELD_NUMBER
_UINT64 = 2**64 - 1


class Calls:
    """What the calls of one process share. `refuse` and `split` may be used from any thread."""

    def __init__(
        self,
        limits: Limits,
        metrics: CallMetrics,
        callers: Callers,
        on_fatal: Callable[[Exception], object],
    ) -> None:
        self.limits = limits
        self.callers = callers
        self.usage = Usage()
        self.on_fatal = on_fatal
        self.running: dict[int, set[asyncio.Task[Any]]] = {}  # By the transport's id of a call.
        self.waiting_rooms = {
            among: WaitingRoom(among, limits, callers.shares) for among in get_args(Wait)
        }
        self._metrics = metrics

    def on_gone(self, call_id: int) -> None:
        for task in self.running.get(call_id, ()):
            task.cancel()

    def count(self, message: Message, code: str) -> None:
        rpc = message.path.rpartition("/")[2]
        self._metrics.requests.values[rpc, code] += 1
        self.usage.requests[message.caller] += 1
        self._metrics.request_seconds.labels(rpc).observe((monotonic_ns() - message.read_ns) / 1e9)

    def refuse(self, message: Message, tag: int | None, error: Exception | None) -> None:
        """Fails a call, or with a tag one request of its stream. Without an error, it has gone."""
        if error is None:
            is_late = monotonic_ns() > message.deadline_ns - 5_000_000
            self.count(message, "DEADLINE_EXCEEDED" if is_late else "CANCELLED")
            return
        refusal = self.callers.censored(message.caller, as_refusal(error))
        self.count(message, CODES[refusal.reason].name)
        self._metrics.refusals.values[refusal.reason,] += 1
        self.usage.refusals[message.caller, refusal.reason] += 1
        if tag is None:
            message.fail(status_of(refusal))
        else:
            response = TaggedResponse(tag=tag & _UINT64, error=error_message(refusal))
            responses = LookupStreamResponse(responses=[response])
            message.send(responses.SerializeToString(deterministic=True))

    def split(self, bundle: Message, request: Request, reply_bytes: int = 0) -> "Call | None":
        """One request of a stream's message as a call of its own. Without room for it and for
        `reply_bytes`, it is refused."""
        size_bytes, tag = request.body.count, request.tag
        start = request.body.address - request.message.address if size_bytes else 0
        split = bundle.split(Part(start, size_bytes, tag, request.deadline_ns, reply_bytes))
        if isinstance(split, str):
            self.refuse(bundle, tag, no_room(split))
            return None
        return Call(self, split)


class Call:
    """One request that is answered from the event loop.

    Its bytes stay charged until its work has ended, even if its caller has gone.
    """

    def __init__(self, calls: Calls, message: Message) -> None:
        self.calls = calls
        self.message = message
        self.body = message.body
        self.stream_tag = message.tag
        self.reply_bytes = 0  # Reserved so far.
        self._charged_bytes = len(self.body)
        deadline_ns = message.deadline_ns
        self.deadline = math.inf if deadline_ns == interface.NO_DEADLINE else deadline_ns / 1e9

    def rights(self) -> Rights:
        """The caller's rights now, so ask again after a wait. Raises if its token is revoked."""
        return self.calls.callers.rights_of(self.message)

    def remaining_s(self) -> float | None:
        return None if self.deadline == math.inf else self.deadline - monotonic()

    def charge(self, size_bytes: int) -> None:
        """Counts memory against the admission limits. Call it before the memory is taken."""
        if not self.message.reserve(size_bytes):
            raise no_room("bytes")
        self._charged_bytes += size_bytes

    def waiting(self, among: Wait) -> AbstractAsyncContextManager[None]:
        """For a call that waits for a version, or for the store's lock."""
        return self.calls.waiting_rooms[among].holding(self.message, self._charged_bytes)

    def reserve_reply(self, size_bytes: int) -> None:
        if size_bytes > self.calls.limits.max_reply_bytes:
            raise reply_too_large(size_bytes, self.calls.limits)
        self.charge(max(size_bytes - self.reply_bytes, 0))
        self.reply_bytes = max(size_bytes, self.reply_bytes)

    def run(self, work: Coroutine[Any, Any, Sequence[Any] | None]) -> "asyncio.Task[Any]":
        """Answers with what `work` raises, or with the buffers that it returns, joined. If it
        returns None, it has handed the call on."""
        task = asyncio.create_task(work)
        self.calls.running.setdefault(self.message.call_id, set()).add(task)
        task.add_done_callback(self._answer)
        if self.message.is_gone:
            task.cancel()
        return task

    def close(self) -> None:
        self.body = b""
        self.message.close()

    def _answer(self, task: "asyncio.Task[Sequence[Any] | None]") -> None:
        calls, message = self.calls, self.message
        calls.running[message.call_id].remove(task)
        if not calls.running[message.call_id]:
            del calls.running[message.call_id]
        if task.cancelled():
            calls.refuse(message, self.stream_tag, None)
        elif isinstance(error := task.exception(), Exception):
            calls.refuse(message, self.stream_tag, error)
            error.__traceback__ = None  # It would keep the buffers until a garbage collection.
        elif (pieces := task.result()) is None:
            return
        else:
            calls.count(message, "OK")
            message.send(pieces if isinstance(pieces, bytes) else self._joined(pieces))
        self.close()

    def _joined(self, pieces: Sequence[Any]) -> bytes:
        if self.stream_tag is None:
            return b"".join(pieces)
        size_bytes = sum(len(each) if isinstance(each, bytes) else each.nbytes for each in pieces)
        head = TaggedResponse(tag=self.stream_tag & _UINT64).SerializeToString()
        head += field_header(_RESPONSE, size_bytes)
        return b"".join([field_header(_RESPONSES, len(head) + size_bytes), head, *pieces])


async def outcome(work: Future[Result]) -> Result:
    """Awaits work on a thread. If cancelled, it still waits for work that cannot be called off."""
    waiting = asyncio.wrap_future(work)
    try:
        return await asyncio.shield(waiting)
    except asyncio.CancelledError:
        if not work.cancel():
            await asyncio.gather(waiting, return_exceptions=True)
        raise


def stream_tag(request: Request) -> int | None:
    """The tag under which a request is refused, or None if that ends its call."""
    return request.tag if request.is_tagged and not request.state.ends_stream else None

"""The calls of the grpcio transport: admitting their messages, and writing their replies."""

import asyncio
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic, monotonic_ns
from typing import Any, NamedTuple

import grpc

from embank_server.transport import interface
from embank_server.transport.bearer import token_digest
from embank_server.transport.fair_queue import FairQueue
from embank_server.transport.inbox import Inbox, Lookup
from embank_server.transport.interface import Headers, Held, Method, Status, Verdicts, Wiring
from embank_server.transport.ledger import Charge, Pool

Context = grpc.aio.ServicerContext[Any, Any]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.2  # Of a stream that waits for room.
_QUIET_TURNS = 16  # About 100 us.
_DROPPED = Status(grpc.StatusCode.INTERNAL.value[0], "the server dropped this call")
_NO_MESSAGE = Status(
    grpc.StatusCode.UNIMPLEMENTED.value[0], "this method takes exactly one message"
)
_call_ids = itertools.count()


class _Pools(NamedTuple):
    bytes: Pool
    requests: Pool
    streams: Pool

    @classmethod
    def of(cls, most: Held, shares: Mapping[int, float]) -> "_Pools":
        return cls(*(Pool(getattr(most, each), shares, each == "bytes") for each in cls._fields))


class Hub:
    """The state that all calls share. It belongs to the event loop, but for `on_loop`."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.rules = wiring.rules
        self.shares: dict[int, float] = {}
        self.pools = _Pools.of(self.rules.held, self.shares)
        self.health_pools = _Pools.of(self.rules.held_by_health, {})
        self.waiting: FairQueue[Lookup] = FairQueue()
        if isinstance(engine := wiring.engine, interface.Engine):
            self.usual = Inbox(engine.usual, self.shares, wiring.on_fatal, _QUIET_TURNS)
            self.heavy = Inbox(engine.heavy, self.shares, wiring.on_fatal)
            self.waiting = self.usual.waiting
        self._is_announced = False
        self.tokens: Mapping[str, Verdicts] = {}
        self.closed: str | None = None
        self.refused: Counter[tuple[str, str, int]] = Counter()
        self.exchanges: set[Exchange] = set()
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    def on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        if threading.get_ident() == self._thread:
            function(*arguments)
        else:
            self.loop.call_soon_threadsafe(function, *arguments)

    def submit(self, lookup: "Message") -> None:
        if isinstance(self.wiring.engine, interface.Engine):
            self.usual.submit(lookup)
            return
        self.waiting.push(lookup)
        if not self._is_announced:
            self._is_announced = True
            self.loop.call_soon(self._announce, self.wiring.engine)

    def has_backlog(self, queue: FairQueue[Lookup], lookup: "Message") -> bool:
        """See `Rules.backlog_s`."""
        most_ns = min(int(self.rules.backlog_s * 1e9), (lookup.deadline_ns - monotonic_ns()) // 4)
        return queue.would_wait(lookup, most_ns)

    def _announce(self, on_lookups: interface.OnLookups) -> None:
        self._is_announced = False
        on_lookups(self._next_lookup)

    def _next_lookup(self, skipped: Sequence[int]) -> Lookup | None:
        while (caller := self.waiting.next_caller(skipped)) is not None:
            lookup = self.waiting.pop(caller)
            size_bytes = lookup.turn_bytes if lookup else 0
            self.waiting.charge(caller, size_bytes / self.shares.get(caller, 1), size_bytes)
            if lookup:
                return lookup
        return None

    def refuse(self, path: str, name: str, caller: int) -> Status:
        self.refused[path, name, caller] += 1
        return self.wiring.refusals[name]

    def check_token(self, path: str, metadata: Any) -> Status | int:
        """The number of the token's caller, unless it is refused."""
        if (verdicts := self.tokens.get(path)) is None:
            return 0
        verdict = verdicts.get(token_digest(metadata), "unknown_token")
        return self.refuse(path, verdict, 0) if isinstance(verdict, str) else verdict

    def close(self, refusal: str | None) -> None:
        self.closed = refusal
        for exchange in self.exchanges:
            if refusal and exchange.method.reads_stream:
                exchange.end(refusal)

    def unsent(self) -> int:
        return sum(len(each.outbox) + len(each.writing) for each in self.exchanges.copy())


class Message:
    """See `interface.Message`."""

    __slots__ = (
        *("_charge", "_exchange", "_prepaid_bytes", "_reserved", "_slot", "body"),
        *("call_id", "caller", "deadline_ns", "kind", "offset", "path", "place", "queued_ns"),
        *("read_ns", "tag", "_is_requeued"),
    )

    def __init__(self, exchange: "Exchange", body: interface.Bytes) -> None:
        self._exchange = exchange
        self._slot = Charge(exchange.pools.requests, exchange.peer, exchange.caller)
        self._charge = Charge(exchange.pools.bytes, exchange.peer, exchange.caller)
        self._reserved = Charge(exchange.pools.bytes, exchange.peer, exchange.caller)
        self._prepaid_bytes, self._is_requeued = 0, False
        self.body, self.offset, self.place = body, 0, (0, 0)
        self.tag: int | None = None
        self.path, self.call_id, self.caller = exchange.method.path, exchange.id, exchange.caller
        self.kind = interface.Kind.BUNDLE if exchange.method.reads_stream else interface.Kind.UNARY
        self.deadline_ns = exchange.deadline_ns
        self.read_ns = self.queued_ns = monotonic_ns()

    @property
    def connection_id(self) -> str:
        return self._exchange.peer

    @property
    def is_gone(self) -> bool:
        return self._exchange.is_gone

    @property
    def turn_bytes(self) -> int:
        return self._turn_bytes(len(self.body) - self.offset)

    @property
    def held_bytes(self) -> int:
        return self._charge.amount + self._reserved.amount

    def _turn_bytes(self, size_bytes: int) -> int:
        """Only part of a long bundle gets a turn."""
        rules = self._exchange.hub.rules
        return min(size_bytes, rules.bundle_bytes) + rules.overhead_bytes

    def admit(self, size_bytes: int, beside: int = 0) -> str | None:
        """Returns the name of the refusal if there is no room."""
        if not self._slot.grow(1):
            return "requests"
        if not self._charge.grow(size_bytes + self._exchange.hub.rules.overhead_bytes, beside):
            self._slot.release()
            return "bytes"
        self._exchange.open.add(self)
        return None

    def headers(self) -> Headers:
        return Exchange.text_headers(self._exchange.context)

    def reserve(self, size_bytes: int) -> bool:
        credit_bytes = self._prepaid_bytes if self._is_requeued else 0
        return self._reserved.grow(max(size_bytes - credit_bytes, 0), self._charge.counted)

    def split(self, part: interface.Part) -> "Message | str":
        own = memoryview(self.body)[part.start : part.start + part.size_bytes]
        # A view keeps the whole message, of which only this part stays charged.
        split = Message(self._exchange, own if 8 * len(own) > 7 * len(self.body) else bytes(own))
        split.kind, split.tag = interface.Kind.TAGGED, part.tag
        split.read_ns, split.deadline_ns = self.read_ns, part.deadline_ns
        split._prepaid_bytes = part.reply_bytes
        return split.admit(part.size_bytes + part.reply_bytes, self._charge.counted) or split

    def send(self, reply: bytes) -> None:
        exchange = self._exchange
        size_bytes = len(reply) + exchange.hub.rules.overhead_bytes
        charge = Charge(exchange.pools.bytes, exchange.peer, exchange.caller)
        charge.take_from(self._reserved, size_bytes)
        if self.kind != interface.Kind.BUNDLE:  # A bundle may have more to answer.
            charge.take_from(self._charge, size_bytes - charge.amount)
        charge.force(size_bytes - charge.amount)
        exchange.hub.on_loop(exchange.send, reply, charge)

    def fail(self, status: Status) -> None:
        self._exchange.hub.on_loop(self._exchange.fail, status)

    def park(self) -> bool:
        exchange = self._exchange
        if (
            self.kind != interface.Kind.BUNDLE
            or exchange.is_gone
            or exchange.has_room(to_read=False)
        ):
            return False
        exchange.parked.append(self)
        return True

    def resume(self, offset: int) -> None:
        self.place = self.place[0] + self._turn_bytes(offset - self.offset), 0
        self.offset = offset
        self._reserved.release()
        self._exchange.hub.on_loop(self._exchange.submit, self)

    def requeue(self, body: bytes | None = None, is_heavy: bool = False) -> bool:
        hub = self._exchange.hub
        if is_heavy and hub.has_backlog(hub.heavy.waiting, self):
            return False
        self.body, self._is_requeued = self.body if body is None else body, True
        (hub.heavy if is_heavy else hub.usual).submit(self)
        return True

    def close(self) -> None:
        self.body = b""
        for charge in self._slot, self._charge, self._reserved:
            charge.release()
        self._exchange.hub.on_loop(self._exchange.closed, self)


class Exchange:
    """The state of one call, from its headers to its status. It belongs to the event loop."""

    def __init__(self, hub: Hub, method: Method, context: Context, caller: int) -> None:
        self.hub, self.method, self.context, self.caller = hub, method, context, caller
        self.id, self.peer = next(_call_ids), context.peer()
        self.pools = hub.health_pools if method.is_health else hub.pools
        self.began_ns = monotonic_ns()
        remaining_s = context.time_remaining()
        self.deadline_ns = interface.NO_DEADLINE
        if remaining_s is not None and remaining_s < 1 << 30:
            self.deadline_ns = self.began_ns + int(remaining_s * 1e9)
        self.is_gone = False
        self.open: set[Message] = set()
        self.parked: list[Message] = []
        self.outbox: deque[tuple[bytes, Charge]] = deque()
        self.writing: list[Charge] = []
        self._unsent_bytes = self._writes = 0
        self._failure: Status | None = None
        self._slot: Charge | None = None
        self._reader: asyncio.Task[None] | None = None
        self._news: asyncio.Future[None] | None = None
        self._room: asyncio.Event | None = None
        hub.exchanges.add(self)

    @staticmethod
    def text_headers(context: Context) -> Headers:
        metadata: Any = context.invocation_metadata() or ()
        return [(key, value) for key, value in metadata if isinstance(value, str)]

    async def unary(self, request: bytes | None) -> bytes | Status:
        if refusal := self._admit_only(request):
            return refusal
        while self.open and not self.outbox:
            await self._wait()
        if not self.outbox:
            return self._failure or _DROPPED
        reply, charge = self.outbox.popleft()
        self.writing.append(charge)
        return reply

    async def stream(self, request: Any) -> Status | None:
        """Answers all that was read, and returns why the call fails, if it does."""
        if (
            refusal := self._begin_reading()
            if self.method.reads_stream
            else self._admit_only(request)
        ):
            return refusal
        watchdog = asyncio.create_task(self._watch())
        try:
            while self.outbox or self.open or (self._reader and not self._reader.done()):
                await (self._write() if self.outbox else self._wait())
        except grpc.aio.BaseError:  # The caller went during a write.
            return None
        finally:
            watchdog.cancel()
        return self._failure

    def has_room(self, to_read: bool) -> bool:
        held = [each.held_bytes for each in self.open.copy() if to_read or each.tag is not None]
        count, rules = len(held) + len(self.outbox) + len(self.writing), self.hub.rules
        return (
            count < rules.stream_messages
            and sum(held) + self._unsent_bytes <= rules.stream_bytes
            # On a crowded connection, a stream goes on once its replies have been written.
            and self._unsent_bytes <= self.pools.bytes.room(self.peer, self.caller)
        )

    def submit(self, message: Message) -> None:
        if self.method.is_lookup:
            self.hub.submit(message)
        else:
            self.hub.loop.call_soon(self._deliver, message)

    def send(self, reply: bytes, charge: Charge) -> None:
        if self.is_gone:
            charge.release()
        else:
            self._unsent_bytes += charge.amount
            self.outbox.append((reply, charge))
            self._wake()

    def fail(self, status: Status) -> None:
        self._failure = self._failure or status
        if self._reader is not None:
            self._reader.cancel()

    def end(self, refusal: str) -> None:
        if self._reader is not None and not self._reader.done() and self._failure is None:
            self.fail(self._refuse(refusal))

    def closed(self, message: Message) -> None:
        self.open.discard(message)
        self._wake()
        self._make_room()

    def leave(self, _: object = None) -> None:
        """The call has ended."""
        self._abandon()
        self._written()
        self.hub.exchanges.discard(self)

    def _refuse(self, name: str) -> Status:
        return self.hub.refuse(self.method.path, name, self.caller)

    def _abandon(self) -> None:
        """Lets go of all that waits for the caller, but what gRPC is writing."""
        self.is_gone = True
        if self._reader is not None:
            self._reader.cancel()
        if self._slot is not None:
            self._slot.release()
        while self.outbox:
            self.outbox.pop()[1].release()
        while self.parked:
            self.parked.pop().close()
        if self.open:
            self.hub.wiring.on_gone(self.id)

    def _admit_only(self, request: bytes | None) -> Status | None:
        hub, method = self.hub, self.method
        if request is None:
            return _NO_MESSAGE
        refusal = None if method.is_health else hub.closed
        message = Message(self, request)
        if method.is_lookup and hub.has_backlog(hub.waiting, message):
            refusal = refusal or "backlog"
        if refusal := refusal or message.admit(len(request)):
            return self._refuse(refusal)
        self.submit(message)
        return None

    def _begin_reading(self) -> Status | None:
        is_lookup, window_bytes = self.method.is_lookup, self.hub.rules.window_bytes
        kind, amount = ("streams", 1) if is_lookup else ("bytes", window_bytes)
        self._slot = Charge(getattr(self.pools, kind), self.peer, self.caller)
        if refusal := self.hub.closed or (None if self._slot.grow(amount) else kind):
            return self._refuse(refusal)
        self._room = asyncio.Event()
        self._reader = asyncio.create_task(self._read(self._room))
        self._reader.add_done_callback(self._wake)
        return None

    async def _read(self, room: asyncio.Event) -> None:
        hub, path = self.hub, self.method.path
        while (body := await self.context.read()) is not grpc.aio.EOF:
            verdict = hub.check_token(path, self.context.invocation_metadata()) if hub.tokens else 0
            if verdict != self.caller:  # The token has been revoked, or given to another caller.
                self.fail(verdict if isinstance(verdict, Status) else self._refuse("unknown_token"))
                return
            message, give_up_at = Message(self, body), monotonic() + hub.rules.stall_s
            pause_s = _FIRST_PAUSE_S
            while refusal := message.admit(len(body)):
                if monotonic() > give_up_at:
                    self.end(refusal)
                    return
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            self.submit(message)
            del body, message
            while not self.has_room(to_read=True):
                room.clear()
                await room.wait()

    def _deliver(self, message: Message) -> None:
        if not message.park():
            self.hub.wiring.on_message(message)

    async def _write(self) -> None:
        most_bytes = self.hub.rules.bundle_bytes if self.method.is_lookup else 0
        replies: list[bytes] = []
        while self.outbox and (not replies or len(self.outbox[0][0]) < most_bytes):
            reply, charge = self.outbox.popleft()
            most_bytes -= len(reply)
            replies.append(reply)
            self.writing.append(charge)
        reply = b"".join(replies)
        del replies
        await self.context.write(reply)
        self._written()
        self._make_room()

    def _written(self) -> None:
        self._writes += 1
        while self.writing:
            charge = self.writing.pop()
            self._unsent_bytes -= charge.amount
            charge.release()

    def _make_room(self) -> None:
        if self._room is not None:
            self._room.set()
            if self.parked and self.has_room(to_read=False):
                parked, self.parked = self.parked, []
                for message in parked:
                    self.submit(message)

    async def _watch(self) -> None:
        """Looks once a second, which costs far less than a timer for every write."""
        rules, stalled_s, writes = self.hub.rules, 0, -1
        for age_s in itertools.count(1):
            await asyncio.sleep(1)
            stalled_s = stalled_s + 1 if self.writing and self._writes == writes else 0
            writes = self._writes
            if stalled_s >= rules.stall_s:
                # grpcio cannot reset a stream, so the status waits behind the reply being written.
                self._failure = self._refuse("stall")
                self._abandon()
                return
            if rules.age_s is not None and age_s >= rules.age_s:
                self.end("age")

    async def _wait(self) -> None:
        self._news = self.hub.loop.create_future()
        await self._news

    def _wake(self, _: object = None) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

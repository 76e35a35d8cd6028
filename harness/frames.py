"""gRPC calls as bare HTTP/2 frames, for what no gRPC library will send or leave unread."""

import contextlib
import select
import socket
import struct
import time
from dataclasses import dataclass, field
from urllib.parse import unquote

import hpack
from grpc import StatusCode

DATA, HEADERS, _, RESET, SETTINGS, _, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM = ACK = 1
END_HEADERS = 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FIRST_WINDOW, LARGEST_WINDOW, FRAME_BYTES = 65_535, 2**31 - 1, 16_384
ERRORS = (
    *("NO_ERROR", "PROTOCOL_ERROR", "INTERNAL_ERROR", "FLOW_CONTROL_ERROR", "SETTINGS_TIMEOUT"),
    *("STREAM_CLOSED", "FRAME_SIZE_ERROR", "REFUSED_STREAM", "CANCEL", "COMPRESSION_ERROR"),
    *("CONNECT_ERROR", "ENHANCE_YOUR_CALM"),
)
_CODES = {str(code.value[0]): code.name for code in StatusCode}
_INITIAL_WINDOW = 4  # The number of that setting.


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def prefixed(message, flag=0):
    """A message, or its bytes, as it lies in a call."""
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return bytes([flag]) + len(data).to_bytes(4) + data


def request_headers(rpc, headers=None):
    """`rpc` is a path, or a method of Embeddings. A header that is None is left out."""
    path = rpc if rpc.startswith("/") else f"/embank.v1.Embeddings/{rpc}"
    usual = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    usual |= {"te": "trailers", "content-type": "application/grpc"}
    return [(name, text) for name, text in (usual | (headers or {})).items() if text is not None]


@dataclass(eq=False)
class Call:
    id: int
    unsent: memoryview
    closes: bool  # After the last of `unsent`.
    window: int
    frame_bytes: int
    blocks: list = field(default_factory=list)  # Of headers, then of trailers.
    data: bytearray = field(default_factory=bytearray)
    reset: str | None = None
    has_ended: bool = False

    @property
    def outcome(self):
        """The name of its status, or else of its reset. None until then."""
        code = self.blocks[-1].get("grpc-status") if self.blocks else None
        return _CODES.get(code, self.reset)

    @property
    def message(self):
        return unquote(self.blocks[-1].get("grpc-message", ""))

    @property
    def replies(self):
        replies, at = [], 0
        while at < len(self.data):
            size = int.from_bytes(self.data[at + 1 : at + 5])
            replies.append(bytes(self.data[at + 5 : (at := at + 5 + size)]))
        return replies


class Connection:
    """Nothing moves but in `pump` and `wait`. With a `window` of 0, it takes no reply."""

    def __init__(self, address, window=LARGEST_WINDOW):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.calls, self.goaways, self.pongs, self.is_closed = {}, [], 0, False
        self.settings, self.window = None, FIRST_WINDOW
        self.output, self._input = bytearray(PREFACE), bytearray()
        self.encoder, self._decoder, self._sending = hpack.Encoder(), hpack.Decoder(), []
        self.output += frame(SETTINGS, payload=struct.pack(">HI", _INITIAL_WINDOW, window))
        self.output += frame(WINDOW_UPDATE, payload=(LARGEST_WINDOW - FIRST_WINDOW).to_bytes(4))
        self.wait(lambda: self.settings is not None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def start(self, rpc, data=b"", headers=None, closes=True, frame_bytes=FRAME_BYTES):
        id, window = 2 * len(self.calls) + 1, self.settings.get(_INITIAL_WINDOW, FIRST_WINDOW)
        block = self.encoder.encode(request_headers(rpc, headers), huffman=False)
        for at in range(0, len(block), FRAME_BYTES):
            flags = END_HEADERS * (at + FRAME_BYTES >= len(block))
            kind = CONTINUATION if at else HEADERS
            self.output += frame(kind, flags, id, block[at : at + FRAME_BYTES])
        self.calls[id] = call = Call(id, memoryview(data), closes, window, frame_bytes)
        self._sending.append(call)
        return call

    def call(self, *arguments, **options):
        """Returns once it has ended, or the connection has."""
        call = self.start(*arguments, **options)
        self.wait(lambda: call.has_ended)
        return call

    def cancel(self, call):
        call.has_ended = True
        self.output += frame(RESET, 0, call.id, ERRORS.index("CANCEL").to_bytes(4))

    def flush(self):
        self.wait(lambda: not (self._sending or self.output))

    def ping(self):
        """Returns once the server has read all that can be sent before, or has closed."""
        pongs = self.pongs
        self._queue_data()
        self.output += frame(PING, payload=bytes(8))
        self.wait(lambda: self.pongs > pongs)

    def wait(self, condition, timeout_s=100):
        """Until `condition()` is true, or the server has closed the connection."""
        pump_until([self], lambda: self.is_closed or condition(), timeout_s)

    def pump(self):
        """Sends and reads what it can without waiting."""
        self._queue_data()
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self.output[: self.socket.send(self.output)]
        try:
            data = self.socket.recv(1 << 20)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self.is_closed = not data
        self._input += data
        while len(self._input) >= (end := 9 + int.from_bytes(self._input[:3])):
            self._take(*struct.unpack(">BBI", self._input[3:9]), bytes(self._input[9:end]))
            del self._input[:end]
        self._queue_data()

    def _queue_data(self):
        for call in self._sending:
            while call.unsent and not call.has_ended and len(self.output) < 1 << 18:
                size = min(len(call.unsent), call.window, self.window, call.frame_bytes)
                if size <= 0:
                    break
                piece, call.unsent = call.unsent[:size], call.unsent[size:]
                call.window, self.window = call.window - size, self.window - size
                is_last = call.closes and not call.unsent
                self.output += frame(DATA, END_STREAM * is_last, call.id, piece)
                call.closes &= not is_last
            if call.closes and not (call.unsent or call.has_ended):
                self.output += frame(DATA, END_STREAM, call.id)
        self._sending = [call for call in self._sending if call.unsent and not call.has_ended]

    def _take(self, kind, flags, stream, payload):
        call = self.calls.get(stream) or Call(stream, memoryview(b""), False, 0, 0)
        if kind == HEADERS:
            pairs = self._decoder.decode(payload, raw=True)
            call.blocks.append({name.decode(): text.decode("latin-1") for name, text in pairs})
            call.has_ended |= bool(flags & END_STREAM)
        elif kind == DATA:
            call.data += payload
        elif kind == RESET:
            call.reset, call.has_ended = call.reset or ERRORS[int.from_bytes(payload)], True
        elif kind == WINDOW_UPDATE:
            (call if stream else self).window += int.from_bytes(payload)
        elif kind == GOAWAY:
            self.goaways.append(ERRORS[int.from_bytes(payload[4:8])])
        elif kind == PING and flags & ACK:
            self.pongs += 1
        elif kind == PING:
            self.output += frame(PING, ACK, payload=payload)
        elif kind == SETTINGS and not flags & ACK:
            before = (self.settings or {}).get(_INITIAL_WINDOW, FIRST_WINDOW)
            self.settings = (self.settings or {}) | dict(struct.iter_unpack(">HI", payload))
            for each in self._sending:
                each.window += self.settings.get(_INITIAL_WINDOW, FIRST_WINDOW) - before
            self.output += frame(SETTINGS, ACK)


def pump_until(connections, condition, timeout_s=100):
    give_up_at = time.monotonic() + timeout_s
    while True:
        for each in connections:
            if not each.is_closed:
                each.pump()
        if condition():
            return
        assert time.monotonic() < give_up_at, f"still false after {timeout_s} s"
        poll = select.poll()
        for each in connections:
            if not each.is_closed:
                poll.register(each.socket, select.POLLIN | select.POLLOUT * bool(each.output))
        poll.poll(20)

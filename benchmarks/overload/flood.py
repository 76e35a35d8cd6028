"""One request sent over and over as ready-made frames, faster than a native server can answer.

A reply is right if it has the size of one that was checked.
"""

import contextlib
import math
import select
import struct
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tests.support import frames
from tests.support.frames import Connection, frame, prefixed

CONNECTIONS = 4
DEADLINE_S = 1.0
_HEADERS = {"grpc-timeout": f"{DEADLINE_S * 1000:.0f}m"}
_MOST_STREAMS = 3  # The number of that setting.
_BUFFER_BYTES = 1 << 20
_read_header = struct.Struct(">IBI").unpack_from  # The size and the kind, the flags, the stream.


class Flooded(NamedTuple):
    latencies_s: list[float]  # Of the right answers that came in time.
    failures: Counter[str]


class _Hose:
    """One connection."""

    def __init__(
        self, connection: Connection, request: bytes, check: Callable[[bytes], None]
    ) -> None:
        first = connection.call("Lookup", prefixed(request), _HEADERS | {"grpc-timeout": None})
        if first.outcome != "OK":
            raise RuntimeError(f"the first call failed: {first.outcome} {first.message}")
        check(*first.replies)
        connection.call("Lookup", prefixed(request), _HEADERS)
        connection.ping()
        self.socket, self._window = connection.socket, connection.window
        self.most_open = connection.settings.get(_MOST_STREAMS, math.inf)
        self._first_id, self._reply_bytes = 2 * len(connection.calls) + 1, len(first.data)

        # Every header is in HPACK's table by now, so calls differ in nothing but their id.
        block = connection.encoder.encode(frames.request_headers("Lookup", _HEADERS))
        body, pieces = prefixed(request), [frame(frames.HEADERS, frames.END_HEADERS, 0, block)]
        for at in range(0, len(body), frames.FRAME_BYTES):
            is_last = at + frames.FRAME_BYTES >= len(body)
            pieces.append(frame(frames.DATA, is_last, 0, body[at : at + frames.FRAME_BYTES]))
        self._template, self._body_bytes = np.frombuffer(b"".join(pieces), np.uint8), len(body)
        starts = np.cumsum([0, *map(len, pieces[:-1])])
        self._id_bytes = starts[:, None] + np.arange(5, 9)
        self.output, self._input = bytearray(), b""
        self._sent = 0
        self.open: dict[int, float] = {}  # When each was sent.
        self._received: dict[int, int] = {}

    def send(self, count: int, now: float) -> int:
        """Returns how many flow control and the socket had room for."""
        room = -((len(self.output) - _BUFFER_BYTES) // len(self._template))
        count = min(count, room, self._window // self._body_bytes, self.most_open - len(self.open))
        if count > 0:
            ids = self._first_id + 2 * np.arange(self._sent, self._sent + count)
            calls = np.tile(self._template, (count, 1))
            calls[:, self._id_bytes] = ids.astype(">u4").view(np.uint8).reshape(count, 1, 4)
            self.output += calls.data
            self.open.update(dict.fromkeys(ids.tolist(), now))
            self._sent, self._window = self._sent + count, self._window - count * self._body_bytes
        with contextlib.suppress(BlockingIOError):
            del self.output[: self.socket.send(self.output)]
        return max(count, 0)

    def receive(self, flooded: Flooded) -> None:
        try:
            if not (more := self.socket.recv(_BUFFER_BYTES)):
                raise RuntimeError("the server has closed a connection")
        except BlockingIOError:
            return
        data, at, now, received = self._input + more, 0, time.perf_counter(), self._received
        while at + 9 <= len(data):
            head, flags, stream = _read_header(data, at)
            size, kind = head >> 8, head & 255
            if at + 9 + size > len(data):
                break
            at += 9 + size
            if kind == frames.DATA:
                received[stream] = received.get(stream, 0) + size
            elif kind == frames.RESET or (kind == frames.HEADERS and flags & frames.END_STREAM):
                if (sent_at := self.open.pop(stream, None)) is None:
                    continue
                if received.pop(stream, 0) != self._reply_bytes:
                    flooded.failures["refused" if now - sent_at < DEADLINE_S else "late"] += 1
                elif now - sent_at < DEADLINE_S:
                    flooded.latencies_s.append(now - sent_at)
                else:
                    flooded.failures["late"] += 1
            elif kind == frames.WINDOW_UPDATE and not stream:
                self._window += int.from_bytes(data[at - 4 : at])
            elif kind in (frames.PING, frames.SETTINGS) and not flags & frames.ACK:
                echo = data[at - size : at] if kind == frames.PING else b""
                self.output += frame(kind, frames.ACK, 0, echo)
        self._input = data[at:]


def flood(
    address: str,
    request: bytes,
    check: Callable[[bytes], None],
    seconds: tuple[float, float],
    rate: float | None,
    most_open: int,
    sample: Callable[[], None] = lambda: None,
) -> Flooded:
    """`seconds` are those of the warm-up and of the count. Without a `rate`, it keeps `most_open`
    calls open. With one, a call that finds no room when it is due is "not sent"."""
    with ExitStack() as stack:
        hoses = [
            _Hose(stack.enter_context(Connection(address)), request, check)
            for _ in range(CONNECTIONS)
        ]
        started, due, sample_at = time.perf_counter(), [0] * CONNECTIONS, 0.0
        warming, flooded = Flooded([], Counter()), Flooded([], Counter())
        while (elapsed_s := (now := time.perf_counter()) - started) < sum(seconds):
            tally = warming if elapsed_s < seconds[0] else flooded
            for number, hose in enumerate(hoses):
                hose.receive(tally)
                room = most_open // CONNECTIONS - len(hose.open)
                if rate is None:
                    hose.send(room, now)
                    continue
                count = int((elapsed_s * rate + number) / CONNECTIONS) - due[number]
                due[number] += count
                tally.failures["not sent"] += count - hose.send(min(count, room), now)
            if tally is flooded and elapsed_s > sample_at:
                sample_at = elapsed_s + 0.25
                sample()
            writing = [hose.socket for hose in hoses if hose.output]
            select.select([hose.socket for hose in hoses], writing, [], 0.001)
    return Flooded(flooded.latencies_s, +flooded.failures)

"""Batches grpcio's lookups, which are Python objects, for the step."""

import asyncio
import ctypes
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import monotonic_ns
from typing import Protocol

import numpy as np

from embank_server.transport import interface
from embank_server.transport.fair_queue import FairQueue, Queued
from embank_server.transport.interface import Bytes, Lane, Message, Step

# A step that takes longer than this goes to a thread next time. The event loop then keeps reading,
# which lets batches form and brings a backlog to where it can be shed.
_INLINE_NS = 2_000_000
# A lookup that comes this soon after a batch is a sign of load. See `Inbox`.
_LOADED_NS, _MAX_LINGER_NS = 500_000, 4_000_000

# The C API's way to make a bytes object and fill it afterwards. grpcio sends nothing else.
new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_bytes_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


def address_of(body: Bytes) -> int:
    if isinstance(body, bytes):
        return int(_bytes_address(body))
    return int(np.frombuffer(body, np.uint8).ctypes.data)


class Lookup(Queued, Message, Protocol):
    kind: interface.Kind


class ObjectBatch:
    def __init__(self, step: Step, lookups: list[Lookup]) -> None:
        self._step = step
        self._lookups = lookups
        self._replies: dict[int, tuple[Lookup, bytes]] = {}
        self.message = lookups.__getitem__
        self.caller = lookups[0].caller if lookups else 0
        self.took_ns = 0

    def run(self) -> None:
        self._step.messages[: len(self._lookups)] = [
            (
                *(each.offset, address_of(body := each.body), len(body), each.kind),
                *(each.tag or 0, each.is_gone, each.deadline_ns, each.read_ns, each.queued_ns),
            )
            for each in self._lookups
        ]
        self._step(self, len(self._lookups))

    def reserve(self, count: int, loan: object = None) -> int:
        replies, refused = self._step.replies[:count], 0
        addresses = replies["address"]
        for row, (message, size_bytes, _, address) in enumerate(replies.tolist()):
            if size_bytes and not address:
                lookup = self._lookups[message]
                if lookup.reserve(size_bytes):
                    self._replies[row] = lookup, (buffer := new_bytes(None, size_bytes))
                    addresses[row] = _bytes_address(buffer)
                else:
                    addresses[row] = interface.REFUSED
                    refused += 1
        return refused

    def settle(self) -> list[Lookup]:
        """Sends the replies. Returns the messages that the step did not come to."""
        sizes, offsets = self._step.replies["size_bytes"], self._step.messages["next"]
        for row, (lookup, reply) in self._replies.items():
            if sizes[row]:
                lookup.send(reply)
        untouched = []
        for row, lookup in enumerate(self._lookups):
            offset = offsets.item(row)
            if offset == interface.DONE:
                lookup.close()
            elif offset == lookup.offset:
                untouched.append(lookup)
            elif offset != interface.KEPT:
                lookup.resume(offset)
        return untouched


class Inbox:
    """Queues lookups, and runs steps over them.

    Belongs to the event loop. A free step takes what is waiting, so batches grow with load.

    gRPC hands over one message every few turns of the loop, so none would ever be waiting. Under
    load, a batch therefore starts only after `quiet_turns` without a new one. Small lookups would
    otherwise cost half as much again.
    """

    def __init__(
        self,
        lane: Lane,
        shares: Mapping[int, float],
        on_fatal: Callable[[Exception], object],
        quiet_turns: int = 0,
    ) -> None:
        self._quiet_turns = quiet_turns
        self._turns_left = self._ended_ns = self._linger_until_ns = 0
        self._lane = lane
        self._shares = shares
        self._on_fatal = on_fatal
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(lane.permits, "embank-step")
        self._free = [lane.new_step() for _ in range(lane.permits)]
        self.waiting: FairQueue[Lookup] = FairQueue()
        self._is_scheduled = False
        self._was_slow = False

    def submit(self, lookup: Lookup) -> None:
        self.waiting.push(lookup)
        now_ns = lookup.queued_ns
        if not self._is_scheduled and now_ns - self._ended_ns < _LOADED_NS:
            self._linger_until_ns = now_ns + _MAX_LINGER_NS
        self._turns_left = self._quiet_turns if now_ns < self._linger_until_ns else 0
        self._schedule()

    def _schedule(self) -> None:
        if not self._is_scheduled and self._free and self.waiting:
            self._is_scheduled = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        if self._turns_left:
            self._turns_left -= 1
            self._loop.call_soon(self._turn)
            return
        self._is_scheduled, self._linger_until_ns = False, 0
        step, lookups, size_bytes = self._free.pop(), list[Lookup](), 0
        caller = self.waiting.next_caller()
        assert caller is not None
        while len(lookups) < len(step.messages) and size_bytes < self._lane.batch_bytes:
            if (lookup := self.waiting.pop(caller)) is None:
                break
            lookups.append(lookup)
            size_bytes += len(lookup.body) - lookup.offset
        batch = ObjectBatch(step, lookups)
        batch.caller, turn_bytes = caller, sum(each.turn_bytes for each in lookups)
        finish = partial(self._finish, step, batch, turn_bytes)
        if not lookups:
            finish(True)
        elif self._lane.blocks or self._was_slow:

            def done(running: Future[bool]) -> None:
                self._loop.call_soon_threadsafe(finish, running.result())

            self._threads.submit(self._run, batch).add_done_callback(done)
            self._schedule()
        else:
            finish(self._run(batch))

    def _run(self, batch: ObjectBatch) -> bool:
        started = monotonic_ns()
        try:
            batch.run()
        except Exception as error:  # The step answers for each request, so this is a bug.
            self._on_fatal(error)
            return False
        batch.took_ns = monotonic_ns() - started
        self._was_slow = batch.took_ns > _INLINE_NS
        return True

    def _finish(self, step: Step, batch: ObjectBatch, turn_bytes: int, has_run: bool) -> None:
        if has_run:
            for lookup in batch.settle():
                self.waiting.put_back(lookup)
                turn_bytes -= lookup.turn_bytes
            share = self._shares.get(batch.caller, 1)
            self.waiting.charge(batch.caller, batch.took_ns / share, turn_bytes)
            self._free.append(step)
            self._ended_ns = monotonic_ns()
            self._schedule()

"""Makes a stray access in this process fail at once. Import it before the engine.

Numba's bounds checks cover the kernels that take spans, and raise IndexError. The others
take raw addresses, so tables, request buffers, outputs and scratch are put against guard pages.
"""

import functools
import itertools
import math
import os
import sys

import numba
import numpy as np

from embank_kernels import cpu
from tests.kernels.cpu.test_bounds import guarded

# The checks cannot affect these kernels, but are part of the key that they are cached under.
cpu.warm_up()
os.environ["NUMBA_BOUNDSCHECK"] = "1"
numba.config.reload_config()

from embank_server.engine.tables import slabs  # noqa: E402
from embank_server.rpc.transforms import Job  # noqa: E402
from embank_server.store.reader import Store  # noqa: E402
from embank_server.store.tables.bases import Base  # noqa: E402
from embank_server.transport import inbox  # noqa: E402

MAX_REPLY_BYTES = 1 << 20
_LARGEST_ARRAY_BYTES = 40 * MAX_REPLY_BYTES  # A step's tallies, most of which it never touches.
_GUARDED_MODULES = (
    "embank.protobuf.wire",
    "embank_kernels.",
    *(f"embank_server.{name}." for name in ("engine", "lookup", "rpc")),
)
_edges = itertools.cycle(["end", "end", "start"])


def install():
    open_base = Store.open_base

    def open_guarded_base(store, entry, partition=0):
        base = open_base(store, entry, partition)
        index = None if base.index is None else _copy(base.index, "end")
        return Base(_copy(base.rows, "end"), index, None, partition, base.partitions)

    Store.open_base = open_guarded_base
    slabs.zeros = functools.partial(_allocate, fill=0)
    frombuffer = np.frombuffer
    _replace("empty", _allocate)
    _replace("zeros", slabs.zeros)
    _replace("frombuffer", lambda *arguments: _copy(frombuffer(*arguments), next(_edges)))
    _guard_messages_and_replies()
    _guard_results_of_transforms()


def _guard_results_of_transforms():
    run = Job.run

    def run_on_stand_ins(job):
        def write(*gaps):
            stand_ins = [_allocate(gap.shape, gap.dtype) for gap in gaps]
            job.transform.write(*stand_ins)
            for gap, stand_in in zip(gaps, stand_ins, strict=True):
                gap[...] = stand_in

        return run(job._replace(transform=job.transform._replace(write=write)))

    Job.run = run_on_stand_ins


def _guard_messages_and_replies():
    run, reserve, settle = (
        getattr(inbox.ObjectBatch, name) for name in ("run", "reserve", "settle")
    )

    def run_on_copies(batch):
        for lookup in batch._lookups:
            if isinstance(lookup.body, bytes) and lookup.body:
                body = _copy(np.ndarray(len(lookup.body), np.uint8, lookup.body), next(_edges))
                lookup.body = memoryview(body)
        batch.stand_ins = {}
        run(batch)

    def reserve_stand_ins(batch, count):
        refused = reserve(batch, count)
        for row in batch._replies.keys() - batch.stand_ins.keys():
            stand_in = batch.stand_ins[row] = _allocate(len(batch._replies[row][1]), np.uint8)
            batch._step.replies["address"][row] = stand_in.ctypes.data
        return refused

    def settle_stand_ins(batch):
        for row, stand_in in getattr(batch, "stand_ins", {}).items():
            batch._replies[row] = batch._replies[row][0], stand_in.tobytes()
        return settle(batch)

    inbox.ObjectBatch.run, inbox.ObjectBatch.reserve = run_on_copies, reserve_stand_ins
    inbox.ObjectBatch.settle = settle_stand_ins


def _replace(name, guarding):
    plain = getattr(np, name)

    def either(*arguments, **options):
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith(_GUARDED_MODULES)
        return (guarding if ours else plain)(*arguments, **options)

    setattr(np, name, either)


def _allocate(shape, dtype, fill=0xA5):
    axes = [int(axis) for axis in (shape if isinstance(shape, tuple | list) else [shape])]
    size_bytes = math.prod(axes) * np.dtype(dtype).itemsize
    assert size_bytes <= _LARGEST_ARRAY_BYTES, f"a small request allocates {axes} of {dtype}"
    return guarded(axes, dtype, next(_edges), fill) if size_bytes else np.empty(axes, dtype)


def _copy(array, edge):
    copy = guarded(array.shape, array.dtype, edge)
    copy[...] = array
    return copy

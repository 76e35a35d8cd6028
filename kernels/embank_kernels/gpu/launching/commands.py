"""A list of copies, launches and waits, which one compiled call hands to NVIDIA's driver.

A torch op or Triton's launcher costs the host more than a small kernel costs the GPU, and needs
the GIL. A list is int64s: records end to end, each of which starts with its kind and its length.
This one copies 64 bytes, runs 3 programs of a kernel that takes one parameter, and waits:

    COPY    5  target source 64
    LAUNCH  9  function threads shared_bytes 3  parameter 0 0
    SPIN    3  0
"""

import functools
from enum import IntEnum
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import emit_scratch, instruction
from embank_kernels.cpu.records import viewer
from embank_kernels.records import Record


class Kind(IntEnum):
    COPY = 0
    LAUNCH = 1
    SPIN = 2  # Waits for the stream on a busy core, which wakes soonest.
    SLEEP = 3  # Waits for it on an event that blocks.


class Copy(Record):
    kind: Kind
    words: int
    target: int
    source: int
    size_bytes: int


class Wait(Record):
    kind: Kind
    words: int
    event: int


class Binary(Record):
    """A variant of a kernel, loaded onto one GPU. It is how each of its launches starts."""

    kind: Kind
    words: int
    function: int
    threads: int
    shared_bytes: int

    @functools.cached_property
    def as_words(self) -> list[int]:
        return [int(getattr(self, name)) for name in self.hints]


class Launch(Record):
    """The kernel's parameters follow it, and then SCRATCH_PARAMETERS."""

    binary: Binary
    programs: int


class Functions(Record):
    """The addresses of the driver's. Each takes integers and pointers, and returns a status."""

    cuMemcpyAsync: int
    cuLaunchKernel: int
    cuStreamSynchronize: int
    cuEventRecord: int
    cuEventSynchronize: int


# Triton adds the addresses of two scratch areas to a kernel's parameters. No kernel here uses them.
SCRATCH_PARAMETERS = "global_scratch", "profile_scratch"
MAX_PARAMETERS = 32
COPY_WORDS, WAIT_WORDS, LAUNCH_WORDS = (each.dtype.itemsize // 8 for each in (Copy, Wait, Launch))
copy_at, wait_at, launch_at = viewer(Copy), viewer(Wait), viewer(Launch)

_INT64 = ir.IntType(64)
_MAX_PROGRAMS = 2**31 - 1
_INVALID_VALUE = 1  # The driver's status.


@intrinsic  # type: ignore[untyped-decorator]
def _call(context: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address. With ctypes, Numba could not cache the caller."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        words = [builder.extract_value(given[1], place) for place in range(len(arguments))]
        prototype = ir.FunctionType(ir.IntType(32), [_INT64] * len(words))
        return builder.call(builder.inttoptr(given[0], prototype.as_pointer()), words)

    return types.int32(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@instruction(types.int64, types.int64)
def _addresses_of_words(builder: Any, first: Any) -> Any:
    """The driver takes a kernel's parameters as an array of their addresses."""
    array = builder.bitcast(emit_scratch(builder, 8 * MAX_PARAMETERS), _INT64.as_pointer())
    for place in range(MAX_PARAMETERS):
        builder.store(builder.add(first, _INT64(8 * place)), builder.gep(array, [_INT64(place)]))
    return builder.ptrtoint(array, _INT64)


@routine
def _launch(driver: Functions, at: int, stream: int) -> Any:
    launch = launch_at(at)
    if launch.programs > _MAX_PROGRAMS:
        return _INVALID_VALUE
    binary, parameters = launch.binary, _addresses_of_words(at + 8 * LAUNCH_WORDS)
    shape = launch.programs, 1, 1, binary.threads, 1, 1, binary.shared_bytes
    return _call(driver.cuLaunchKernel, (binary.function, *shape, stream, parameters, 0))


@EntryPoint
def run_commands(driver: Functions, first: int, end: int, stream: int) -> int:
    """Runs the commands from the address `first` up to `end`, and skips those with nothing to do.

    Stops at the first that fails, and returns the driver's status, which is 0 for success. The
    calling thread needs a current context.
    """
    at, status = first, 0
    while at < end and status == 0:
        copy, wait = copy_at(at), wait_at(at)
        if copy.kind == Kind.COPY and copy.size_bytes:
            arguments = copy.target, copy.source, copy.size_bytes, stream
            status = _call(driver.cuMemcpyAsync, arguments)
        elif copy.kind == Kind.LAUNCH and launch_at(at).programs:
            status = _launch(driver, at, stream)
        elif wait.kind == Kind.SPIN:
            status = _call(driver.cuStreamSynchronize, (stream,))
        elif wait.kind == Kind.SLEEP:
            status = _call(driver.cuEventRecord, (wait.event, stream))
            if status == 0:
                status = _call(driver.cuEventSynchronize, (wait.event,))
        at += 8 * copy.words
    return status

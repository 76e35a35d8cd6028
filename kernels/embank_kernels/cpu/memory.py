"""Scalar access to memory by its address, for use inside kernels. Nothing here checks bounds."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def instruction(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *arguments)`, which writes LLVM IR, callable from kernels."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if returns == types.void else value

        @functools.wraps(emit)  # Numba reads the parameters, with its context in the first place.
        def type_call(context: Any, *given: Any) -> Any:
            return returns(*takes), generate

        return intrinsic(type_call)

    return decorate


@instruction(types.int64, types.int64)
def load_int64(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _INT64.as_pointer()), align=8)


@instruction(types.int64, types.int64)
def load_acquire(builder: Any, address: Any) -> Any:
    """An int64, and with it all that its writer stored before `store_release`."""
    return builder.load_atomic(builder.inttoptr(address, _INT64.as_pointer()), "acquire", 8)


@instruction(types.void, types.int64, types.int64)
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, builder.inttoptr(address, _INT64.as_pointer()), "release", 8)


def emit_scratch(builder: Any, size_bytes: int) -> Any:
    """A pointer to uninitialized memory on the kernel's stack, which starts on a cache line."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.IntType(8), size_bytes)
    memory.align = CACHE_LINE
    return memory


def emit_prefetch(builder: Any, address: Any, level: int = 1, to_write: bool = False) -> None:
    """Asks for the line at `address`, which need not be valid, in the cache of that level."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    write, locality, data = _INT32(int(to_write)), _INT32(4 - level), _INT32(1)
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [pointer, write, locality, data])


@instruction(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    emit_prefetch(builder, address)


@instruction(types.int64, types.int64)
def load_int32(builder: Any, address: Any) -> Any:
    value = builder.load(builder.inttoptr(address, _INT32.as_pointer()), align=1)
    return builder.sext(value, _INT64)


@instruction(types.float32, types.int64)
def load_float(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.FloatType().as_pointer()), align=1)


@instruction(types.void, types.int64, types.float32)
def store_float(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)

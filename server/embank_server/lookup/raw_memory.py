"""For use inside kernels: bytes at any alignment by their address, unchecked, and the clock."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from embank_kernels.cpu.memory import instruction

_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


@instruction(types.int64, types.int64)
def load_byte(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(builder.inttoptr(address, _BYTE.as_pointer())), _INT64)


@instruction(types.void, types.int64, types.int64)
def store_byte(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, _BYTE), builder.inttoptr(address, _BYTE.as_pointer()))


@instruction(types.void, types.int64, types.int64)
def store_int32(builder: Any, address: Any, value: Any) -> None:
    target = builder.inttoptr(address, _INT32.as_pointer())
    builder.store(builder.trunc(value, _INT32), target, align=1)


@instruction(types.void, types.int64, types.float64)
def store_double(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


@instruction(types.float64, types.int64)
def load_double(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.DoubleType().as_pointer()), align=1)


@instruction(types.int64, types.int64)
def load_unaligned_int64(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _INT64.as_pointer()), align=1)


@instruction(types.void, types.int64, types.int64, types.int64)
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = [builder.inttoptr(each, cgutils.voidptr_t) for each in (target, source)]
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@instruction(types.void, types.int64, types.int64)
def clear(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, cgutils.voidptr_t), size, 0)


@instruction(types.int32, types.int64, types.int64, types.int64)
def compare(builder: Any, first: Any, second: Any, size: Any) -> Any:
    """0 if the bytes are the same."""
    signature = ir.FunctionType(_INT32, [cgutils.voidptr_t, cgutils.voidptr_t, _INT64])
    memcmp = cgutils.get_or_insert_function(builder.module, signature, "memcmp")
    pointers = [builder.inttoptr(each, cgutils.voidptr_t) for each in (first, second)]
    return builder.call(memcmp, [*pointers, size])


@instruction(types.int64)
def now_ns(builder: Any) -> Any:
    """As `time.monotonic_ns`."""
    moment = cgutils.alloca_once(builder, _INT64, 2)
    signature = ir.FunctionType(_INT32, [_INT32, moment.type])
    clock_gettime = cgutils.get_or_insert_function(builder.module, signature, "clock_gettime")
    builder.call(clock_gettime, [_INT32(time.CLOCK_MONOTONIC), moment])
    seconds, rest = builder.load(moment), builder.load(builder.gep(moment, [_INT64(1)]))
    return builder.add(builder.mul(seconds, _INT64(10**9)), rest)

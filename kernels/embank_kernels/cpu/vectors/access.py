"""Loads and stores in `@vectorized` functions, at any alignment and exact to the last lane."""

from typing import Any

from embank_kernels.cpu.memory import emit_prefetch, emit_scratch
from embank_kernels.cpu.vectors.flow import branch
from embank_kernels.cpu.vectors.values import I64, LANES, Value, size_of, type_of


def prefetch_line(address: Value, level: int = 1, to_write: bool = False) -> None:
    emit_prefetch(address.builder, address.llvm, level, to_write)


def scratch(beside: Value, size_bytes: int) -> Value:
    """The address of `emit_scratch`'s memory."""
    builder = beside.builder
    return Value(builder, builder.ptrtoint(emit_scratch(builder, size_bytes), I64))


def load(address: Value, element: Any, lanes: int = LANES, count: Value | None = None) -> Value:
    """With a `count` below `lanes`, the other lanes are zero and their memory is not touched."""
    if count is not None:
        return branch(
            count < lanes,
            lambda: _load_part(address, element, lanes, count),
            lambda: load(address, element, lanes),
        )
    pointer = address.builder.inttoptr(address.llvm, type_of(element, lanes).as_pointer())
    return Value(address.builder, address.builder.load(pointer, align=1))


def store(address: Value, vector: Value, count: Value | None = None) -> None:
    """Writes the first `count` lanes, or all."""
    if count is not None:
        branch(
            count < vector.lanes,
            lambda: _store_part(address, vector, count),
            lambda: store(address, vector),
        )
        return
    pointer = address.builder.inttoptr(address.llvm, vector.llvm.type.as_pointer())
    address.builder.store(vector.llvm, pointer, align=1)


# Masked loads and stores of small elements are a branch per lane without AVX-512. These two take
# a branch per bit of `count`.
def _load_part(address: Value, element: Any, lanes: int, count: Value) -> Value:
    half = lanes // 2
    if not half:
        return address.constant(element, [0])
    rest = _load_part(address + (count & half) * size_of(element), element, half, count)
    return branch(
        (count & half) > 0,
        lambda: load(address, element, half).join(rest),
        lambda: rest.join(address.constant(element, [0] * half)),
    )


def _store_part(address: Value, vector: Value, count: Value) -> None:
    if vector.lanes == 1:
        return
    low, high = vector.halves()

    def store_low() -> Value:
        store(address, low)
        return high

    rest = branch((count & low.lanes) > 0, store_low, lambda: low)
    _store_part(address + (count & low.lanes) * size_of(vector.element), rest, count)

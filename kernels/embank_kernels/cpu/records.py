"""Teaches Numba the types of `embank_kernels.records`.

In a kernel, a record is a pointer, and a span a pointer and a length. Numba's own structured arrays
cannot hold an array, so a stage would take a dozen of them by position.
"""

import operator
from collections.abc import Callable
from enum import IntEnum
from typing import Any, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    lower_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

from embank_kernels.cpu.memory import emit_scratch
from embank_kernels.records import Byte, Float32, Item, Record, Span, dtype_of, is_ref, is_subclass

_INT64 = ir.IntType(64)
_NUMBERS = {int: types.int64, bool: types.boolean, float: types.float64}
_NUMBERS |= {Float32: types.float32, Byte: types.uint8}


class RecordType(types.Type):  # type: ignore[misc]
    def __init__(self, record: type[Record]) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__qualname__}")


class SpanType(types.IterableType):  # type: ignore[misc]
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Span[{'&' * is_ref(item)}{numba_type(item)}]")

    @property
    def iterator_type(self) -> Any:
        return _IteratorType(self)


class _IteratorType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, span: SpanType) -> None:
        self.span = span
        super().__init__(f"iter({span})", numba_type(span.item))


def numba_type(hint: Any) -> Any:
    """What a kernel makes of a field, an item or an argument with this annotation."""
    if hint in _NUMBERS:
        return _NUMBERS[hint]
    if is_subclass(hint, IntEnum):
        return types.IntEnumMember(hint, types.int64)
    if is_subclass(hint, Record):
        return RecordType(hint)
    return SpanType(*get_args(hint)) if get_origin(hint) is Span else numba_type(hint.__origin__)


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: RecordType) -> None:
        super().__init__(manager, kind, cgutils.voidptr_t)


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, [("start", types.voidptr), ("length", types.int64)])


@register_model(_IteratorType)
class _IteratorModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _IteratorType) -> None:
        members = [("span", kind.span), ("index", types.EphemeralPointer(types.int64))]
        super().__init__(manager, kind, members)


def _span(builder: Any, start: Any, length: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, [start, length])


def _load(context: Any, builder: Any, hint: Any, pointer: Any) -> Any:
    if is_subclass(hint, Record):
        return pointer
    if shape := dtype_of(hint).shape:
        return _span(builder, pointer, _INT64(shape[0]))
    stored = _INT64 if hint is bool else context.get_value_type(numba_type(hint))
    value = builder.load(builder.bitcast(pointer, stored.as_pointer()))
    return cgutils.is_not_null(builder, value) if hint is bool else value


def _store(builder: Any, hint: Any, pointer: Any, value: Any) -> None:
    if is_subclass(hint, Record):
        cgutils.raw_memmove(builder, pointer, value, _INT64(hint.dtype.itemsize), 1)
    else:
        value = builder.zext(value, _INT64) if hint is bool else value
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()))


# Records.


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):  # type: ignore[misc]
    key = RecordType

    def generic_resolve(self, kind: RecordType, name: str) -> Any:
        return numba_type(kind.record.hints[name]) if name in kind.record.hints else None


def _field(builder: Any, kind: Any, record: Any, name: str) -> tuple[Any, Any]:
    """Its annotation, and a pointer to it."""
    offset = kind.record.dtype.fields[name][1]
    return kind.record.hints[name], builder.gep(record, [_INT64(offset)], inbounds=True)


@lower_getattr_generic(RecordType)  # type: ignore[untyped-decorator]
def _get_field(context: Any, builder: Any, kind: Any, record: Any, name: str) -> Any:
    return _load(context, builder, *_field(builder, kind, record, name))


@lower_setattr_generic(RecordType)  # type: ignore[untyped-decorator]
def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    hint, pointer = _field(builder, signature.args[0], arguments[0], name)
    value = context.cast(builder, arguments[1], signature.args[1], numba_type(hint))
    _store(builder, hint, pointer, value)


@intrinsic  # type: ignore[untyped-decorator]
def zero(typing: Any, record: Any) -> Any:
    """Sets all of a record's fields to zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cgutils.memset(builder, arguments[0], _INT64(record.record.dtype.itemsize), 0)
        return context.get_dummy_value()

    return types.void(record), generate


def viewer(record: type[Record]) -> Any:
    """Makes the function by which a kernel sees the memory at an address as this record."""

    def view(typing: Any, address: Any) -> Any:
        return numba_type(record)(types.int64), generate

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return intrinsic(view)


# Spans.


def spanner(item: type[Item]) -> Callable[[int, int], Span[Item]]:
    """Makes the function by which a kernel sees `length` such records from an address on."""

    def view(typing: Any, address: Any, length: Any) -> Any:
        return SpanType(item)(types.int64, types.int64), generate

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _span(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1])

    return intrinsic(view)  # type: ignore[no-any-return]


@templates.infer_getattr
class _SpanAttributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = SpanType

    def resolve_address(self, kind: SpanType) -> Any:
        return types.int64


def _typed(function: Any, signature_for: Any) -> None:
    """Lets a kernel call `function` on a span, with the signature for that span and the rest."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, takes: Any, named: Any) -> Any:
            return signature_for(*takes) if isinstance(takes[0], SpanType) else None

    templates.infer_global(function, types.Function(Template))


def _getitem_signature(span: Any, index: Any) -> Any:
    if index == types.slice2_type:
        return span(span, index)
    return numba_type(span.item)(span, types.int64)


_typed(len, lambda span: types.int64(span))
_typed(operator.getitem, _getitem_signature)
_typed(operator.setitem, lambda span, *_: types.void(span, types.int64, numba_type(span.item)))


def _item(context: Any, builder: Any, kind: Any, span: Any, index: Any, spare: int = 0) -> Any:
    """A pointer to an item, which may be up to `spare` past the last."""
    if context.enable_boundscheck:
        length = builder.add(builder.extract_value(span, 1), _INT64(spare))
        cgutils.do_boundscheck(context, builder, index, length)
    items = ir.ArrayType(ir.IntType(8), dtype_of(kind.item).itemsize).as_pointer()
    start = builder.bitcast(builder.extract_value(span, 0), items)
    return builder.bitcast(builder.gep(start, [index], inbounds=True), cgutils.voidptr_t)


@lower_getattr(SpanType, "address")  # type: ignore[untyped-decorator]
def _address(context: Any, builder: Any, kind: Any, span: Any) -> Any:
    return builder.ptrtoint(builder.extract_value(span, 0), _INT64)


@lower_builtin(len, SpanType)  # type: ignore[untyped-decorator]
def _length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)  # type: ignore[untyped-decorator]
def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    return _load(context, builder, kind.item, _item(context, builder, kind, *arguments))


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)  # type: ignore[untyped-decorator]
def _set_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, (span, index, value) = signature.args[0], arguments
    _store(builder, kind.item, _item(context, builder, kind, span, index), value)
    return context.get_dummy_value()


@lower_builtin(operator.getitem, SpanType, types.SliceType)  # type: ignore[untyped-decorator]
def _get_slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, span = signature.args[0], arguments[0]
    bounds = context.make_helper(builder, signature.args[1], arguments[1])
    is_open = builder.icmp_signed("==", bounds.stop, _INT64(2**63 - 1))
    stop = builder.select(is_open, builder.extract_value(span, 1), bounds.stop)
    _item(context, builder, kind, span, stop, spare=1)
    start = _item(context, builder, kind, span, bounds.start, spare=1)
    return _span(builder, start, builder.sub(stop, bounds.start))


@lower_builtin("getiter", SpanType)  # type: ignore[untyped-decorator]
def _iterate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index = cgutils.alloca_once_value(builder, _INT64(0))
    return cgutils.make_anonymous_struct(builder, [arguments[0], index])


@lower_builtin("iternext", _IteratorType)  # type: ignore[untyped-decorator]
@iternext_impl(RefType.UNTRACKED)  # type: ignore[untyped-decorator]
def _next_item(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    kind, (span, counter) = signature.args[0].span, cgutils.unpack_tuple(builder, arguments[0], 2)
    index = builder.load(counter)
    result.set_valid(has_more := builder.icmp_signed("<", index, builder.extract_value(span, 1)))
    with builder.if_then(has_more):
        item = _item(context, builder, kind, span, index)
        result.yield_(_load(context, builder, kind.item, item))
        builder.store(builder.add(index, _INT64(1)), counter)


STACK_LENGTH = 64


@intrinsic  # type: ignore[untyped-decorator]
def stack_ints(typing: Any) -> Any:
    """STACK_LENGTH uninitialized integers, which last until the calling kernel returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _span(builder, emit_scratch(builder, 8 * STACK_LENGTH), _INT64(STACK_LENGTH))

    return numba_type(Span[int])(), generate


# From Python.


def _unbox(kind: Any, given: Any, unboxer: Any) -> Any:
    """Refuses an object of another size. The rest is left to mypy, since it would take time."""
    context, builder, api = unboxer.context, unboxer.builder, unboxer.pyapi
    hint: Any = kind.record if isinstance(kind, RecordType) else operator.getitem(Span, kind.item)  # type: ignore[call-overload]
    view = api.alloca_buffer()
    failed = cgutils.alloca_once_value(builder, cgutils.true_bit)
    value = cgutils.alloca_once(builder, context.get_value_type(kind))
    with builder.if_then(cgutils.is_null(builder, api.get_buffer(given, view))):
        words = builder.bitcast(view, _INT64.as_pointer())  # A Py_buffer starts: buf, obj, len.
        start, size = (builder.load(builder.gep(words, [_INT64(at)])) for at in (0, 2))
        api.release_buffer(view)
        fits = builder.icmp_signed("==", size, _INT64(dtype_of(hint).itemsize))
        with builder.if_else(fits) as (then, otherwise):
            with then:
                pointer = builder.inttoptr(start, cgutils.voidptr_t)
                builder.store(_load(context, builder, hint, pointer), value)
                builder.store(cgutils.false_bit, failed)
            with otherwise:
                api.err_set_string("PyExc_TypeError", f"expected {kind}")
    return NativeValue(builder.load(value), is_error=builder.load(failed))


unbox(RecordType)(_unbox)
unbox(SpanType)(_unbox)

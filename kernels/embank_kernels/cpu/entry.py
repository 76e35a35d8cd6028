"""Entry points: the kernels that Python calls, each compiled for its annotated signature.

Numba's dispatcher compiles again for every dtype, rank, alignment and writability, and cannot type
bf16 or FP8 at all. An entry point bypasses it and sees an array as just the start of its data, so
the caller answers for dtype, size and contiguity. Records and spans keep their types.

A kernel may call an entry point too. That is a call through a pointer, so each is compiled once
and apart, where Numba would compile it again as part of every caller.
"""

import contextlib
import ctypes
import functools
import inspect
import logging
import operator
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Generic, ParamSpec, TypeVar, get_type_hints

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.extending import NativeValue, lower_builtin, lower_cast, models, register_model, unbox

from embank_kernels.cpu.jit import kernel, routine
from embank_kernels.cpu.processor import require_fp16_conversion
from embank_kernels.cpu.records import SpanType, numba_type

log = logging.getLogger(__name__)

Takes = ParamSpec("Takes")
Returns = TypeVar("Returns")

_MAX_AXES = 64  # NumPy's limit.


class _AddressType(types.Integer):  # type: ignore[misc]
    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.promote if other == types.int64 else None


class _PointerType(types.CPointer):  # type: ignore[misc]
    pass


register_model(_AddressType)(models.IntegerModel)
register_model(_PointerType)(models.PointerModel)

# Python passes an array or None for these. The kernel gets an integer, which is 0 for None, ...
Address = Annotated[Any, _AddressType("int64")]
# ... or a pointer to index.
Int64s = Annotated[Any, _PointerType(types.int64)]

_SCALARS = {int: types.int64, bool: types.boolean, float: types.float32}
_RETURNS = {int: types.int64, bool: types.boolean, type(None): types.void}
_declared: list["EntryPoint[..., Any]"] = []
_HELPER = f"""
import sys
for module in sys.argv[1:]:
    __import__(module)
for entry_point in reversed(sys.modules["{__name__}"]._declared):
    entry_point.compile()
"""


class EntryPoint(Generic[Takes, Returns]):
    """Decorates a kernel that returns numbers or nothing. It compiles on first use.

    Another kernel may call it, by its plain name, if it returns an int, a bool or nothing.
    """

    def __init__(self, function: Callable[Takes, Returns]) -> None:
        hints = get_type_hints(function, include_extras=True)
        self._returns = _RETURNS.get(hints.pop("return"))
        self._takes = tuple(map(_argument_type, hints.values()))
        self.dispatcher: Any = kernel(_nrt=False, no_cfunc_wrapper=True)(function)
        self._pointer = ctypes.c_void_p()  # To its machine code, for other kernels.
        if self._returns is not None:
            self._offer_to_kernels(function, self._returns(*self._takes))
        _declared.append(self)

    @functools.cached_property
    def compiled(self) -> Callable[Takes, Returns]:
        for callee in _entry_points_called_by(self.dispatcher.py_func):
            _ = callee.compiled
        return self.compile()

    def compile(self) -> Callable[Takes, Returns]:
        """Of this one alone. It must not run until those that it calls are compiled too."""
        require_fp16_conversion()
        signature = self._takes if self._returns is None else self._returns(*self._takes)
        function: Callable[Takes, Returns] = self.dispatcher.compile(signature)
        result = self.dispatcher.overloads[self._takes]
        self._pointer.value = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        return function

    if TYPE_CHECKING:

        def __call__(self, *takes: Takes.args, **named: Takes.kwargs) -> Returns: ...

    else:  # Unlike a method, this runs no Python on the way to the kernel.
        __call__ = property(operator.attrgetter("compiled"))

    def _offer_to_kernels(self, function: Any, signature: Any) -> None:
        symbol = f"{function.__module__}.{function.__qualname__}.pointer"
        binding.add_symbol(symbol, ctypes.addressof(self._pointer))

        class Template(templates.AbstractTemplate):  # type: ignore[misc]
            key = symbol

            def generic(self, takes: Any, named: Any) -> Any:
                return signature.replace(pysig=inspect.signature(function))

        def call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            convention, types_ = context.call_conv, (signature.return_type, signature.args)
            kind = convention.get_function_type(*types_).as_pointer()
            pointer = builder.module.globals.get(symbol)
            callee = builder.load(pointer or ir.GlobalVariable(builder.module, kind, symbol))
            status, value = convention.call_function(builder, callee, *types_, arguments)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        self._numba_type_ = types.Function(Template)
        lower_builtin(symbol, types.VarArg(types.Any))(call)


def _argument_type(hint: Any) -> Any:
    own = getattr(hint, "__metadata__", [None])[0]
    return own if isinstance(own, types.Type) else _SCALARS.get(hint) or numba_type(hint)


def _entry_points_called_by(function: Any) -> Iterator[EntryPoint[..., Any]]:
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, EntryPoint):
            if value.dispatcher.py_func is not function:
                yield value
        elif getattr(value, "py_func", function) is not function:  # A routine.
            yield from _entry_points_called_by(value.py_func)


# For a function that only entry points call.
subroutine = functools.partial(routine, forceinline=True)


def warm_up() -> None:
    """Compiles, or loads from the cache, every entry point.

    Numba compiles on one thread. So once compiling proves necessary, a second process fills the
    cache from the other end of the list.
    """
    with contextlib.ExitStack() as stack:
        is_compiling = False
        for entry_point in _declared:
            is_new = not entry_point.dispatcher.overloads
            entry_point.compile()
            if is_new and entry_point.dispatcher.stats.cache_misses and not is_compiling:
                is_compiling = True
                log.info("compiling the kernels for this CPU, which only a first start needs")
                if os.cpu_count() == 1:
                    continue
                modules = dict.fromkeys(each.dispatcher.__module__ for each in _declared)
                command = [sys.executable, "-P", "-c", _HELPER, *modules]
                # Whatever goes wrong there, this process compiles the rest.
                helper = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
                stack.callback(helper.kill)
    for entry_point in _declared:
        _ = entry_point.compiled


def _unbox_array(kind: Any, given: Any, unboxer: Any) -> Any:
    context, builder = unboxer.context, unboxer.builder
    any_array = types.Array(types.uint8, _MAX_AXES, "C")
    with builder.goto_entry_block():  # Numba would fill its kilobyte with zeros, on every call.
        room = builder.alloca(context.get_value_type(any_array))
    array = context.make_array(any_array)(context, builder, ref=room)
    array.data = array.data.type(None)
    signature = ir.FunctionType(cgutils.int32_t, [given.type, cgutils.voidptr_t])
    describe = cgutils.get_or_insert_function(builder.module, signature, "numba_adapt_ndarray")
    status = builder.call(describe, [given, builder.bitcast(room, cgutils.voidptr_t)])
    is_something = builder.icmp_unsigned("!=", given, unboxer.pyapi.borrow_none())
    failed = builder.and_(cgutils.is_not_null(builder, status), is_something)
    with cgutils.if_unlikely(builder, failed):
        unboxer.pyapi.err_set_string("PyExc_TypeError", "expected a NumPy array")
    convert = builder.ptrtoint if isinstance(kind, _AddressType) else builder.bitcast
    return NativeValue(convert(array.data, context.get_value_type(kind)), is_error=failed)


unbox(_AddressType)(_unbox_array)
unbox(_PointerType)(_unbox_array)


@lower_cast(SpanType, _AddressType)  # type: ignore[untyped-decorator]
@lower_cast(SpanType, _PointerType)  # type: ignore[untyped-decorator]
def _start_of_span(context: Any, builder: Any, span: Any, kind: Any, value: Any) -> Any:
    convert = builder.ptrtoint if isinstance(kind, _AddressType) else builder.bitcast
    return convert(builder.extract_value(value, 0), context.get_value_type(kind))

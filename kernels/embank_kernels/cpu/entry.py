"""Entry points: the kernels that Python calls, each compiled for its annotated signature.

Numba's dispatcher compiles again for every dtype, rank, alignment and writability, and cannot type
bf16 or FP8 at all. An entry point bypasses it and sees an array as just the start of its data, so
the caller answers for dtype, size and contiguity.
"""

import contextlib
import functools
import operator
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import NativeValue, models, register_model, unbox

from embank_kernels.cpu.jit import kernel, routine
from embank_kernels.cpu.processor import require_fp16_conversion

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
_declared: list["EntryPoint"] = []
_HELPER = f"""
import sys
for module in sys.argv[1:]:
    __import__(module)
for entry_point in reversed(sys.modules["{__name__}"]._declared):
    entry_point.compiled
"""


class EntryPoint:
    """Decorates a kernel that returns numbers or nothing. It compiles on first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function, include_extras=True)
        del hints["return"]
        self._takes = tuple(_SCALARS.get(hint) or hint.__metadata__[0] for hint in hints.values())
        self.dispatcher: Any = kernel(_nrt=False, no_cfunc_wrapper=True)(function)
        _declared.append(self)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        require_fp16_conversion()
        return self.dispatcher.compile(self._takes)  # type: ignore[no-any-return]

    # Unlike a method, this runs no Python on the way to the kernel.
    __call__: Any = property(operator.attrgetter("compiled"))


# For a function that only entry points call.
subroutine = functools.partial(routine, forceinline=True)


def warm_up() -> None:
    """Compiles, or loads from the cache, every entry point.

    Numba compiles on one thread. So once compiling proves necessary, a second process fills the
    cache from the other end of the list.
    """
    with contextlib.ExitStack() as stack:
        may_start = (os.cpu_count() or 1) > 1
        for entry_point in _declared:
            is_new = not entry_point.dispatcher.overloads
            _ = entry_point.compiled
            if is_new and entry_point.dispatcher.stats.cache_misses and may_start:
                may_start = False
                modules = dict.fromkeys(each.dispatcher.__module__ for each in _declared)
                command = [sys.executable, "-P", "-c", _HELPER, *modules]
                # Whatever goes wrong there, this process compiles the rest.
                helper = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
                stack.callback(helper.kill)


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

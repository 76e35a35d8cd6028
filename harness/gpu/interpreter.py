"""Importing this makes Triton's interpreter as strict as a GPU, safe for threads, and quicker.

A CPU forgives a misaligned access and a false promise of alignment, and a GPU loses its context
over either, so both raise here. It also puts the stand-in for the driver in place, and serves as a
pytest plugin: `-p harness.gpu.interpreter`.
"""

import os
import threading

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from harness.gpu import driver

_builder = interpreter.interpreter_builder
_launch = interpreter.GridExecutor.__call__
_load, _store = _builder.create_masked_load, _builder.create_masked_store
_convert_argument = interpreter._implicit_cvt
_patch_language = interpreter._patch_lang
_one_launch = threading.Lock()


def launch(self, *arguments, **options):
    # Masked lanes compute on anything, and NumPy warns where a GPU gives infinity or NaN.
    with _one_launch, np.errstate(all="ignore"):
        return _launch(self, *arguments, **options)


def convert_argument(argument):
    """The interpreter ignores annotations, and would give a small integer 32 bits."""
    if not isinstance(argument, int):
        return _convert_argument(argument)
    return tl.tensor(interpreter.TensorHandle(np.array([argument], np.int64), tl.int64), tl.int64)


def check_access(pointers, mask):
    """A vector is as wide as its promise allows, and is read or written whole or not at all."""
    itemsize = pointers.get_element_ty().primitive_bitwidth // 8
    width = pointers.attr.get("tt.divisibility", [itemsize])[-1]
    active = np.broadcast_to(mask.data, pointers.data.shape)
    vectors = pointers.data.reshape(-1, width // itemsize)
    active = active.reshape(vectors.shape)
    assert (active == active[:, :1]).all(), f"a mask splits a vector of {width} bytes"
    assert not (vectors[active[:, 0], 0] % width).any(), f"misaligned access of {width} bytes"


def load(pointers, mask, other, *rest):
    check_access(pointers, mask)
    if other is None:  # Masked lanes are undefined, so they must not look like zeros.
        dtype = pointers.get_element_ty()
        other = interpreter.TensorHandle(
            np.full(pointers.data.shape, 85, interpreter._get_np_dtype(dtype)), dtype
        )
    return _load(pointers, mask, other, *rest)


def store(pointers, value, mask, *rest):
    check_access(pointers, mask)
    return _store(pointers, value, mask, *rest)


def call_device_function(self, *arguments, **options):
    """The interpreter would patch the whole language again for every call."""
    return self.rewrite()(*arguments, **options)


def patch_language_once():
    for function in (launch, tl.standard.max.fn):
        scope = _patch_language(function)
    # Triton 3.6 calls int() on an array of one element, which NumPy no longer allows.
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()


driver.install(driver.StandIn())
patch_language_once()
interpreter.GridExecutor.__call__ = launch
interpreter.InterpretedFunction.__call__ = call_device_function
interpreter._implicit_cvt = convert_argument
_builder.create_masked_load, _builder.create_masked_store = load, store
# Its overflow checks triple the cost of integer arithmetic, and are not compiled into kernels.
_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

"""Tensors of fp32, fp16 or bf16 values. Kernels switch on the dtype as they run, a branch that
all threads take alike, and compute in fp32."""

import torch
import triton.language as tl

from embank_kernels import checks, formats
from embank_kernels.gpu.launching.jit import device_function

# Conversions read this many values at once: 16 bytes of fp32.
GROUP = tl.constexpr(4)
INFINITY_BITS = tl.constexpr(0x7F800000)

_FP32 = tl.constexpr(formats.FP32.number)
_FP16 = tl.constexpr(formats.FP16.number)
_NUMBERS = {getattr(torch, f.dtype): f.number for f in (formats.FP32, formats.FP16, formats.BF16)}


def format_number(name: str, tensor: torch.Tensor) -> int:
    """The number of the plain format with this tensor's dtype."""
    check_dtype(name, tensor, checks.VALUE_DTYPES)
    return _NUMBERS[tensor.dtype]


def check_dtype(name: str, tensor: torch.Tensor, supported: tuple[str, ...]) -> None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in supported:
        raise checks.unsupported_dtype(name, dtype, supported)


def aligned(tensor: torch.Tensor, alignment: int) -> torch.Tensor:
    """The tensor or a copy. A GPU faults on a load whose address is no multiple of its width."""
    return tensor.clone() if tensor.data_ptr() % alignment else tensor


def in_groups(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix, or a copy filled up with zeros, as rows of whole and aligned groups."""
    spare = -matrix.shape[1] % GROUP.value
    if spare:
        return torch.nn.functional.pad(matrix, (0, spare))
    return aligned(matrix, GROUP.value * matrix.itemsize)


def trimmed(matrix: torch.Tensor, columns: int) -> torch.Tensor:
    """The matrix, or a copy without the columns that `in_groups` led to."""
    if matrix.shape[1] == columns:
        return matrix
    return matrix[:, :columns].clone(memory_format=torch.contiguous_format)


@device_function
def typed(
    base: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, TOGETHER: tl.constexpr
) -> tl.tensor:
    """Pointers to a 2-D tile, with the promise that its rows start at multiples of TOGETHER
    elements in memory. That lets the compiler move up to 16 bytes in one instruction."""
    ALIGNMENT: tl.constexpr = min(16, TOGETHER * DTYPE.primitive_bitwidth // 8)
    return tl.multiple_of(base.to(tl.pointer_type(DTYPE)) + index, [1, ALIGNMENT])


@device_function
def load_values(
    source: tl.tensor, dtype: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """A tile of a matrix that `in_groups` gave, as fp32, and 0 where masked."""
    if dtype == _FP32:
        values = tl.load(typed(source, index, tl.float32, GROUP), mask, other=0.0)
    else:
        halves = tl.load(typed(source, index, tl.int16, GROUP), mask, other=0)
        if dtype == _FP16:
            values = halves.to(tl.float16, bitcast=True).to(tl.float32)
        else:
            values = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@device_function
def store_values(
    out: tl.tensor,
    dtype: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    TOGETHER: tl.constexpr,
) -> None:
    """Rounds a tile of fp32 to the nearest values of `dtype`."""
    if dtype == _FP32:
        tl.store(typed(out, index, tl.float32, TOGETHER), values, mask)
    else:
        if dtype == _FP16:
            halves = values.to(tl.float16).to(tl.int16, bitcast=True)
        else:
            # Triton's interpreter truncates to bf16, so its cast could not be tested without a GPU.
            bits = tl.where(values == values, values.to(tl.int32, bitcast=True), 0x7FC00000)
            halves = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
        tl.store(typed(out, index, tl.int16, TOGETHER), halves, mask)


@device_function
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Integers that order like the magnitudes, with infinity and then NaN on top."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF

"""Lists, NumPy arrays and torch tensors as NumPy arrays that can be sent."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.protobuf.wire import DTYPE_NUMBERS, DTYPES
from embank.v1 import tensor_pb2 as pb

VALUE_DTYPES = {"fp32": pb.D_TYPE_FP32, "fp16": pb.D_TYPE_FP16, "bf16": pb.D_TYPE_BF16}
CODE_DTYPES = {
    "fp8_e4m3": pb.D_TYPE_FP8_E4M3,
    "fp8_e5m2": pb.D_TYPE_FP8_E5M2,
    "uint8": pb.D_TYPE_UINT8,
}
REPLY_DTYPES = VALUE_DTYPES | CODE_DTYPES
PAST_FP16 = "a value is beyond 65,504, the largest that fp16 holds; ask for bf16 or fp32"
EXACT_IN_FP32 = 2**24  # It holds every integer up to this.
_VALUE_TYPES = [DTYPES[number] for number in VALUE_DTYPES.values()]


def as_array(values: Any, what: str) -> NDArray[Any]:
    """`values` in their own dtype and this machine's byte order, without a copy if possible."""
    if type(values) is not np.ndarray:
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise InvalidRequest(f"{what} has masked elements; fill or remove them")
        try:
            values = _from_torch(values) if hasattr(values, "detach") else np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{what} is not an array: {error}") from None
    array: NDArray[Any] = values
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_values(values: Any, what: str) -> NDArray[Any]:
    """fp16 and bf16 as they are, and other numbers as fp32, which must hold each integer."""
    array = as_array(values, what)
    if array.dtype in _VALUE_TYPES:
        return array
    if array.dtype.kind not in "iuf" and array.dtype not in DTYPE_NUMBERS:
        raise InvalidRequest(f"{what} must be numbers, not {array.dtype}")
    with np.errstate(over="ignore"):  # The server refuses infinity, and names the row.
        floats = array.astype(np.float32)
    # NumPy makes fp64 of a list or a frame that mixes integers with floats.
    may_have_integers = array.dtype.kind in "iu" or not hasattr(values, "dtype")
    given = values if array.dtype.kind == "f" else array
    if may_have_integers and (changed := first_changed_integer(given, floats)):
        at, number = changed
        raise InvalidRequest(
            f"the integer {number} in {what} would become {floats.flat[at]:.0f} in fp32; if "
            "rounding is meant, pass floats"
        )
    return floats


def first_changed_integer(given: Any, floats: NDArray[np.float32]) -> tuple[int, int] | None:
    """The flat position and the value of the first integer that `floats` does not hold exactly."""
    if len(large := np.flatnonzero(np.abs(floats) >= EXACT_IN_FP32)):
        exact = given if isinstance(given, np.ndarray) else np.asarray(given, object)
        for at, number, rounded in zip(large, exact.flat[large], floats.flat[large], strict=True):
            if isinstance(number, int | np.integer) and int(number) != float(rounded):
                return int(at), int(number)
    return None


def check_fits(values: NDArray[Any]) -> NDArray[Any]:
    """Refuses decoded values that fp16 has made infinite. `np.isinf` is slow for that dtype."""
    if values.dtype == np.float16 and values.size:
        signed, unsigned = values.view(np.int16), values.view(np.uint16)
        if (signed.max() >= 0x7C00 or unsigned.max() >= 0xFC00) and np.isinf(values).any():
            raise InvalidRequest(PAST_FP16)
    return values


def as_lengths(lengths: Any, what: str = "lengths") -> NDArray[Any]:
    """int32 or int64 [n], contiguous."""
    array = as_array(lengths, what)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise InvalidRequest(
            f"{what} must be integers along one axis, not {array.dtype} {list(array.shape)}"
        )
    return np.ascontiguousarray(array, np.int32 if array.dtype == np.int32 else np.int64)


def _from_torch(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        return tensor.numpy()
    # NumPy lacks these types, so they cross as integers. Whoever made a tensor imported torch.
    bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return tensor.view(bits).numpy().view(getattr(ml_dtypes, name))

"""Values held as codes, as Convert and lookups return them."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.arrays import PAST_FP16, VALUE_DTYPES, check_fits
from embank.inputs.options import choose
from embank.protobuf.fields import read_fields, read_tensor
from embank.protobuf.wire import DTYPES, FORMAT_NAMES
from embank.v1.tensor_pb2 import QuantizedTensor as Message

_PACKED_BITS = {"uint4": 4, "uint2": 2}


@dataclass(frozen=True, eq=False)
class Quantized:
    """Values of shape [..., dim], each of which is code * scale + bias.

    Attributes:
        format: Such as "uint8" or "fp8_e4m3".
        dim: The number of values in a row.
        codes: [..., dim]. "uint4" has [..., ceil(dim / 2)] and "uint2" [..., ceil(dim / 4)], with
            the earlier values in the low bits.
        scales: fp32, shaped to broadcast. None for "fp32", "fp16" and "bf16".
        biases: Like `scales`, for "uint8", "uint4" and "uint2" only.
        seed: The seed of stochastic rounding, whether given or drawn by the server.
        widths: For pooled features side by side, the dim of each. `scales` and `biases` then have
            a column for each feature.
    """

    format: str
    dim: int
    codes: NDArray[Any]
    scales: NDArray[np.float32] | None = None
    biases: NDArray[np.float32] | None = None
    seed: int | None = None
    widths: tuple[int, ...] | None = None

    def dequantize(self, dtype: str = "fp32") -> NDArray[Any]:
        """The values, computed here with NumPy, in "fp32", "fp16" or "bf16". Codes that are a
        torch tensor give one, on their device."""
        result = DTYPES[choose("dtype", dtype, VALUE_DTYPES)]
        codes: Any = self.codes
        if not isinstance(codes, np.ndarray):
            decoded = self.to_torch(
                codes.device, getattr(importlib.import_module("torch"), result.name)
            )
            if result == np.float16 and decoded.isinf().any():
                raise InvalidRequest(PAST_FP16)
            return decoded  # type: ignore[no-any-return]
        if bits := _PACKED_BITS.get(self.format):
            apart = np.stack([codes >> at & 2**bits - 1 for at in range(0, 8, bits)], axis=-1)
            codes = apart.reshape(*codes.shape[:-1], codes.shape[-1] * 8 // bits)[..., : self.dim]
        values: NDArray[np.float32] = codes.astype(np.float32)
        with np.errstate(over="ignore"):
            if self.scales is not None:
                values *= self._for_each_column(self.scales)
            if self.biases is not None:
                values += self._for_each_column(self.biases)
            return check_fits(values.astype(result, copy=False))

    def to_torch(self, device: Any = None, dtype: Any = None) -> Any:
        """The values as a torch tensor, fp32 unless `dtype` says otherwise.

        Only the codes cross to `device`, where they are decoded. By default that is the current GPU
        if there is one.
        """
        values = importlib.import_module("embank.torch.decoding").decode(
            self.codes,
            dim=self.dim,
            packed_bits=_PACKED_BITS.get(self.format),
            scales=self.scales,
            biases=self.biases,
            widths=self.widths,
            device=device,
        )
        return values if dtype is None else values.to(dtype)

    def _for_each_column(self, numbers: NDArray[np.float32]) -> NDArray[np.float32]:
        return numbers if self.widths is None else numbers.repeat(self.widths, axis=-1)


def read_quantized(message: memoryview, seed: int | None = None) -> Quantized:
    fields = {number: values[-1] for number, values in read_fields(message).items()}
    scales, biases = (
        read_tensor(fields[number]) if number in fields else None
        for number in (Message.SCALES_FIELD_NUMBER, Message.BIASES_FIELD_NUMBER)
    )
    return Quantized(
        FORMAT_NAMES[fields[Message.FORMAT_FIELD_NUMBER]],
        fields[Message.DIM_FIELD_NUMBER],
        read_tensor(fields[Message.CODES_FIELD_NUMBER]),
        scales,
        biases,
        seed,
    )

"""Converts torch.ao and FP8 tensors, which carry their scales, to rows with the same codes."""

from collections.abc import Iterator, Mapping

import numpy as np

from embank_kernels.formats import FORMATS, FP32, HEADER_BYTES, RowFormat
from embank_server.importers.layouts import LAYOUTS, PackedTensor
from embank_server.importers.source import Array, block_rows
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.store.errors import InvalidInput

Values = tuple[int, RowFormat, Iterator[Array]]  # The dim, the format and the blocks.

_FP8_FORMATS = {each.dtype: each for each in FORMATS.values() if each.kind == "fp8"}


def affine_values(place: str, tensor: StoredTensor) -> Values:
    assert tensor.scales is not None and tensor.biases is not None
    shift = 128 * (tensor.dtype == "int8")  # Our codes are unsigned.
    biases = tensor.biases - shift * tensor.scales
    split = [StoredTensor.of(tensor.file, each) for each in (tensor.scales, biases)]

    def slices(rows: int) -> Iterator[Array]:
        return (each.view(np.uint8) ^ np.uint8(shift) for each in tensor.slices(rows))

    codes = StoredTensor(tensor.file, tensor.shape, "uint8", slices)
    layout = LAYOUTS[f"torchrec-int{tensor.code_bits}"]
    packed = PackedTensor(place, codes, split, layout)
    dim = packed.checked_dim(None)
    return dim, packed.layout.format, packed.blocks(dim)


def fp8_values(place: str, name: str, tensors: Mapping[str, StoredTensor]) -> Values:
    """The kinds of FP8 that are no row format are widened to fp32."""
    tensor = tensors[name]
    dim, format = tensor.shape[1], _FP8_FORMATS.get(tensor.dtype, FP32)
    scales = _fp8_scales(place, name, tensors)

    def blocks() -> Iterator[Array]:
        end = 0
        for codes in tensor.slices(block_rows(dim)):
            start, end = end, end + len(codes)
            with np.errstate(all="ignore"):
                values = codes.astype(np.float32) * scales[start:end, None]
            if (bad := ~np.isfinite(values).all(axis=1)).any():
                raise InvalidInput(f"{place}, row {start + bad.argmax()} holds NaN or infinity")
            if format is FP32:
                yield values
                continue
            rows = np.zeros((len(codes), format.stride(dim)), np.uint8)
            rows.view(np.float32)[:, 0] = scales[start:end]
            rows[:, HEADER_BYTES : HEADER_BYTES + dim] = codes.view(np.uint8)
            yield rows

    return dim, format, blocks()


def is_fp8_scale(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    owner = tensors.get(name.rpartition("_scale")[0])
    return owner is not None and owner.dtype.startswith("float8")


def _fp8_scales(place: str, name: str, tensors: Mapping[str, StoredTensor]) -> Array:
    """fp32 [rows]. Codes that were saved with a scale are wrong without it."""
    rows, module = tensors[name].shape[0], name.rpartition(".")[0]
    own = tensors.get(f"{name}_scale")
    if own and not own.problem and own.shape in ((), (1,), (1, 1), (rows,), (rows, 1)):
        return np.broadcast_to(own.whole().astype(np.float32).reshape(-1), rows)
    for other in tensors:
        owner, _, last = other.rpartition(".")
        ours = other.startswith(f"{name}_scale") or not is_fp8_scale(other, tensors)
        if owner == module and "scale" in last and other != name and ours:
            raise InvalidInput(
                f"{place} is FP8, and it is unclear how {other} scales it; save one factor, or one "
                f"for each row, as {name}_scale, or save the table as bf16"
            )
    return np.ones(rows, np.float32)

import pytest
import torch

import embank_kernels as ek
from embank_kernels import reference
from embank_kernels.formats import FORMATS, FP32
from tests.kernels.shared.backend import DEVICE, call_kernel, run, sized
from tests.kernels.shared.samples import (
    AFFINE,
    FLOATS,
    FP8,
    QUANTIZED,
    assert_same_bytes,
    assert_same_floats,
    embeddings,
    every_bf16,
    rounding,
)

DIMS = sized([*range(1, 36), 50, 63, 64, 65, 127, 128, 129, 257, 1000, 4099], [1, 3, 33, 64, 131])
ROUNDINGS = [(name, None) for name in FORMATS] + [(name, 2**63 + 5) for name in QUANTIZED]


def extreme_rows():
    """Rows whose scale is at risk of overflowing or vanishing."""
    top, tiniest = FP32.largest, 2.0**-149
    ramp = torch.linspace(0, 1, 5, dtype=torch.float64)
    rows = [[value] * 5 for value in (0.0, -0.0, 1.5, -7e37, top, -top, tiniest)]
    rows += [[0.0, -0.0, 0.0, -0.0, 0.0], [-0.0, 0.0, 1.0, 2.0, 3.0], [1e30, 1e-30, 0, -1e-30, 1]]
    spans = [3 * tiniest, 300 * tiniest, 1e-41, 1e-38, 1e-36, 1e-30, 1e-28, 1e30, top, -top]
    rows += [(ramp * span).tolist() for span in spans]
    rows += [((ramp - 0.5) * top).tolist(), (1e6 + ramp).tolist(), (top - ramp * 1e33).tolist()]
    return torch.tensor(rows)


def nearest_error_bound(values, format):
    """Half a step of the format, with room for fp32's own rounding."""
    values = values.double()
    size = values.abs().amax(1, keepdim=True)
    slack = size * 2.0**-20 + 2.0**-149
    if format in FP8:
        info = torch.finfo(FP8[format])
        scale = size / info.max + 2.0**-149
        return values.abs().maximum(scale * info.smallest_normal) * info.eps / 2 + slack
    span = values.amax(1, keepdim=True) - values.amin(1, keepdim=True)
    return span / FORMATS[format].largest / 2 + slack


@pytest.mark.parametrize(("format", "seed"), ROUNDINGS)
def test_rows_have_the_reference_bytes_at_every_dim(format, seed):
    for turn, dim in enumerate(DIMS):
        values = embeddings(sized(37, 5), dim).to(FLOATS[turn % 3])
        rows = run(ek.quantize_rows, values, format, **rounding(seed))
        assert_same_bytes(rows, reference.quantize_rows(values, format, seed))


@pytest.mark.parametrize("format", FORMATS)
def test_rows_decode_to_the_reference_values_at_every_dim(format):
    for turn, dim in enumerate(DIMS):
        rows = reference.quantize_rows(embeddings(sized(37, 5), dim), format)
        values = run(ek.dequantize_rows, rows, format, dim, FLOATS[turn % 3])
        assert_same_bytes(values, reference.dequantize_rows(rows, format, dim, FLOATS[turn % 3]))


@pytest.mark.parametrize(("format", "seed"), [("uint4", 1), ("fp8_e4m3", 1), ("fp16", None)])
def test_a_table_of_many_rows_converts_both_ways(format, seed):
    values = embeddings(sized(40_001, 601), 9)
    rows = run(ek.quantize_rows, values, format, **rounding(seed))
    assert_same_bytes(rows, reference.quantize_rows(values, format, seed))
    decoded = run(ek.dequantize_rows, rows, format, 9)
    assert_same_bytes(decoded, reference.dequantize_rows(rows, format, 9))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("format", QUANTIZED)
def test_ordinary_and_extreme_rows_come_back_within_the_formats_error(format, seed):
    values = torch.cat([extreme_rows(), embeddings(sized(2000, 20), 5)])
    rows = run(ek.quantize_rows, values, format, **rounding(seed))
    decoded = run(ek.dequantize_rows, rows, format, 5)

    assert_same_bytes(rows, reference.quantize_rows(values, format, seed))
    assert_same_bytes(decoded, reference.dequantize_rows(rows, format, 5))
    bound = nearest_error_bound(values, format) * (1 if seed is None else 2)
    assert ((decoded.double() - values).abs() <= bound).all()


@pytest.mark.parametrize("format", AFFINE)
def test_a_constant_row_is_exact(format):
    values = torch.tensor([[0.1], [-3e38], [1e-44], [0.0]]).repeat(1, 3)
    rows = run(ek.quantize_rows, values, format)
    assert_same_bytes(run(ek.dequantize_rows, rows, format, 3), values)


def test_a_uint4_row_has_the_documented_bytes():
    rows = run(ek.quantize_rows, torch.tensor([[1.0, 31.0, 4.0, 6.0, 7.5]]), "uint4")
    assert rows[0, :8].view(torch.float32).tolist() == [2.0, 1.0]
    # 4.0 and 6.0 lie halfway between codes, and both go to the even code, 2.
    assert rows[0, 8:].tolist() == [0xF0, 0x22, 0x03, 0, 0, 0, 0, 0]


def test_a_uint2_row_has_the_documented_bytes():
    rows = run(ek.quantize_rows, torch.tensor([[1.0, 7.0, 4.0, 2.0, 3.5]]), "uint2")
    assert rows[0, :8].view(torch.float32).tolist() == [2.0, 1.0]
    assert rows[0, 8:].tolist() == [0b00_10_11_00, 0b01, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("format", QUANTIZED)
def test_every_code_decodes(format):
    header = torch.tensor([0.3, 0.0 if format in FP8 else -1.7]).view(torch.uint8)
    rows = torch.cat([header, torch.arange(256, dtype=torch.uint8)])[None]
    dim = 256 * 8 // FORMATS[format].bits
    for dtype in FLOATS:
        decoded = run(ek.dequantize_rows, rows, format, dim, dtype)
        assert_same_floats(decoded, reference.dequantize_rows(rows, format, dim, dtype))


@pytest.mark.parametrize(("format", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_sixteen_bit_formats_round_as_torch_does(format, dtype):
    # Every bf16 value, with low bits that put it on, beside or far from a tie.
    low_bits = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001])
    bits = every_bf16().float().view(torch.int32)[:, None] | low_bits.int()
    values = bits.view(torch.float32).flatten()[:: sized(1, 61)]
    values = values.where(values.to(dtype).isfinite(), 0)[: len(values) // 64 * 64].view(-1, 64)

    assert_same_bytes(run(ek.quantize_rows, values, format).view(dtype), values.to(dtype))
    narrowed = run(ek.dequantize_rows, values.view(torch.uint8), "fp32", 64, dtype)
    assert_same_bytes(narrowed, values.to(dtype))


@pytest.mark.parametrize(("format", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_sixteen_bit_value_widens_exactly(format, dtype):
    values = every_bf16().view(dtype).view(-1, 128)[:: sized(1, 7)].contiguous()
    widened = run(ek.dequantize_rows, values.view(torch.uint8), format, 128)
    assert_same_floats(widened, values.float())


def test_decoding_past_the_range_of_fp16_gives_infinity():
    rows = reference.quantize_rows(torch.tensor([[-1e5, 1e5]]), "uint8")
    decoded = run(ek.dequantize_rows, rows, "uint8", 2, torch.float16)
    assert decoded.tolist() == [[-torch.inf, torch.inf]]


@pytest.mark.parametrize("format", FORMATS)
def test_nan_and_infinity_are_refused_with_the_first_row_that_has_one(format):
    for column, bad, dtype in zip(
        [0, 17, 34], [torch.nan, torch.inf, -torch.inf], FLOATS, strict=True
    ):
        values = embeddings(9, 35).to(dtype)
        values[6, column] = values[8, 0] = bad
        with pytest.raises(ValueError, match="row 6 holds NaN or infinity"):
            run(ek.quantize_rows, values, format)


@pytest.mark.parametrize("format", ["uint2", "fp8_e4m3"])
def test_a_nan_is_found_in_any_column_and_any_row_of_a_group(format):
    for column in range(0, 150, sized(1, 70)):
        values = embeddings(33, 150)
        values[column % 33, column] = torch.nan
        with pytest.raises(ValueError, match=f"row {column % 33} holds NaN"):
            run(ek.quantize_rows, values, format)


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("uint8", [-3e38, 3e38]),
        ("uint4", [3e38, -3e38]),
        ("uint2", [3e38, -3e38]),
        ("fp16", [0.0, 65520.0]),
        ("bf16", [-FP32.largest, 0.0]),
    ],
)
def test_a_range_beyond_the_format_is_refused(format, row):
    with pytest.raises(ValueError, match=r"row 1 .*range"):
        run(ek.quantize_rows, torch.tensor([[0.0, 1.0], row]), format)


def test_an_error_in_a_chunk_names_the_row_of_the_table():
    chunk = torch.tensor([[0.0], [torch.nan]], device=DEVICE)
    with pytest.raises(ValueError, match="row 5000000001 "):
        call_kernel("quantize_rows", chunk, FORMATS["uint8"], None, 5_000_000_000)


@pytest.mark.parametrize("shape", [(0, 3), (3,), (2, 4, 3), (2, 0, 3)])
def test_leading_axes_are_kept(shape):
    values = torch.randn(shape)
    expected = reference.quantize_rows(values.view(-1, 3), "uint8", seed=1)
    rows = run(ek.quantize_rows, values, "uint8", **rounding(1))
    assert_same_bytes(rows, expected.view(*shape[:-1], 16))
    decoded = run(ek.dequantize_rows, rows, "uint8", 3)
    assert_same_bytes(decoded, reference.dequantize_rows(expected, "uint8", 3).view(shape))

"""Faults that only the Triton kernels can have. The shared kernel tests cover their results."""

import ctypes
import mmap

import pytest
import torch
import triton
import triton.language as tl

from embank_kernels import gpu, reference
from embank_kernels.formats import FORMATS, UINT8
from embank_kernels.gpu.indexing import places
from embank_kernels.gpu.values import typed
from embank_kernels.pooling import PooledFeature, PoolLayout
from harness.gpu.target import ON_GPU
from tests.kernels.shared.backend import DEVICE

interpreter_only = pytest.mark.skipif(ON_GPU, reason="a GPU would lose its context")


@triton.jit(do_not_specialize=["program", "width"])
def write_places(program: tl.int64, width: tl.int64, out):
    rows, columns = places(program, width, 128)
    tl.store(out + tl.arange(0, 128), rows)
    tl.store(out + 128 + tl.arange(0, 128), columns)


@triton.jit
def read_as_vector(source, count):
    index = tl.arange(0, 4)[None, :]
    tl.load(typed(source, index, tl.float32, 4), index < count)


@pytest.mark.parametrize("width", [1, 3, 127, 2**30 - 1, 2**30 + 5, 2**32 + 77, 2**36 + 1])
def test_items_find_their_places_past_32_bits(width):
    out = torch.empty((2, 128), dtype=torch.int64, device=DEVICE)
    for program in 0, width // 128, 3 * width // 128, 2**31 - 1:
        write_places[(1,)](program, width, out)
        expected = [list(divmod(program * 128 + item, width)) for item in range(128)]
        assert out.T.tolist() == expected


def test_a_scan_of_more_blocks_than_programs_carries_its_sum(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr("embank_kernels.gpu.offsets._MAX_PROGRAMS", 3)
    bags = 3 * 2**20 if ON_GPU else 7500
    lengths = torch.randint(2**31 - 1, (bags,), generator=torch.Generator().manual_seed(0))
    offsets = gpu.lengths_to_offsets(lengths.int().to(DEVICE))
    assert torch.equal(offsets.cpu(), reference.lengths_to_offsets(lengths))


@pytest.mark.parametrize("format", ["uint8", "uint4", "fp8_e4m3"])
@pytest.mark.parametrize("seed", [None, 5])
def test_rows_wider_than_a_tile_have_the_reference_bytes(format, seed):
    values = torch.randn(3, 2051, generator=torch.Generator().manual_seed(0))
    rows = gpu.quantize_rows(values.to(DEVICE), FORMATS[format], seed)
    assert torch.equal(rows.cpu(), reference.quantize_rows(values, format, seed))


@interpreter_only
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_lookup_reads_nothing_past_the_last_row(format):
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    for dim in 1, 9, 63:
        stored = reference.quantize_rows(torch.arange(1.0, dim + 1)[None], format.name)
        row = pages[mmap.PAGESIZE - stored.numel() : mmap.PAGESIZE].copy_(stored[0])
        addresses = torch.tensor([row.data_ptr()])
        gathered, pooled = torch.empty(2, 1, dim)
        gpu.gather(addresses, format, gathered)
        layout = PoolLayout([PooledFeature(format, dim, mean=False, weighted=False)])
        gpu.pool(addresses, torch.tensor([0, 1]), None, layout, pooled)
        expected = reference.dequantize_rows(stored, format.name, dim)
        assert torch.equal(gathered, expected)
        torch.testing.assert_close(pooled, expected)


@interpreter_only
@pytest.mark.parametrize(("start", "count", "fault"), [(1, 4, "misaligned"), (0, 3, "splits")])
def test_the_interpreter_catches_a_false_promise_of_alignment(start, count, fault):
    with pytest.raises(triton.InterpreterError, match=fault):
        read_as_vector[(1,)](torch.zeros(8)[start:], count)


@pytest.mark.needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_lookups_never_wait_for_the_stream():
    rows = gpu.quantize_rows(torch.ones(1, 8, device=DEVICE), UINT8)
    addresses, offsets = (torch.tensor(each, device=DEVICE) for each in ([rows.data_ptr()], [0, 1]))
    layout = PoolLayout([PooledFeature(UINT8, 8, mean=False, weighted=False)])
    gathered, pooled, header = torch.empty(3, 1, 8, device=DEVICE)
    codes = torch.empty(1, 8, dtype=torch.uint8, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu.pool(addresses, offsets, None, layout, pooled)
        gpu.gather(addresses, UINT8, gathered)
        gpu.gather_codes(addresses, UINT8, codes, header[0, :1], header[0, 1:2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pooled.tolist() == gathered.tolist() == [[1.0] * 8]


@pytest.mark.needs_gpu
def test_tensors_of_over_2_to_the_31_elements_are_converted_and_padded():
    count = 2**24 + 64
    values = torch.zeros(count, 128, dtype=torch.float16, device=DEVICE)
    values[-32:] = torch.randn(32, 128)
    rows = gpu.quantize_rows(values, UINT8, seed=3)
    expected = reference.quantize_rows(values[-32:].cpu(), "uint8", 3, first_row=count - 32)
    assert torch.equal(rows[-32:].cpu(), expected)
    decoded = gpu.dequantize_rows(rows, UINT8, 128, FORMATS["fp16"])[-32:].cpu()
    assert torch.equal(decoded, reference.dequantize_rows(expected, "uint8", 128, torch.float16))
    del values
    lengths = torch.full((count // 64,), 64, device=DEVICE)
    assert torch.equal(gpu.unpad(gpu.pad(rows, lengths, 65, b"\1"), lengths), rows)

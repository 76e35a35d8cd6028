"""The public ops beside FBGEMM's CUDA ops. A part of `make gpu-check`, where FBGEMM is installed.

Each call is waited for, so small ones measure launches and waits. FBGEMM's lookups run with their
bounds check off, on rows of their own layout. A rehearsal has FBGEMM's CPU ops.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import embank_kernels as ek
from benchmarks.gpu.part import DEVICE, report, run_sections, sized, time_on_device_us
from benchmarks.measure import Figure
from benchmarks.workloads import BULK, RANK, Workload
from embank_kernels.ops import targets

OPS = torch.ops.fbgemm
TYPES = {
    "uint8": SparseType.INT8,
    "uint4": SparseType.INT4,
    "uint2": SparseType.INT2,
    "fp16": SparseType.FP16,
    "fp8_e4m3": SparseType.FP8,
}
SIZES = sized(("small", "large"), ("small",))
DIM = 128

Call = Callable[[int], object]


def compare(name: str, size: str, ours: Call, theirs: Call, has_target: bool = False) -> None:
    times = time_on_device_us({"ours": ours, "theirs": theirs})
    gain = Figure([b / a for a, b in zip(*(each.rounds for each in times.values()), strict=True)])
    target = 1 if size == "small" or has_target else None
    report(f"{name}, {size}, against FBGEMM", gain, "x", at_least=target)


def pool(work: Workload, size: str, format: str) -> None:
    values = (torch.randn(work.rows, work.dim, device=DEVICE) for _ in range(work.tables))
    tables = [(ek.quantize_rows(each, format), format, work.dim) for each in values]
    ours = ek.EmbeddingBags(tables, dtype=torch.float16)
    where = sized(EmbeddingLocation.DEVICE, EmbeddingLocation.HOST)
    theirs = IntNBitTableBatchedEmbeddingBagsCodegen(
        [(str(n), work.rows, work.dim, TYPES[format], where) for n in range(work.tables)],
        device=DEVICE,
        output_dtype=SparseType.FP16,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    theirs.initialize_weights()
    sized(theirs.weights_dev, theirs.weights_host).random_(60)  # Finite in every format.
    bags, length = work.tables * work.samples, work.longest_bag
    lengths = torch.full((bags,), length, dtype=torch.int32, device=DEVICE)
    offsets = OPS.asynchronous_complete_cumsum(lengths)
    ids = torch.randint(work.rows, (3, bags * length), dtype=torch.int32, device=DEVICE).unbind()
    assert ours(ids[0], lengths).shape == theirs(ids[0], offsets).shape
    calls = lambda n: ours(ids[n % 3], lengths), lambda n: theirs(ids[n % 3], offsets)
    compare(f"pooled {format}", size, *calls, has_target=format == "fp16")


def pooled() -> None:
    small = sized(RANK, replace(RANK, tables=2, rows=8, samples=2))
    works = {"small": small, "large": replace(BULK, rows=3_000_000, samples=65_536)}
    for size in SIZES:
        for format in TYPES:
            pool(works[size], size, format)


def convert(size: str) -> None:
    rows = {"small": sized(4096, 4), "large": 4_000_000}[size]
    values = torch.randn(rows, DIM, device=DEVICE)
    for format, peer in {
        "uint8": partial(OPS.FloatToFused8BitRowwiseQuantized, values),
        "uint4": partial(OPS.FloatToFusedNBitRowwiseQuantizedSBHalf, values, 4),
        "fp8_e4m3": partial(OPS.FloatToFP8RowwiseQuantized, values, True),
    }.items():
        if format != "fp8_e4m3" or DEVICE.type == "cuda":  # FBGEMM has it only there.
            own = partial(ek.quantize_rows, values, format)
            compare(f"to {format}", size, lambda _, f=own: f(), lambda _, f=peer: f())
    ours = partial(ek.dequantize_rows, ek.quantize_rows(values, "uint8"), "uint8", DIM)
    packed = OPS.FloatToFused8BitRowwiseQuantized(values)
    theirs = partial(OPS.Fused8BitRowwiseQuantizedToFloat, packed)
    torch.testing.assert_close(ours(), theirs(), atol=0.06, rtol=0)  # A step of the codes.
    compare("from uint8", size, lambda _: ours(), lambda _: theirs())


def move(size: str) -> None:
    requests, samples, longest = {"small": sized((8, 16, 80), (2, 2, 3)), "large": (64, 256, 80)}[
        size
    ]
    lengths = torch.randint(longest + 1, (requests * 8 * samples,), dtype=torch.int32).to(DEVICE)
    values = torch.randn(int(lengths.sum()), DIM // 2, device=DEVICE).half()
    firsts = torch.arange(requests + 1, dtype=torch.int32, device=DEVICE) * samples
    total, add_up = requests * samples, OPS.asynchronous_complete_cumsum

    def reorder(_: int) -> torch.Tensor:
        moved = OPS.reorder_batched_ad_lengths(lengths, firsts, total, False)
        offsets = add_up(lengths), add_up(moved)
        return OPS.reorder_batched_sequence_embeddings(
            offsets[0], values, offsets[1], firsts, total
        )

    for name, (ours, theirs) in {
        "rebatch": (lambda _: ek.rebatch(values, lengths, [samples] * requests)[0], reorder),
        "pad": (
            lambda _: ek.pad(values, lengths, longest),
            lambda _: OPS.jagged_to_padded_dense(values, [add_up(lengths)], [longest], 0.0),
        ),
        "offsets": (lambda _: ek.lengths_to_offsets(lengths), lambda _: add_up(lengths)),
    }.items():
        assert (ours(0) == theirs(0)).all(), name
        compare(name, size, ours, theirs)


def conversions() -> None:
    for size in SIZES:
        convert(size)


def moves() -> None:
    for size in SIZES:
        move(size)


if __name__ == "__main__":
    targets.numba_target = targets.triton_target  # A rehearsal's CPU tensors go to Triton too.
    run_sections(pooled, conversions, moves)

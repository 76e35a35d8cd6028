"""Lookups on one thread: Embank beside FBGEMM and a loop that only touches the rows.

    python -m benchmarks.kernels.pooled [--quick] [--workloads NAME...] [--formats NAME...]
        [--rows N]

Embank runs through `ek.EmbeddingBags`, so its time includes torch's dispatcher, the offsets and
the check of every id and length. FBGEMM runs through `IntNBitTableBatchedEmbeddingBagsCodegen` at
its best: offsets ready-made, its bounds check off, its tables on huge pages as ours are, and for
FP8 in a process with FBGEMM_FORCE_AUTOVEC=1. Both hold the same values and must give the same sums.
In fp16 the rows are the same bytes, so both read one copy: neither can be luckier in its pages.

The touch-only limit reads one word from each cache line of each row, with the best of three
ways to prefetch. It checks nothing and writes nothing. Every call gets int32 ids of its own.

No torch op gathers, so `history` runs the CPU back end's own functions: check the ids, pad their
addresses, gather. FBGEMM looks up without pooling, then pads.
"""

import argparse
import dataclasses
import itertools
import logging
import mmap
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from numba import types

import embank_kernels as ek
from benchmarks.kernels.ratios import RATIO_HEADER, faster, within
from benchmarks.measure import Figure, keep_freed_memory, print_table, take_turns
from benchmarks.workloads import BULK, HISTORY, RANK, Workload
from embank_kernels import cpu
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.memory import (
    CACHE_LINE,
    emit_prefetch,
    instruction,
    load_int32,
    load_int64,
    prefetch,
)
from embank_kernels.formats import FORMATS

ROUNDS = 9
HUGE_PAGE = 2**21
IDS_PER_TURN = 1_000_000
DISTINCT_ROWS = 4099  # Tables repeat these, which is quick to fill and no easier to read.
# In rows, into the second-level cache and into the first; 0 is not at all.
PREFETCH_DISTANCES = ((0, 24), (64, 0), (64, 8))
WORKLOADS = {each.name: each for each in (RANK, BULK, HISTORY)}
LEAST_SPEEDUP = {"uint8": 1.4, "uint4": 1.4, "uint2": 1.4, "fp16": 1.2, "fp8_e4m3": 10}
SPARSE_TYPES = {
    "uint8": SparseType.INT8,
    "uint4": SparseType.INT4,
    "uint2": SparseType.INT2,
    "fp16": SparseType.FP16,
    "fp8_e4m3": SparseType.FP8,
    "fp32": SparseType.FP32,
}
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
DISTRIBUTIONS = {"uniform": False, "Zipf": True}

Lookup = Callable[[torch.Tensor], object]
Timings = dict[str, dict[str, Figure]]  # By distribution of ids, then by contender.


def huge_pages(size: int) -> torch.Tensor:
    """A mapping of its own: malloc may return memory that already lies on small pages."""
    mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % HUGE_PAGE :][:size])


def fill(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    for piece in table.split(len(rows)):
        piece.copy_(rows[: len(piece)])
    return table


def sample_rows(format: str, dim: int, table: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same values as our rows and as FBGEMM's, whose headers are fp16 and absent for FP8."""
    values = torch.randn(DISTINCT_ROWS, dim, generator=torch.Generator().manual_seed(table))
    ours, layout = ek.quantize_rows(values, format), FORMATS[format]
    if layout.kind == "plain":
        return ours, ours
    header, codes = ours[:, :8].view(torch.float32), ours[:, 8 : 8 + layout.code_bytes(dim)]
    if layout.kind == "fp8":
        header[:, 0] = 1
        codes.copy_(values.to(torch.float8_e4m3fn).view(torch.uint8))
        return ours, codes
    header.copy_(header.half())
    return ours, torch.cat([header.half().view(torch.uint8), codes], dim=1)


def our_tables(workload: Workload, format: str) -> list[torch.Tensor]:
    shape = workload.rows, FORMATS[format].stride(workload.dim)
    return [
        fill(huge_pages(shape[0] * shape[1]).view(shape), sample_rows(format, workload.dim, t)[0])
        for t in range(workload.tables)
    ]


def embank(workload: Workload, format: str, tables: list[torch.Tensor]) -> Lookup:
    specs = [(table, format, workload.dim) for table in tables]
    bags = ek.EmbeddingBags(specs, dtype=DTYPES[workload.dtype])
    ids, lengths = map(torch.from_numpy, workload.draw(np.random.default_rng(0)))
    by_table = ids.view(workload.tables, workload.samples, -1)
    sums = [
        ek.dequantize_rows(table[own.flatten()], format, workload.dim).view(*own.shape, -1).sum(1)
        for table, own in zip(tables, by_table, strict=True)
    ]
    check_close(bags(ids, lengths), torch.cat(sums, dim=1))
    return lambda ids: bags(ids, lengths)


def their_module(workload: Workload, format: str, mode: PoolingMode) -> torch.nn.Module:
    spec = "", workload.rows, workload.dim, SPARSE_TYPES[format], EmbeddingLocation.HOST
    bags = IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec] * workload.tables,
        device="cpu",
        pooling_mode=mode,
        bounds_check_mode=BoundsCheckMode.NONE,
        output_dtype=SPARSE_TYPES[workload.dtype],
        fp8_exponent_bits=4,
        fp8_exponent_bias=7,
    )
    bags.initialize_weights()
    bags.weights_host = huge_pages(len(bags.weights_host))
    for number, (table, _) in enumerate(bags.split_embedding_weights(split_scale_shifts=False)):
        fill(table, sample_rows(format, workload.dim, number)[1])
    return bags


def fbgemm(workload: Workload, bags: torch.nn.Module, ours: Lookup) -> Lookup:
    ids, lengths = map(torch.from_numpy, workload.draw(np.random.default_rng(0)))
    offsets = ek.lengths_to_offsets(lengths).int()
    check_close(bags(ids.int(), offsets), ours(ids))
    return lambda ids: bags(ids, offsets)


def check_close(result: torch.Tensor, expected: torch.Tensor) -> None:
    tolerance = 1e-3 if result.dtype == torch.float16 else 1e-4
    torch.testing.assert_close(result.float(), expected.float(), rtol=tolerance, atol=tolerance)


@instruction(types.void, types.int64)
def prefetch_to_l2(builder, address):
    emit_prefetch(builder, address, level=2)


@EntryPoint
def touch_rows(
    ids: Address,
    starts: Int64s,
    tables: int,
    each: int,
    stride: int,
    far: int,
    near: int,
) -> int:
    total = 0
    for table in range(tables):
        start, last = starts[table], (table + 1) * each - 1
        for i in range(table * each, last + 1):
            row = start + load_int32(ids + 4 * i) * stride
            later = start + load_int32(ids + 4 * min(i + far, last)) * stride
            soon = start + load_int32(ids + 4 * min(i + near, last)) * stride
            for offset in range(0, stride, CACHE_LINE):
                if far:
                    prefetch_to_l2(later + offset)
                if near:
                    prefetch(soon + offset)
                total ^= load_int64(row + offset)
    return total


def touch_only(tables: list[torch.Tensor], distances: tuple[int, int]) -> Lookup:
    """For rows one word longer than whole cache lines, so that each lies on one line more."""
    starts, count = np.array([table.data_ptr() for table in tables]), len(tables)
    shape = tables[0].shape[1], *distances
    return lambda ids: touch_rows(ids.numpy(), starts, count, len(ids) // count, *shape)


def race(workload: Workload, lookups: dict[str, Lookup], quick: bool) -> Timings:
    rng = np.random.default_rng(1)
    per_call = workload.tables * workload.samples * workload.longest_bag
    calls, rounds = (1, 1) if quick else (IDS_PER_TURN // per_call, ROUNDS)
    timings = {}
    for distribution, zipf in DISTRIBUTIONS.items():
        count = len(lookups) * calls * (1 + rounds)
        ids = [torch.from_numpy(workload.draw(rng, zipf)[0]).int() for _ in range(count)]
        contenders = {
            name: lambda number, lookup=lookup, ids=ids: lookup(ids[number])
            for name, lookup in lookups.items()
        }
        with torch.inference_mode():
            timings[distribution] = take_turns(contenders, calls, rounds)
    return timings


def time_format(workload: Workload, format: str, quick: bool) -> Timings:
    module = their_module(workload, format, PoolingMode.SUM)
    if FORMATS[format].kind == "plain":
        tables = [table for table, _ in module.split_embedding_weights(split_scale_shifts=False)]
    else:
        tables = our_tables(workload, format)
    ours = embank(workload, format, tables)
    lookups = {"Embank": ours, "FBGEMM": fbgemm(workload, module, ours)}
    if format == "uint8":
        lookups |= {f"touch {ahead}": touch_only(tables, ahead) for ahead in PREFETCH_DISTANCES}
    if format == "fp8_e4m3":
        lookups["uint8"] = embank(workload, "uint8", our_tables(workload, "uint8"))
    return race(workload, lookups, quick)


def time_dims(workload: Workload, quick: bool) -> Timings:
    variants = {f"dim {dim}": dataclasses.replace(workload, dim=dim) for dim in (64, 50, 63)}
    lookups = {
        name: embank(each, "uint8", our_tables(each, "uint8")) for name, each in variants.items()
    }
    return race(workload, lookups, quick)


def time_history(workload: Workload, quick: bool) -> Timings:
    tables, longest = our_tables(workload, "uint8"), workload.longest_bag
    directory = np.array([(table.data_ptr(), *table.shape) for table in tables])
    module, rng = their_module(workload, "uint8", PoolingMode.NONE), np.random.default_rng(1)
    calls, rounds = (1, 1) if quick else (IDS_PER_TURN // 10_000, ROUNDS)

    def ours(number: int) -> torch.Tensor:
        ids, lengths, _ = requests[number]
        addresses = cpu.pad(
            cpu.row_addresses(ids, lengths, directory)[0], lengths, longest, bytes(8)
        )
        out = np.empty((addresses.size, workload.dim), np.float16)
        cpu.gather(addresses, FORMATS["uint8"], out)
        return torch.from_numpy(out)

    def theirs(number: int) -> torch.Tensor:
        ids, _, offsets = requests[number]
        rows = module(torch.from_numpy(ids), offsets)
        return torch.ops.fbgemm.jagged_to_padded_dense(rows, [offsets], [longest], 0.0)

    timings = {}
    for distribution, zipf in DISTRIBUTIONS.items():
        requests = [
            (ids.astype(np.int32), lengths, ek.lengths_to_offsets(torch.from_numpy(lengths)).int())
            for ids, lengths in (workload.draw(rng, zipf) for _ in range(2 * calls * (1 + rounds)))
        ]
        check_close(ours(0), theirs(0).flatten(0, 1))
        with torch.inference_mode():
            timings[distribution] = take_turns({"Embank": ours, "FBGEMM": theirs}, calls, rounds)
    return timings


def prepare(force_autovec: bool = False) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)  # FBGEMM describes every module that it builds.
    keep_freed_memory()
    if force_autovec:
        os.environ["FBGEMM_FORCE_AUTOVEC"] = "1"


def compare(format: str, figures: dict[str, Figure]) -> Iterator[list[object]]:
    ours = figures["Embank"]
    yield faster(ours, "FBGEMM", figures["FBGEMM"], LEAST_SPEEDUP[format])
    if f"touch {PREFETCH_DISTANCES[0]}" in figures:
        limit = min((figures[f"touch {n}"] for n in PREFETCH_DISTANCES), key=lambda f: f.median)
        yield within(ours, "touch only", limit)
    if format == "fp8_e4m3":
        yield within(ours, "our uint8", figures["uint8"], 1.15)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times lookups beside FBGEMM.")
    parser.add_argument("--quick", action="store_true", help="a rehearsal on small tables")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--formats", nargs="+", choices=LEAST_SPEEDUP, default=LEAST_SPEEDUP)
    parser.add_argument("--rows", type=int, help="of each table, instead of the workload's")
    options = parser.parse_args()
    prepare()
    rows, quick = {ids: [] for ids in DISTRIBUTIONS}, options.quick
    for name, format in itertools.product(options.workloads, options.formats):
        count = options.rows or (10_000 if quick else WORKLOADS[name].rows)
        workload = dataclasses.replace(WORKLOADS[name], rows=count)
        if name == "history":
            timings = time_history(workload, quick) if format == "uint8" else {}
        elif format == "fp8_e4m3":
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, prepare, (True,)) as autovec:
                timings = autovec.submit(time_format, workload, format, quick).result()
        else:
            timings = time_format(workload, format, quick)
        for ids, figures in timings.items():
            rows[ids] += [[f"`{name}` {format}", *cells] for cells in compare(format, figures)]
        if (name, format) == ("rank", "uint8"):
            for ids, figures in time_dims(workload, quick).items():
                for dim in ("dim 50", "dim 63"):
                    cells = within(figures[dim], "dim 64", figures["dim 64"], 1.15)
                    rows[ids].append([f"`rank` uint8, {dim}", *cells])

    print_table(("uniform ids", *RATIO_HEADER), rows["uniform"])
    print_table(("Zipf ids (no targets)", *RATIO_HEADER[:-2]), [row[:-2] for row in rows["Zipf"]])


if __name__ == "__main__":
    main()

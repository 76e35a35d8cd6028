"""The kernels against the GPU's copy bandwidth and against torch. A part of `make gpu-check`.

Each kernel takes turns with a 2 GB device-to-device copy, and both count bytes read and written.
A pooled lookup counts only its rows and its output. It is `bulk`, scaled to 3.3 GB of uint8 tables
and 65,536 samples; a call reads 50 times what the cache holds, and three sets of ids take turns.
The targets are on the kernel that the server launches, which is given row addresses.
`ek.EmbeddingBags`, which first checks the ids and finds their addresses, is shown beside it. Torch
gets all tables as one, and writes fp16 where it reads fp16. The other ops are the public ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import embank_kernels as ek
from benchmarks.gpu.part import DEVICE, report, run_sections, sized, time_on_device_us
from benchmarks.measure import Figure
from benchmarks.workloads import BULK
from embank_kernels import gpu, reference
from embank_kernels.formats import FORMATS, HEADER_BYTES
from embank_kernels.ops import targets
from embank_kernels.pooling import PooledFeature, PoolLayout

WORK = sized(
    replace(BULK, rows=3_000_000, samples=65_536),
    replace(BULK, tables=2, rows=8, samples=2, shortest_bag=3, longest_bag=3),
)
BAG = WORK.longest_bag
COPY_BYTES = sized(2 << 30, 4096)
ROW_BYTES = 128
OF_COPY = "% of copy"

Call = Callable[[int], object]


def beside_copy(contenders: dict[str, Call]) -> dict[str, Figure]:
    source, target = torch.zeros((2, COPY_BYTES), dtype=torch.uint8, device=DEVICE)
    return time_on_device_us({"copy": lambda _: target.copy_(source), **contenders})


def ratio(times: dict[str, Figure], name: str, to: str, factor: float = 1.0) -> Figure:
    """How many times as fast as `to`, round by round."""
    pairs = zip(times[to].rounds, times[name].rounds, strict=True)
    return Figure([factor * theirs / ours for theirs, ours in pairs])


def share_of_copy(times: dict[str, Figure], name: str, moved_bytes: int) -> Figure:
    return ratio(times, name, "copy", 100 * moved_bytes / (2 * COPY_BYTES))


def copy_bandwidth() -> None:
    times_us = beside_copy({})["copy"].rounds
    report("copy", Figure([2 * COPY_BYTES / each / 1e3 for each in times_us]), "GB/s")


class Bulk:
    """The bags of the scaled `bulk`, as rows of one table that holds all the features' tables."""

    def __init__(self, zipf: bool) -> None:
        rng = np.random.default_rng(0)
        drawn = [WORK.draw(rng, zipf) for _ in range(3)]
        self.ids = [torch.from_numpy(ids).to(DEVICE) for ids, _ in drawn]
        self.lengths = torch.from_numpy(drawn[0][1]).to(DEVICE)
        self.offsets = torch.arange(len(self.lengths) + 1, device=DEVICE) * BAG
        first_rows = torch.arange(WORK.tables, device=DEVICE)[:, None] * WORK.rows
        self.rows = [(ids.view(WORK.tables, -1) + first_rows).flatten() for ids in self.ids]

    def check(self, pooled: torch.Tensor, table: torch.Tensor, format: str) -> None:
        """Compares some bags of every table, from the first set of ids, with the reference."""
        if pooled.shape[1] != WORK.dim:  # Ours has the features side by side.
            pooled = pooled.view(WORK.samples, WORK.tables, WORK.dim).transpose(0, 1)
        bags = torch.randint(len(self.lengths), (256,)).to(DEVICE)
        rows = table[self.rows[0].view(-1, BAG)[bags].flatten()].cpu()
        expected = reference.dequantize_rows(rows, format, WORK.dim).view(-1, BAG, WORK.dim).sum(1)
        tolerance = 0.05 if pooled.dtype == torch.float16 else 1e-3
        found = pooled.reshape(-1, WORK.dim)[bags].float().cpu()
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)

    def kernel(self, table: torch.Tensor, format: str) -> Call:
        addresses = [table.data_ptr() + rows * table.shape[1] for rows in self.rows]
        layout = PoolLayout([PooledFeature(FORMATS[format], WORK.dim, False, False)] * WORK.tables)
        out = torch.empty((WORK.samples, layout.total_dim), device=DEVICE)

        def call(number: int) -> torch.Tensor:
            gpu.pool(addresses[number % 3], self.offsets, None, layout, out)
            return out

        return call

    def public_op(self, table: torch.Tensor, format: str) -> Call:
        bags = ek.EmbeddingBags([(each, format, WORK.dim) for each in table.chunk(WORK.tables)])
        return lambda number: bags(self.ids[number % 3], self.lengths)

    def torch_fp16(self, table: torch.Tensor) -> Call:
        pool = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
        return lambda number: pool(self.rows[number % 3], table.view(torch.float16), self.offsets)

    def torch_uint8(self, table: torch.Tensor) -> Call:
        header_last = torch.cat([table[:, HEADER_BYTES:], table[:, :HEADER_BYTES]], 1)
        pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
        return lambda number: pool(
            header_last, self.rows[number % 3], self.offsets, include_last_offset=True
        )


def make_table(format: str) -> torch.Tensor:
    values = (torch.randn((WORK.rows, WORK.dim), device=DEVICE) for _ in range(WORK.tables))
    return torch.cat([ek.quantize_rows(each, format) for each in values])


def pooled_bandwidth() -> None:
    uniform, zipf = Bulk(zipf=False), Bulk(zipf=True)
    for format, goal in {"uint8": 70, "fp8_e4m3": 70, "uint4": None, "uint2": None}.items():
        table = make_table(format)
        contenders = {}
        for name, bulk, call, target in [
            (f"pooled {format}", uniform, uniform.kernel(table, format), goal),
            (f"pooled {format}, Zipf", zipf, zipf.kernel(table, format), None),
            (f"ek.EmbeddingBags {format}", uniform, uniform.public_op(table, format), None),
        ]:
            bulk.check(call(0), table, format)
            contenders[name] = call, target
        times = beside_copy({name: call for name, (call, _) in contenders.items()})
        moved = len(uniform.lengths) * (BAG * table.shape[1] + WORK.dim * 4)
        for name, (_, target) in contenders.items():
            report(name, share_of_copy(times, name, moved), OF_COPY, at_least=target)


def pooled_against(
    peer: str, peer_format: str, make_peer: Callable[..., Call], goal: float
) -> None:
    bulk = Bulk(zipf=False)
    tables = {name: make_table(name) for name in dict.fromkeys(["uint8", "fp8_e4m3", peer_format])}
    contenders = {peer: make_peer(bulk, tables[peer_format])}
    bulk.check(contenders[peer](0), tables[peer_format], peer_format)
    for format in "uint8", "fp8_e4m3":
        contenders[format] = bulk.kernel(tables[format], format)
        bulk.check(contenders[format](0), tables[format], format)
    times = time_on_device_us(contenders)
    for format in "uint8", "fp8_e4m3":
        report(f"pooled {format} against {peer}", ratio(times, format, peer), "x", at_least=goal)


def pooled_against_fp16() -> None:
    pooled_against("torch's fp16 embedding_bag", "fp16", Bulk.torch_fp16, 1.5)


def pooled_against_quantized() -> None:
    pooled_against("torch's quantized embedding_bag", "uint8", Bulk.torch_uint8, 1.0)


def quantize() -> None:
    values = torch.randn((sized(8_000_000, 8), WORK.dim), device=DEVICE)
    for format, seed in ("uint8", None), ("uint4", None), ("fp8_e4m3", None), ("fp8_e4m3", 7):
        rounding = "nearest" if seed is None else "stochastic"
        call = partial(ek.quantize_rows, values, format, rounding=rounding, seed=seed)
        rows, first = call(), max(len(values) - 1000, 0)
        expected = reference.quantize_rows(values[first:].cpu(), format, seed, first)
        assert torch.equal(rows[first:].cpu(), expected)
        times = beside_copy({"ours": lambda _, call=call: call()})
        share = share_of_copy(times, "ours", values.nbytes + rows.nbytes)
        report(f"quantize to {format}, {rounding}", share, OF_COPY, at_least=80)


def random_bags(bags: int, longest: int) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.randint(longest + 1, (bags,), dtype=torch.int32, device=DEVICE)
    shape = int(lengths.sum()), ROW_BYTES
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=DEVICE), lengths


def rebatch() -> None:
    requests, features, samples = sized((64, 8, 1024), (2, 2, 2))
    values, lengths = random_bags(requests * features * samples, 80)
    call = partial(ek.rebatch, values, lengths, [samples] * requests)
    runs = values.split(lengths.view(-1, samples).sum(1).tolist())
    expected = torch.cat([run for feature in range(features) for run in runs[feature::features]])
    assert torch.equal(call()[0], expected)
    times = beside_copy({"ours": lambda _: call()})
    report("rebatch", share_of_copy(times, "ours", 2 * values.nbytes), OF_COPY, at_least=80)


def pad() -> None:
    longest = 200
    values, lengths = random_bags(sized(131_072, 2), longest)
    dense = ek.pad(values, lengths, longest)
    filled = torch.arange(longest, device=DEVICE) < lengths[:, None]
    assert torch.equal(dense[filled], values)
    assert torch.equal(dense.amax(2) > 0, filled)
    times = beside_copy({"ours": lambda _: ek.pad(values, lengths, longest)})
    report("pad", share_of_copy(times, "ours", values.nbytes + dense.nbytes), OF_COPY, at_least=80)


if __name__ == "__main__":
    targets.numba_target = targets.triton_target  # A rehearsal's CPU tensors go to Triton too.
    run_sections(
        copy_bandwidth,
        pooled_bandwidth,
        quantize,
        rebatch,
        pad,
        pooled_against_fp16,
        pooled_against_quantized,
    )

"""Converting, rebatching and padding on one thread, beside FBGEMM, torch and a memory copy.

    python -m benchmarks.kernels.ops [--quick]

Embank runs through its public torch ops, with their checks and the allocation of the result. Each
case has a size that fits the last-level cache and one that does not. FBGEMM gets its offsets
ready-made, and the memory copy allocates its result as Embank does. Large inputs are on huge pages,
and glibc keeps freed memory, so that nobody is timed on page faults.
"""

import argparse
from collections.abc import Callable, Iterator

import fbgemm_gpu  # noqa: F401  Registers torch.ops.fbgemm.
import numpy as np
import torch

import embank_kernels as ek
from benchmarks.kernels.ratios import RATIO_HEADER, faster, within
from benchmarks.measure import Figure, keep_freed_memory, print_table, take_turns
from benchmarks.workloads import HISTORY

ROUNDS = 15
BYTES_PER_TURN = 100_000_000
DIM = 128
CONVERTED_ROWS = (4096, 200_000)
REQUESTS = (2, 32)  # Of the `history` workload, whose rows are 128 bytes in fp16.

fbgemm = torch.ops.fbgemm
Row = list[object]


def race(contenders: dict[str, Callable[[], object]], size: int, quick: bool) -> dict[str, Figure]:
    calls, rounds = (1, 1) if quick else (max(1, BYTES_PER_TURN // size), ROUNDS)
    numbered = {name: lambda _, run=run: run() for name, run in contenders.items()}
    return take_turns(numbered, calls, rounds)


def torch_fp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = values.abs().amax(dim=1, keepdim=True) / 448
    return (values / scale).to(torch.float8_e4m3fn), scale


def check_conversions(values: torch.Tensor) -> None:
    def error(decoded: torch.Tensor) -> float:
        return (decoded - values).square().mean().sqrt().item()

    theirs = {
        "uint8": fbgemm.Fused8BitRowwiseQuantizedToFloat(
            fbgemm.FloatToFused8BitRowwiseQuantized(values)
        ),
        **{
            f"uint{bits}": fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(
                fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, bits), bits
            )
            for bits in (4, 2)
        },
        "fp8_e4m3": ek.from_fp8(*torch_fp8(values)),
    }
    for format, decoded in theirs.items():
        # Stochastic rounding doubles the variance of the error.
        for rounding, factor in (("nearest", 1), ("stochastic", 2**0.5)):
            ours = ek.dequantize_rows(ek.quantize_rows(values, format, rounding), format, DIM)
            np.testing.assert_allclose(error(ours), factor * error(decoded), rtol=0.02)
    torch.testing.assert_close(ek.to_fp8(values, "fp8_e4m3"), torch_fp8(values), rtol=0, atol=0)


def conversions(rows: int, quick: bool) -> Iterator[Row]:
    values = torch.from_numpy(np.random.default_rng(0).standard_normal((rows, DIM), np.float32))
    check_conversions(values[:4096])
    times = race(
        {
            "uint8": lambda: ek.quantize_rows(values, "uint8"),
            "uint8 stochastic": lambda: ek.quantize_rows(values, "uint8", "stochastic", 7),
            "FBGEMM uint8": lambda: fbgemm.FloatToFused8BitRowwiseQuantized(values),
            "uint4": lambda: ek.quantize_rows(values, "uint4"),
            "uint4 stochastic": lambda: ek.quantize_rows(values, "uint4", "stochastic", 7),
            "FBGEMM uint4": lambda: fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, 4),
            "uint2": lambda: ek.quantize_rows(values, "uint2"),
            "FBGEMM uint2": lambda: fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, 2),
            "FP8": lambda: ek.to_fp8(values, "fp8_e4m3"),
            "FP8 stochastic": lambda: ek.to_fp8(values, "fp8_e4m3", rounding="stochastic", seed=7),
            "torch FP8": lambda: torch_fp8(values),
        },
        values.nbytes,
        quick,
    )
    size = f"{rows:,} x {DIM}"
    for name, target in {"uint8": 1.5, "uint4": 1, "uint2": 1, "FP8": 3}.items():
        peer = "torch" if name == "FP8" else "FBGEMM"
        ours, theirs = times[name], times[f"{peer} {name}"]
        yield [f"fp32 to {name}", size, *faster(ours, peer, theirs, target)]
    for name in ("uint8", "uint4", "FP8"):
        ours = times[f"{name} stochastic"]
        yield [f"stochastic {name}", size, *within(ours, "nearest", times[name], 1.6)]


def movers(requests: int, quick: bool) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    lengths = torch.from_numpy(np.concatenate([HISTORY.draw(rng)[1] for _ in range(requests)]))
    shape = int(lengths.sum()), HISTORY.dim
    values = torch.from_numpy(rng.standard_normal(shape, np.float32).astype(np.float16))
    sizes, longest = [HISTORY.samples] * requests, HISTORY.longest_bag
    starts = torch.arange(0, sum(sizes) + 1, HISTORY.samples, dtype=torch.int32)
    offsets = fbgemm.asynchronous_complete_cumsum(lengths)
    reordered = fbgemm.asynchronous_complete_cumsum(
        fbgemm.reorder_batched_ad_lengths(lengths, starts, sum(sizes))
    )
    cases = {
        "rebatch": (
            lambda: ek.rebatch(values, lengths, sizes)[0],
            lambda: fbgemm.reorder_batched_sequence_embeddings(
                offsets, values, reordered, starts, sum(sizes)
            ),
        ),
        "pad": (
            lambda: ek.pad(values, lengths, longest),
            lambda: fbgemm.jagged_to_padded_dense(values, [offsets], [longest], 0.0),
        ),
    }
    for name, (ours, theirs) in cases.items():
        torch.testing.assert_close(ours(), theirs(), rtol=0, atol=0)
        source = ours().numpy().copy()
        contenders = {"ours": ours, "theirs": theirs, "copy": source.copy}
        times, size = race(contenders, source.nbytes, quick), f"{source.nbytes / 1e6:.1f} MB"
        yield [name, size, *faster(times["ours"], "memory copy", times["copy"], 0.8)]
        yield [name, size, *faster(times["ours"], "FBGEMM", times["theirs"], 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times conversions, rebatch and pad.")
    parser.add_argument("--quick", action="store_true", help="a rehearsal with one round")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    keep_freed_memory()
    rows = [row for count in CONVERTED_ROWS for row in conversions(count, quick)]
    rows += [row for count in REQUESTS for row in movers(count, quick)]
    print_table(("op", "size", *RATIO_HEADER), rows)


if __name__ == "__main__":
    main()

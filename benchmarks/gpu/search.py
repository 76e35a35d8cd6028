"""Exact search on a GPU, beside its copy bandwidth and torch. A part of `make gpu-check`.

It finds the top 100 of 10 million uint8 rows. "The scan" is the kernel alone, over the whole table,
with the bars of the search's last slab. "The search" is a call of `embank_server.open`, from the
queries to ids and scores on the host. Torch multiplies fp16 copies of the rows and calls `topk`.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import embank_server
from benchmarks.gpu.bandwidth import OF_COPY, beside_copy, ratio, share_of_copy
from benchmarks.gpu.part import DEVICE, report, run_sections, sized
from benchmarks.measure import Figure
from embank_kernels.formats import UINT8
from embank_server import Table, publish
from embank_server.engine.devices.cuda import device as cuda
from embank_server.search import gpu
from harness.gpu.runtimes import SmallRuntime

ROWS, TOP_K = sized((10_000_000, 100), (100, 5))
FEW, MANY = sized((16, 256), (2, 17))


def search(dim: int) -> None:
    values, launches = torch.randn((ROWS, dim), device=DEVICE), []
    launch = gpu.launch_scan

    def noted_launch(*arguments) -> None:
        launches[:] = arguments
        launch(*arguments)

    with tempfile.TemporaryDirectory() as folder:
        chunks = (each.cpu().numpy() for each in values.split(1 << 20))
        publish(store := Path(folder, "store"), {"items": Table(chunks, format="uint8")})
        with embank_server.open(store, device="cuda:0") as local:
            halves = values.half()
            for count in FEW, MANY:
                queries = torch.randn((count, dim), device=DEVICE)
                ours = partial(local.search, "items", query=queries.cpu().numpy(), top_k=TOP_K)
                gpu.launch_scan = noted_launch
                found, gpu.launch_scan = ours().ids, launch
                right = (queries[:FEW] @ values.T).topk(TOP_K).indices.cpu().numpy()
                assert np.mean([np.isin(*pair) for pair in zip(found, right, strict=False)]) >= 0.8
                table, _, *others = launches
                contenders = {
                    "scan": partial(launch, table, range(ROWS), *others),
                    "search": ours,
                    "torch": lambda own=queries: (own.half() @ halves.T).topk(TOP_K),
                }
                times = beside_copy({n: lambda _, c=call: c() for n, call in contenders.items()})
                what, is_few = f"dim {dim}, {count} queries", count == FEW
                share = share_of_copy(times, "scan", ROWS * UINT8.stride(dim))
                report(f"the scan, {what}", share, OF_COPY, at_least=70 if is_few else None)
                speedup = ratio(times, "search", "torch")
                report(f"the search against torch, {what}", speedup, "x", None if is_few else 5)
                took_ms = Figure([each / 1000 for each in times["search"].rounds])
                report(f"the search, {what}", took_ms, "ms")


def search_dim_64() -> None:
    search(64)


def search_dim_128() -> None:
    search(128)


if __name__ == "__main__":
    if DEVICE.type == "cpu":
        cuda.CudaRuntime = SmallRuntime
    run_sections(search_dim_64, search_dim_128)

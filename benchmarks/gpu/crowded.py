"""A table that does not fit on the GPU twice is swapped under load. A part of `make gpu-check`.

The new one must wait in pinned memory and then move to the GPU, and neither may hold up a lookup.
Besides, a model on the GPU is published and offloaded.
"""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.part import DEVICE, PATIENT, SERVER_MODULE, report, run_sections, sized
from benchmarks.measure import Figure
from embank import Client
from embank.torch import offload
from embank_server import Table, publish
from embank_server.training import Publisher
from harness.gpu.target import ON_GPU
from harness.servers import serve, wait_until

DIM = 256
TABLE_BYTES = sized(4 << 30, 17 << 20)  # A rehearsal's GPU has 32 MiB.
ROWS = TABLE_BYTES // (4 * DIM)


def publish_table(store: Path, value: float) -> int:
    table = Table(np.broadcast_to(np.float32(value), (ROWS, DIM)))
    return publish(store, {"t": table}, replace=True)


def crowd_the_gpu() -> torch.Tensor | None:
    """Leaves a server its headroom, its context and buffers, and room for 1.5 tables."""
    if not ON_GPU:
        return None
    free, total = torch.cuda.mem_get_info(DEVICE)
    left = total // 16 + (1 << 30) + TABLE_BYTES * 3 // 2
    return torch.empty(max(free - left, 0), dtype=torch.uint8, device=DEVICE)


def call_until(stop: threading.Event, client: Client) -> list[float]:
    took_s = []
    while not stop.is_set():
        start = time.perf_counter()
        rows = client.rows("t", [0, ROWS // 2, ROWS - 1])
        took_s.append(time.perf_counter() - start)
        assert rows.min() == rows.max() in (1, 2)
    return took_s


def swap_on_a_crowded_gpu() -> None:
    _ballast, stop = crowd_the_gpu(), threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        publish_table(store := Path(folder) / "store", 1)
        with (
            serve(store, "--device", "cuda:0", *PATIENT, module=SERVER_MODULE) as server,
            Client(server.address, timeout_s=60) as client,
            ThreadPoolExecutor(1) as thread,
        ):
            assert client.tables()["t"].placement == "gpu"
            assert (client.rows("t", [0]) == 1).all()
            version = publish_table(store, 2)  # Its writing is not the server's, and is not timed.
            caller = thread.submit(call_until, stop, client)
            try:
                wait_until(lambda: "has moved to cuda:0" in server.log() or caller.done(), 60)
            finally:
                stop.set()
            took_s = caller.result()
            assert "does not fit on cuda:0" in server.log()
            assert client.tables()["t"].placement == "gpu"
            assert (client.rows("t", [ROWS - 1], min_version=version) == 2).all()
    report("longest lookup during a crowded swap", Figure([max(took_s) * 1e3]), "ms", under=50)


def publish_and_offload() -> None:
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(50, 8), torch.nn.Linear(8, 1)).to(DEVICE)
    ids, optimizer = torch.randint(50, (4, 3)).to(DEVICE), torch.optim.SGD(model.parameters(), 0.1)
    with tempfile.TemporaryDirectory() as folder:
        with closing(Publisher(model, store := Path(folder) / "store")) as publisher:
            publisher.publish()
            model(ids).sum().backward()
            optimizer.step()
            publisher.flush()
        expected = model(ids).detach()
        with serve(store) as server, Client(server.address) as client:
            torch.testing.assert_close(offload(model, client)(ids), expected, atol=1e-4, rtol=0)


if __name__ == "__main__":
    run_sections(swap_on_a_crowded_gpu, publish_and_offload)

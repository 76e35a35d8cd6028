"""The whole GPU server beside the CPU server, on `rank`. A part of `make gpu-check`.

One Python caller keeps a stream full of bundles of 32 requests, and the servers take turns. The
caller may be what limits the rate; CPU time is the server's own.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.gpu import rank as gpu_rank
from benchmarks.gpu.part import report, run_sections, sized
from benchmarks.measure import Figure
from benchmarks.workloads import RANK
from embank.wire import decode_tensor
from tests.support.servers import serve

WORK = sized(RANK, replace(RANK, tables=1, rows=50, samples=1))


def beside_the_cpu_server() -> None:
    with tempfile.TemporaryDirectory() as folder:
        gpu_rank.publish_tables(store := Path(folder) / "store", WORK)
        flags = "--max-queue-wait-ms", "60000"
        module = sized("embank_server", "tests.gpu.server")
        with (
            serve(store, "--device", "cuda:0", *flags, module=module) as on_gpu,
            serve(store, *flags) as on_cpu,
        ):
            servers = {"GPU": on_gpu, "CPU": on_cpu}
            transport = "native" if on_gpu.metric("embank_transport", name="native") else "grpcio"
            for kind in gpu_rank.KINDS:
                bodies = gpu_rank.requests(WORK, kind, sized(8, 1) * gpu_rank.BATCH)
                replies = (gpu_rank.call(each, bodies[0]).pooled for each in servers.values())
                np.testing.assert_allclose(
                    *(decode_tensor(r.values, "values") for r in replies), rtol=2e-3
                )
                rounds = {name: [] for name in servers}
                for _ in range(sized(5, 1)):
                    for name, server in servers.items():
                        count = sized(40, 1) * gpu_rank.BATCH
                        rounds[name].append(gpu_rank.press(server, bodies, count, bundled=True))
                for name, own in rounds.items():
                    what = f"{name} server over {transport}, {kind} rank"
                    report(what, Figure([each["rate"] for each in own]), "a second")
                    report(f"{what}, host CPU", Figure([each["cpu_us"] for each in own]), "us")


if __name__ == "__main__":
    run_sections(beside_the_cpu_server)

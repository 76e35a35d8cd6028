"""Unary calls from h2load, since a Python caller cannot saturate a native server."""

import re
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.serving.links import Dialect, open_channel
from benchmarks.serving.load import Turn
from benchmarks.serving.tables import Bags, expected
from benchmarks.workloads import Workload
from harness.meters import cpu_seconds

CONNECTIONS, IN_FLIGHT = 4, 64
PREFIX_BYTES = 5  # Of a gRPC message: whether it is compressed, and its size.


async def saturate(
    pid: int, address: str, dialect: Dialect, workload: Workload, bags: Bags, count: int
) -> Turn:
    """Sends one request `count` times, so its rows stay in the cache.

    h2load does not read gRPC's status. But a failed call has no body, so all is well if one reply
    is right and the bodies add up to `count` times its size.
    """
    request = dialect.encode(bags)
    async with open_channel(address) as channel:
        reply = await channel.unary_unary(dialect.unary_method)(request, timeout=60)
    if dialect.values(dialect.parse(reply)) != expected(workload, bags).tobytes():
        raise RuntimeError(f"wrong answer on {workload.name}")
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(len(request).to_bytes(PREFIX_BYTES) + request)
        command = [
            *("h2load", f"-n{count}", f"-c{CONNECTIONS}", f"-m{IN_FLIGHT // CONNECTIONS}", "-N60"),
            *("-Hcontent-type: application/grpc", "-Hte: trailers"),
            *(f"--data={body}", f"--log-file={log}", f"http://{address}{dialect.unary_method}"),
        ]
        server_s, client_s = cpu_seconds(pid), _children_s()
        summary = subprocess.check_output(command, text=True)
        server_s, client_s = cpu_seconds(pid) - server_s, _children_s() - client_s
        sent_us, _, took_us = np.loadtxt(log, usecols=(0, 1, 2), unpack=True)
    if re.findall(r"\((\d+)\) data", summary) != [str(count * (PREFIX_BYTES + len(reply)))]:
        raise RuntimeError(f"some of h2load's calls failed:\n{summary}")
    wall_s = ((sent_us + took_us).max() - sent_us.min()) / 1e6
    p50, p99 = np.percentile(took_us, [50, 99])
    return Turn(server_s / count * 1e6, client_s / count * 1e6, count / wall_s, p50, p99)


def _children_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime

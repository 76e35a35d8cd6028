"""The server's CPU for one Convert, Rebatch or Pad, beside what it cannot do without.

A request of 64 KB stands beside a lookup that moves as many bytes, each from 32 callers. One of
8 MB stands beside its kernel plus TCP alone, which is a thread that only receives and sends as many
bytes, each from one caller. The two take turns over loopback, after the answer has been checked.
"""

import argparse
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np

from benchmarks.measure import Figure, keep_freed_memory, print_table, verdict
from benchmarks.serving.lookups import dialect_of
from benchmarks.serving.stores import publish_tables
from benchmarks.workloads import Workload
from embank.bench.generator import Load
from embank.bench.native import NativeSender
from embank.bench.sender import Target
from embank.protobuf.wire import encode_tensor
from embank.transport.channels import SERVICE, Endpoint
from embank.v1 import transform_pb2 as pb
from embank_kernels import cpu
from embank_kernels.formats import FORMATS
from harness.meters import cpu_seconds
from harness.servers import Server, serve

DIM, SMALL_ROWS, LARGE_ROWS = 128, 128, 16_384
SMALL_TARGET, LARGE_TARGET = 1.5, 1.3
CALLERS = 32
FP8, FP32 = FORMATS["fp8_e4m3"], FORMATS["fp32"]
rng = np.random.default_rng(0)


class Case(NamedTuple):
    rpc: str
    request: bytes
    kernel: Callable[[], np.ndarray]  # The reply must hold what it returns.


class Contest(NamedTuple):
    name: str
    ours: Callable[[], float]  # Takes a turn, and returns the microseconds of CPU for one request.
    beside: str
    theirs: Callable[[], float]
    most: float  # The target for their ratio.


def cases(rows: int) -> dict[str, Case]:
    values = rng.standard_normal((rows, DIM), np.float32)
    lengths, sizes = np.full(rows // 4, 4, np.int32), [rows // 32] * 2
    codes, scales = cpu.to_fp8(values, FP8, "row")
    tensor, format = encode_tensor(values), "ROW_FORMAT_FP8_E4M3"
    bags = {"values": tensor, "lengths": encode_tensor(lengths)}
    quantize = {"values": tensor, "format": format, "rounding": "ROUNDING_STOCHASTIC", "seed": 1}
    parts = {"codes": encode_tensor(codes), "scales": encode_tensor(scales)}
    dequantize = {"quantized": {"format": format, "dim": DIM, **parts}}
    found = {
        "stochastic fp32 to FP8": (
            pb.ConvertRequest(quantize=quantize),
            lambda: cpu.to_fp8(values, FP8, "row", seed=1)[0],
        ),
        "FP8 to fp32": (
            pb.ConvertRequest(dequantize=dequantize),
            lambda: cpu.from_fp8(codes, scales, FP32),
        ),
        "rebatch": (
            pb.RebatchRequest(**bags, batch_sizes=sizes),
            lambda: cpu.rebatch(values, lengths, sizes)[0],
        ),
        "pad": (pb.PadRequest(**bags, max_length=5), lambda: cpu.pad(values, lengths, 5, bytes(4))),
    }
    return {
        name: Case(type(request).__name__.removesuffix("Request"), request.SerializeToString(), run)
        for name, (request, run) in found.items()
    }


def lookup_moving(size_bytes: int) -> Workload:
    """`rank`, with fewer features: a bag is 5 ids and a length out, and 64 fp16 back."""
    return Workload("small rank", 8, 200_000, 64, size_bytes // 172 // 8, 5, 5, "sum", "fp16")


def server_us(sender: NativeSender, pid: int, callers: int, seconds: float) -> float:
    before = cpu_seconds(pid)
    tally = sender.run(Load(concurrency=callers, duration_s=seconds))
    assert not tally.errors, tally.errors
    return (cpu_seconds(pid) - before) / len(tally.latency) * 1e6


def thread_us(work: Callable[[], object], calls: int = 20) -> float:
    work()
    before = time.thread_time()
    for _ in range(calls):
        work()
    return (time.thread_time() - before) / calls * 1e6


def ask_over_tcp(address: tuple[str, int], request_bytes: int, reply_bytes: int) -> None:
    request, reply = rng.bytes(request_bytes), bytearray(reply_bytes)
    with socket.create_connection(address) as connection:
        connection.sendall(request)
        while connection.recv_into(reply, reply_bytes, socket.MSG_WAITALL):
            connection.sendall(request)


def tcp_us(request_bytes: int, reply_bytes: int) -> float:
    request, reply = bytearray(request_bytes), rng.bytes(reply_bytes)

    def answer() -> None:
        connection.recv_into(request, request_bytes, socket.MSG_WAITALL)
        connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener.getsockname(), request_bytes, reply_bytes
        caller = multiprocessing.get_context("fork").Process(target=ask_over_tcp, args=arguments)
        caller.start()
        with listener.accept()[0] as connection:
            taken_us = thread_us(answer)
            caller.terminate()
            caller.join()
    return taken_us


def checked_reply_bytes(address: str, case: Case) -> int:
    with Endpoint(address, None, None).open(grpc) as channel:
        reply = channel.unary_unary(SERVICE + case.rpc)(case.request)
    assert case.kernel().tobytes() in reply
    return len(reply)


def contests(server: Server, turn_s: float) -> Iterator[Contest]:
    def turn(requests: list[bytes], rpc: str, callers: int) -> Callable[[], float]:
        sender = NativeSender(Target(server.address, connections=min(callers, 4)), requests, rpc)
        return partial(server_us, sender, server.process.pid, callers, turn_s)

    def floor_us(case: Case, reply_bytes: int) -> float:
        return tcp_us(len(case.request), reply_bytes) + thread_us(case.kernel)

    for name, case in cases(SMALL_ROWS).items():
        lookup = lookup_moving(len(case.request) + checked_reply_bytes(server.address, case))
        requests = [dialect_of(lookup).encode(lookup.draw(rng)) for _ in range(1000)]
        ours, theirs = turn([case.request], case.rpc, CALLERS), turn(requests, "Lookup", CALLERS)
        yield Contest(f"{name}, 64 KB", ours, "a lookup", theirs, SMALL_TARGET)
    for name, case in cases(LARGE_ROWS).items():
        ours = turn([case.request], case.rpc, 1)
        theirs = partial(floor_us, case, checked_reply_bytes(server.address, case))
        yield Contest(f"{name}, 8 MB", ours, "TCP and the kernel", theirs, LARGE_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn-s", type=float, default=0.4)
    options = parser.parse_args()
    keep_freed_memory()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        publish_tables(store := Path(folder, "store"), lookup_moving(0))
        with serve(store) as server:
            for each in contests(server, options.turn_s):
                _, *rounds = [(each.ours(), each.theirs()) for _ in range(1 + options.rounds)]
                ours, theirs = map(Figure, zip(*rounds, strict=True))
                ratio = ours.median / theirs.median
                target = f"{each.most}x: {verdict(ratio <= each.most)}"
                lines.append([each.name, ours, each.beside, theirs, f"{ratio:.2f}x", target])
    print_table(["request", "server CPU, us", "beside", "its us", "ratio", "target"], lines)


if __name__ == "__main__":
    main()

"""Python's side of the native sender: what it is told, and what its counts mean."""

import math
import socket
import ssl
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

import grpc
import numpy as np

from embank.bench import generator
from embank.bench.generator import NOT_SENT, PROGRESS_EVERY_S, Load
from embank.bench.sender import ASK_FOR_STAGE_TIMES, STAGE_TIMES_EVERY, Target
from embank.bench.tally import Tally
from embank.errors import EmbankError, call_error, stream_error
from embank.transport.bundles import MAX_BUNDLE_BYTES
from embank.transport.channels import SERVICE, Endpoint, Tls
from embank.v1 import lookup_pb2 as pb
from embank.v1.error_pb2 import Error

if TYPE_CHECKING:
    from embank.bench._sender import Taken

# Python reads the stage times, so they must not come faster than this.
STAGE_TIMES_GAP_S = 0.001
_DRAWN_GAPS = 2**16
_MAX_TIMEOUT_MS = 10**8 - 1  # gRPC's header has eight digits.
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Address = str | tuple[str, int]  # A Unix socket's path, or an IP address and a port.


class TlsFiles(NamedTuple):
    server_name: str
    roots: bytes
    identity: tuple[bytes, bytes] | None


class Server(NamedTuple):
    addresses: list[Address]  # One for each connection.
    tls: TlsFiles | None
    uri: str
    headers: list[tuple[str, str]]
    timeout_s: float


class Sampling(NamedTuple):
    every: int = STAGE_TIMES_EVERY
    gap_s: float = STAGE_TIMES_GAP_S
    suffix: bytes = ASK_FOR_STAGE_TIMES
    field: int = pb.LookupResponse.STAGE_TIMES_FIELD_NUMBER


class Envelope(NamedTuple):
    requests: int = pb.LookupStreamRequest.REQUESTS_FIELD_NUMBER
    request_tag: int = pb.TaggedRequest.TAG_FIELD_NUMBER
    timeout_us: int = pb.TaggedRequest.TIMEOUT_US_FIELD_NUMBER
    request: int = pb.TaggedRequest.REQUEST_FIELD_NUMBER
    responses: int = pb.LookupStreamResponse.RESPONSES_FIELD_NUMBER
    response_tag: int = pb.TaggedResponse.TAG_FIELD_NUMBER
    response: int = pb.TaggedResponse.RESPONSE_FIELD_NUMBER
    error: int = pb.TaggedResponse.ERROR_FIELD_NUMBER
    bundle_bytes: int = MAX_BUNDLE_BYTES


class Schedule(NamedTuple):
    gaps_s: list[float]  # Between an open loop's requests; none in a closed loop.
    callers: int
    warmup_s: float
    duration_s: float
    max_in_flight: int
    catch_up_s: float = generator.CATCH_UP_S
    probe_every_s: float = generator.PROBE_EVERY_S


def obstacle(target: Target) -> str | None:
    """Why the native sender cannot load this server, if it cannot. gRPC's own client knows more
    kinds of addresses, proxies and certificates."""
    if find_spec("embank.bench._sender") is None:
        return "embank was installed without Rust"
    try:
        NativeSender(target, []).reach()
    except (OSError, ValueError) as error:
        return f"it cannot reach {target.address}: {error}"
    return None


class NativeSender:
    """Goes round and round through serialized requests of `rpc`, on a thread without the GIL."""

    def __init__(self, target: Target, requests: Sequence[bytes], rpc: str = "Lookup") -> None:
        from embank.bench._sender import Sender

        envelope = Envelope() if target.stream else None
        sampling = Sampling() if rpc == "Lookup" else None
        self._sender = Sender(_server(target, rpc), list(requests), sampling, envelope)

    def reach(self) -> None:
        self._sender.reach()

    def run(
        self, load: Load, seed: int = 0, report: Callable[[Tally], object] = lambda _: None
    ) -> Tally:
        """Connects, and runs the load. `report` gets the tally so far a few times a second."""
        gaps_s = np.empty(0)
        if load.rate is not None:
            gaps_s = np.random.default_rng(seed).exponential(size=_DRAWN_GAPS)
            gaps_s /= gaps_s.mean() * load.rate
        schedule = Schedule(
            gaps_s=gaps_s.tolist(),
            callers=load.concurrency if load.rate is None else 0,
            warmup_s=load.warmup_s,
            duration_s=load.duration_s,
            max_in_flight=generator.MAX_IN_FLIGHT,
        )
        tally = Tally(load.duration_s)
        run: Future[tuple[float, float]] = Future()

        def send() -> None:
            try:
                run.set_result(self._sender.run(schedule))
            except OSError as error:
                run.set_exception(error)

        # A daemon, unlike an executor's thread, so that the load ends when its process does.
        Thread(target=send, daemon=True).start()
        running = True
        while running:
            running = bool(wait([run], PROGRESS_EVERY_S).not_done)
            _count(self._sender.take(), tally)
            report(tally)
        tally.busy, backlog_s = run.result()
        if backlog_s and load.rate is not None:
            tally.errors[NOT_SENT] += math.ceil(backlog_s * load.rate)
        return tally


def _count(taken: "Taken", tally: Tally) -> None:
    tally.answered += taken["answered"]
    tally.latency.add_all(np.frombuffer(taken["latencies"]))
    tally.lateness.add_all(np.frombuffer(taken["lateness"]))
    if taken["unsent"]:
        tally.errors[NOT_SENT] += taken["unsent"]
    for code, details, count in taken["failures"]:
        tally.add_failures(_error(code, details), count)
    for each in map(pb.StageTime.FromString, taken["samples"]):
        tally.stages[each.stage].add(each.seconds)


def _error(code: int | None, details: bytes) -> EmbankError:
    if code is None:
        return stream_error(Error.FromString(details))
    trailers = grpc.aio.Metadata(("grpc-status-details-bin", details))
    status = _CODES.get(code, grpc.StatusCode.UNKNOWN)
    return call_error(grpc.aio.AioRpcError(status, grpc.aio.Metadata(), trailers))


def _server(target: Target, rpc: str) -> Server:
    authority, addresses = _resolve(target.address)
    headers = [("content-type", "application/grpc"), ("te", "trailers")]
    headers += Endpoint(target.address, target.tls, target.token).headers
    timeout_ms = min(math.ceil(target.timeout_s * 1e3), _MAX_TIMEOUT_MS)
    if not target.stream:
        headers.append(("grpc-timeout", f"{timeout_ms}m"))
    origin = f"{'https' if target.tls else 'http'}://{authority}"
    return Server(
        addresses=addresses * target.connections,
        tls=None if target.tls is None else _tls_files(target.tls, urlsplit(origin).hostname or ""),
        uri=origin + SERVICE + ("LookupStream" if target.stream else rpc),
        headers=headers,
        timeout_s=timeout_ms / 1e3,
    )


def _resolve(address: str) -> tuple[str, list[Address]]:
    """The authority to name in calls, and every address of the server."""
    if address.startswith("unix:"):
        return "localhost", [address.removeprefix("unix:").removeprefix("//")]
    hosts = address.removeprefix("dns:///").removeprefix("ipv4:").removeprefix("ipv6:").split(",")
    addresses: list[Address] = []
    for parts in (urlsplit(f"//{host}") for host in hosts):
        found = socket.getaddrinfo(parts.hostname, parts.port or 443, type=socket.SOCK_STREAM)
        addresses += [(str(ip), int(port)) for *_, (ip, port, *_) in found]
    return hosts[0], addresses


def _tls_files(tls: Tls, host: str) -> TlsFiles:
    roots = tls.ca or ssl.get_default_verify_paths().cafile
    if roots is None:
        raise ValueError("this machine has no file of public certificate authorities")
    identity = None
    if tls.cert and tls.key:
        identity = Path(tls.cert).read_bytes(), Path(tls.key).read_bytes()
    return TlsFiles(tls.server_name or host, Path(roots).read_bytes(), identity)

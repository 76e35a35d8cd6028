"""The metrics of answered lookups, counted for a whole batch at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import workspace as ws
from embank_server.lookup.protobuf.frame import write_times
from embank_server.lookup.workspace import Reals
from embank_server.monitoring.instruments import Labels
from embank_server.monitoring.metrics import REQUESTS, SECONDS, ServerMetrics
from embank_server.transport import interface

_RPCS = "Lookup", "Score", "LookupStream"
_STAGES = "decode", "queue", "rebatch", "resolve", "encode", "pad", "lookup"
_UNARY, _SCORE, _STREAM = range(3)
_DECODE, _QUEUE, _REBATCH, _RESOLVE, _ENCODE, _PAD, _LOOKUP, _BATCH = range(3, 11)


def new_histograms(metrics: ServerMetrics) -> Any:
    """For one step to write, and the metrics to read. A row has a histogram's bounds, then its
    counts, then its sum."""
    width = len(SECONDS) + 1
    histograms = np.zeros((_BATCH + 1, 2 * width + 1), np.float64)
    histograms[:, :width] = np.inf
    histograms[:_BATCH, : len(SECONDS)] = SECONDS
    histograms[_BATCH, : len(REQUESTS)] = REQUESTS

    def read(rows: dict[Labels, int], buckets: int = width) -> dict[Labels, Sequence[float]]:
        values = {key: histograms[row, width:].tolist() for key, row in rows.items()}
        return {key: [*each[:buckets], each[-1]] for key, each in values.items()}

    def answered() -> dict[Labels, Sequence[float]]:
        return {key: each for key, each in read(rpcs).items() if any(each)}

    rpcs: dict[Labels, int] = {(rpc,): row for row, rpc in enumerate(_RPCS)}
    stages: dict[Labels, int] = {(stage,): row for row, stage in enumerate(_STAGES, _DECODE)}
    metrics.request_seconds.include(answered)
    metrics.requests.include(lambda: {(*k, "OK"): [sum(v[:-1])] for k, v in answered().items()})
    metrics.stage_seconds.include(lambda: read(stages))
    metrics.batch_requests.include(lambda: read({(): _BATCH}, len(REQUESTS) + 1))
    return histograms


@EntryPoint
def count_answers(
    messages: Matrix,
    requests: Matrix,
    members: Vector,
    count: int,
    has_scores: bool,
    histograms: Reals,
    decode_ns: int,
    started: int,
    rebatched: int,
    resolved: int,
    framed: int,
    pad_ns: int,
    ended: int,
) -> None:
    """`decode_ns` is for one request, and the others are moments of this group's batch."""
    resolve_ns = resolved - (rebatched if count > 1 else started)
    decode, resolve, lookup = decode_ns * 1e-9, resolve_ns * 1e-9, (ended - framed - pad_ns) * 1e-9
    _observe(histograms, _BATCH, float(count), 1)
    _observe(histograms, _DECODE, decode, count)
    _observe(histograms, _REBATCH, (rebatched - started) * 1e-9, int(count > 1))
    _observe(histograms, _RESOLVE, resolve / count, count)
    _observe(histograms, _ENCODE, (framed - resolved) * 1e-9, 1)
    _observe(histograms, _PAD, pad_ns * 1e-9, int(pad_ns > 0))
    _observe(histograms, _LOOKUP, lookup, 1)
    for member in range(count):
        request = requests[members[member]]
        message = messages[request[interface.MESSAGE]]
        queue = (started - message[interface.QUEUED_NS]) * 1e-9
        _observe(histograms, _QUEUE, queue, 1)
        rpc = (
            _STREAM
            if message[interface.KIND] != interface.UNARY
            else _SCORE
            if has_scores
            else _UNARY
        )
        _observe(histograms, rpc, (ended - message[interface.READ_NS]) * 1e-9, 1)
        if request[ws.WANTS_TIMES]:
            write_times(request, decode, resolve, queue, lookup)


@routine
def _observe(histograms: Any, row: int, value: float, times: int) -> None:
    width, bucket = histograms.shape[1] // 2, 0
    while histograms[row, bucket] < value:
        bucket += 1
    histograms[row, width + bucket] += times
    histograms[row, 2 * width] += value * times

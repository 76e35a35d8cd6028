"""The metrics of answered lookups, counted for a whole batch at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.records import Inline, Record, Span
from embank_server.lookup.protobuf.frame import write_times
from embank_server.lookup.raw_memory import now_ns
from embank_server.lookup.records import OutputKind, PlanRecord, Work
from embank_server.monitoring.instruments import Labels
from embank_server.monitoring.metrics import REQUESTS, SECONDS, ServerMetrics

_Buckets = Annotated[Span[float], Inline(max(len(SECONDS), len(REQUESTS)) + 1)]
_STAGES = "decode", "queue", "rebatch", "resolve", "encode", "pad", "lookup"


class Histogram(Record):
    bounds: _Buckets  # Ascending, up to infinity.
    counts: _Buckets
    total: float


class Histograms(Record):
    """One step writes them, and the metrics read them."""

    batch_requests: Histogram
    # The seconds of a request, by RPC.
    unary: Histogram
    score: Histogram
    stream: Histogram
    # Those of a stage.
    decode: Histogram
    queue: Histogram
    rebatch: Histogram
    resolve: Histogram
    encode: Histogram
    pad: Histogram
    lookup: Histogram


def new_histograms(metrics: ServerMetrics) -> Histograms:
    new = Histograms()
    for name in Histograms.hints:
        own, bounds = getattr(new, name).bounds, REQUESTS if name == "batch_requests" else SECONDS
        own[:] = [*bounds] + [math.inf] * (len(own) - len(bounds))

    def read(histograms: Mapping[Labels, Histogram]) -> dict[Labels, Sequence[float]]:
        buckets = {key: [*each.bounds].index(math.inf) + 1 for key, each in histograms.items()}
        return {key: [*each.counts[: buckets[key]], each.total] for key, each in histograms.items()}

    def answered() -> dict[Labels, Sequence[float]]:
        rpcs = read({("Lookup",): new.unary, ("Score",): new.score, ("LookupStream",): new.stream})
        return {key: each for key, each in rpcs.items() if any(each)}

    metrics.request_seconds.include(answered)
    metrics.requests.include(lambda: {(*k, "OK"): [sum(v[:-1])] for k, v in answered().items()})
    metrics.stage_seconds.include(lambda: read({(name,): getattr(new, name) for name in _STAGES}))
    metrics.batch_requests.include(lambda: read({(): new.batch_requests}))
    return new


@EntryPoint
def count_answers(work: Work, plan: PlanRecord, histograms: Histograms) -> None:
    """Ends the group in hand, whose replies are complete but for their stage times."""
    count, at = work.member_count, work.moments
    at.ended = now_ns()
    decode = work.decode_ns * 1e-9
    resolve = (at.resolved - (at.rebatched if count > 1 else at.started)) * 1e-9
    lookup = (at.ended - at.framed - at.pad_ns) * 1e-9
    _observe(histograms.batch_requests, float(count), 1)
    _observe(histograms.decode, decode, count)
    _observe(histograms.rebatch, (at.rebatched - at.started) * 1e-9, int(count > 1))
    _observe(histograms.resolve, resolve / count, count)
    _observe(histograms.encode, (at.framed - at.resolved) * 1e-9, 1)
    _observe(histograms.pad, at.pad_ns * 1e-9, int(at.pad_ns > 0))
    _observe(histograms.lookup, lookup, 1)
    unary = histograms.score if plan.features[0].kind == OutputKind.SCORES else histograms.unary
    for request in work.members[:count]:
        queue = (at.started - request.message.queued_ns) * 1e-9
        _observe(histograms.queue, queue, 1)
        rpc = histograms.stream if request.is_tagged else unary
        _observe(rpc, (at.ended - request.message.read_ns) * 1e-9, 1)
        work.answered_ids += request.ids.count
        if request.wants_times:
            seconds = request.seconds
            seconds.decode, seconds.resolve = decode, resolve
            seconds.queue, seconds.lookup = queue, lookup
            write_times(request)
    work.answered += count


@routine
def _observe(histogram: Histogram, value: float, times: int) -> None:
    bucket = 0
    while histogram.bounds[bucket] < value:
        bucket += 1
    histogram.counts[bucket] += times
    histogram.total += value * times

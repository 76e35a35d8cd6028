"""Makes the memory of a step."""

from embank_kernels.records import Float32, Ref, Span
from embank_server.limits import Limits
from embank_server.lookup.records import ROW_PARTS, Group, Request, Tally, Turn, Work
from embank_server.transport.interface import Arrival

MAX_REQUESTS = 256  # In one turn.


def new_work(limits: Limits, turn: Turn, takes_heavy: bool) -> Work:
    work = Work(
        turn=turn,
        takes_heavy=takes_heavy,
        max_wait_ns=limits.max_queue_wait_ms * 10**6,
        max_ids=limits.max_ids,
        max_reply_bytes=limits.max_reply_bytes,
        messages=Span.zeros(Arrival, 1 if takes_heavy else MAX_REQUESTS),
        requests=Span.zeros(Request, MAX_REQUESTS),
        groups=Span.zeros(Group, MAX_REQUESTS),
        members=Span.zeros(Ref[Request], MAX_REQUESTS),
    )
    work.turn.reply_bytes = min(turn.reply_bytes, limits.stream_bytes)
    resize(work, ids=turn.entries, bags=turn.entries, tallies=turn.entries)
    return work


def resize(work: Work, *, ids: int, bags: int, tallies: int) -> None:
    work.tallies = Span.empty(Tally, tallies)
    work.offsets, work.targets = Span.empty(int, bags + 1), Span.empty(int, ROW_PARTS * bags)
    work.ids, work.addresses, work.missing_ids = (Span.empty(int, ids) for _ in range(3))
    work.weights, work.scores = Span.empty(Float32, ids), Span.empty(Float32, ids)


def scratch_bytes(request: Request) -> int:
    """About what a request touches of a step's memory."""
    return 16 * (request.ids.count + request.lengths.count)

"""Refuses a reply in fp16 that has a value past 65,504, which has become an infinity there."""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.vectors.access import load
from embank_kernels.cpu.vectors.flow import loop
from embank_kernels.cpu.vectors.values import I16, I64, Int, Value, vectorized
from embank_kernels.formats import FP16
from embank_server.lookup.admit import drop_failed
from embank_server.lookup.protobuf.frame import count_of
from embank_server.lookup.records import Op, OutputKind, Part, Piece, PlanRecord, State, Work

_FP16 = FP16.number
_MAGNITUDE, _INFINITY = 0x7FFF, 0x7C00  # Bits of an fp16. A NaN's are larger than infinity's.
_BLOCK = 128


@routine
def may_overflow(plan: PlanRecord, piece: Piece) -> bool:
    """Whether it is a tensor that has been rounded to fp16. A GPU checks the same ones."""
    if piece.op != Op.GAP or piece.part != Part.VALUES:
        return False
    feature = plan.features[piece.feature]
    is_decoded = feature.kind == OutputKind.VALUES and feature.format != _FP16
    return feature.reply_format == _FP16 and (is_decoded or feature.kind == OutputKind.POOLED)


@EntryPoint
def refuse_overflows(work: Work, plan: PlanRecord) -> None:
    """Reads the members' finished replies, and drops those that fail."""
    if not plan.is_fp16:
        return
    for piece in plan.pieces:
        if may_overflow(plan, piece):
            for request in work.members[: work.member_count]:
                values = request.tallies[piece.feature].parts[Part.VALUES]
                count = count_of(request, piece) * piece.unit_bytes // 2
                if _largest_magnitude(values, count) >= _INFINITY:
                    request.state = State.PAST_FP16
    drop_failed(work)


@vectorized
def _largest_magnitude(address: Int, count: Int) -> Int:
    """The bits, without the sign, of the largest of these fp16 values."""

    def take(block: Value, largest: list[Value]) -> list[Value]:
        values = load(address + block * (2 * _BLOCK), I16, _BLOCK, count - block * _BLOCK)
        return [largest[0].max(values & _MAGNITUDE)]

    (largest,) = loop(
        0, (count + (_BLOCK - 1)) // _BLOCK, [count.constant(I16, [0] * _BLOCK)], take
    )
    return largest.reduce(Value.max).to(I64)

"""Refuses a reply in fp16 that has a value past 65,504, which has become an infinity there."""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.formats import FP16
from embank_server.lookup.admit import drop_failed
from embank_server.lookup.protobuf.frame import count_of
from embank_server.lookup.raw_memory import load_byte
from embank_server.lookup.records import Op, OutputKind, Part, Piece, PlanRecord, State, Work

_FP16 = FP16.number
_EXPONENT = 0x7C  # Within the high byte of an fp16. All of it is set in infinity and NaN.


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
    for piece in plan.pieces:
        if may_overflow(plan, piece):
            for request in work.members[: work.member_count]:
                values = request.tallies[piece.feature].parts[Part.VALUES]
                if _has_overflow(values, count_of(request, piece) * piece.unit_bytes):
                    request.state = State.PAST_FP16
    drop_failed(work)


@routine
def _has_overflow(address: int, size_bytes: int) -> bool:
    for high_byte in range(1, size_bytes, 2):
        if load_byte(address + high_byte) & _EXPONENT == _EXPONENT:
            return True
    return False

"""What pooled and sequence outputs share when a reply's dtype has 8 bits."""

from typing import Any

import numpy as np

from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.ops.coding import NONE_REFUSED, Coder
from embank_kernels.formats import BF16, FP8_E4M3, FP8_E5M2, FP16, FP32, UINT8, RowFormat
from embank_kernels.records import Span
from embank_server.lookup.records import Options, OutputKind, Part, State, Work
from embank_server.lookup.rules import size

_FORMATS = {np.dtype(each.dtype): each for each in (FP32, FP16, BF16, FP8_E4M3, FP8_E5M2, UINT8)}


def reply_format(dtype: np.dtype[Any]) -> RowFormat:
    return _FORMATS[dtype]


@routine
def open_sinks(work: Work, feature: Options, position: int) -> Coder:
    """Points the coder at each member's tensors for this feature."""
    coder = work.coder
    coder.sink_count, coder.format = work.member_count, feature.reply_format
    coder.code_stride = feature.row_bytes[Part.VALUES]
    coder.scale_stride = feature.row_bytes[Part.SCALES]
    for member, request in enumerate(work.members[: work.member_count]):
        sink, tally = coder.sinks[member], request.tallies[position]
        sink.rows = size(tally.bags) * max(feature.padded_length, 1)
        if feature.kind != OutputKind.POOLED and not feature.padded_length:
            sink.rows = tally.found.returned
        sink.codes, sink.scales = tally.parts[Part.VALUES], tally.parts[Part.SCALES]
        sink.biases, sink.refused = tally.parts[Part.BIASES], NONE_REFUSED
        sink.is_stochastic, sink.seed = request.has_seed, request.seed
    return coder


@routine
def close_sinks(work: Work, positions: Span[int]) -> None:
    """Fails the members that had a value without a code. `positions` are of its features."""
    for member, request in enumerate(work.members[: work.member_count]):
        refused = work.coder.sinks[member].refused
        if refused != NONE_REFUSED and request.state == State.OK:
            request.state, request.fault.feature = State.NO_CODE, positions[refused]
    work.coder.sink_count = 0
